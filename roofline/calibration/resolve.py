"""From what a user calls a GPU to its calibration."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import is_file
from ...catalog.gpus import Gpu, lookup_gpu, read_gpu, slug, suggest_gpus
from ..profiles.datasheet import hardware_of
from ..profiles.profile import Device, Profile
from ..profiles.store import load_profile, search_store, shipped_profile, store_folder, stored_profiles
from .calibration import Calibration

_MOST_PROFILES = 4  # earlier probes of the card fill in what the newest left out


@dataclass
class _Found:
    profiles: dict[str, Profile] = field(default_factory=dict)  # by name, the newest first
    warnings: list[str] = field(default_factory=list)


def calibrate(gpu: str, spec: bool = False) -> Calibration:
    """Calibrate a catalog id, an NVML name, a stored profile's name, a profile file or a card described in TOML.

    For a card the order is: the user's newest complete profile of it, the shipped one, the nearest measured card's.
    """
    return _calibrate(gpu, spec, _state_of_files(gpu))


def find_profile(gpu: str) -> Profile | None:
    """The profile that `calibrate` asks first, however few its rows. None for a card that has to borrow."""
    card, found = _find(gpu)
    return next(iter(found.profiles.values()), None) or shipped_profile(card.id)


def own_profile(name: str) -> Profile:
    profile, card = find_profile(name), lookup_gpu(name)
    if profile is None or (card and profile is shipped_profile(card.id)):
        raise InputError(f"You have no finished profile of {name} to check. Make one with `roofcast probe`.")
    return profile


def reference_profile(name: str) -> Profile:
    """A card's id means what ships for it: the newest profile of that card may be the very one being checked."""
    card = lookup_gpu(name)
    if profile := shipped_profile(card.id) if card else find_profile(name):
        return profile
    raise InputError(f"No profile ships for {name}. Give --against a profile file, or leave it out.")


def newest_profile_name() -> str:
    for stored in stored_profiles():
        if stored.profile and stored.profile.measurements:
            return stored.name
    raise InputError("Name a card with --gpu (`roofcast list gpus`), or measure this one with `roofcast probe`.")


@lru_cache(maxsize=64)
def _calibrate(name: str, spec: bool, _state: object) -> Calibration:
    card, found = _find(name)
    label = f"your profile {next(iter(found.profiles), '')}"
    return Calibration(card, list(found.profiles.values()), spec=spec, label=label, warnings=found.warnings)


def _state_of_files(name: str) -> tuple[object, ...]:
    """Changes whenever the answer might, so that a cached one is never stale."""
    paths = filter(is_file, [Path(name), *sorted(store_folder().glob("*.json"))])
    return tuple((path.absolute(), (stat := path.stat()).st_mtime_ns, stat.st_size, stat.st_ino) for path in paths)


def _find(name: str) -> tuple[Gpu, _Found]:
    if name.casefold().endswith(".toml"):
        return read_gpu(Path(name)), _Found()
    card = None if name.startswith((".", "/")) else lookup_gpu(name)
    path = None if card else _profile_file(name)
    found = _Found({path.stem: load_profile(path)}) if path else _search(card, name)
    if not found.profiles:
        if card is None:
            raise _unknown(name)
        return card, found
    newest, profile = next(iter(found.profiles.items()))
    if not _is_complete(profile):
        found.warnings.append(f"{newest} is empty, or from a probe that did not finish.")
    found.warnings += profile.warnings
    return hardware_of(profile), found


def _profile_file(name: str) -> Path | None:
    path = Path(name)
    existing = filter(is_file, (path, store_folder() / f"{name.removesuffix('.json')}.json"))
    return next(existing, path if path.suffix.casefold() == ".json" or path.parent != Path() else None)


def _search(card: Gpu | None, name: str) -> _Found:
    found = _Found()
    incomplete: dict[str, Profile] = {}
    for stored in search_store(lambda device: _is_of(device, card, name)):
        if stored.profile is None:
            found.warnings.append(f"Ignoring a damaged profile: {stored.problem}")
        elif _is_complete(stored.profile):
            found.profiles[stored.name] = stored.profile
            if len(found.profiles) == _MOST_PROFILES:
                break
        elif not (found.profiles or incomplete):
            incomplete = {stored.name: stored.profile}
    if card or found.profiles:
        found.warnings += [f"Passing over the unfinished {name}. Run `roofcast probe --resume`." for name in incomplete]
    else:  # nothing else knows this device
        found.profiles = incomplete
    return found


def _is_of(device: Device, card: Gpu | None, name: str) -> bool:
    if card:
        return device.gpu_id == card.id
    return slug(name) == slug(device.name) or slug(name) == device.kind == "cpu"


def _is_complete(profile: Profile) -> bool:
    return bool(profile.measurements) and (profile.run is None or profile.run.finished)


def _unknown(name: str) -> InputError:
    if slug(name) == "cpu":
        return InputError("There is no profile of a CPU yet. Make one with `roofcast probe --device cpu --quick`.")
    hint = suggest_gpus(name) or did_you_mean(name, (path.stem for path in store_folder().glob("*.json")))
    return InputError(f"Unknown GPU {name!r}.{hint} See `roofcast list gpus` and `roofcast list profiles`.")
