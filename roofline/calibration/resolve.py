"""From what a user calls a GPU to its calibration."""

from functools import lru_cache
from pathlib import Path

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import is_file
from ...catalog.gpus import Gpu, lookup_gpu, slug, suggest_gpus
from ..datasheet import hardware_of
from ..profile import Device, Profile
from ..store import Stored, load_profile, shipped_profile, store_folder, stored_profiles
from .calibration import Calibration

_EARLIER_PROFILES = 3  # how far back to look for what a partial probe left out


def calibrate(gpu: str, spec: bool = False) -> Calibration:
    """Calibrate a catalog id, an NVML name, a stored profile's name or a profile file.

    For a card the order is: the user's newest sound profile of it, the shipped one, the nearest measured card's.
    """
    return _calibrate(gpu, spec, _state_of_files(gpu))


def find_profile(gpu: str) -> Profile | None:
    """The profile that `calibrate` asks first, however few its rows. None for a card that has to borrow."""
    card, found, _ = _find(gpu)
    return found[0].profile if found else shipped_profile(card.id)


@lru_cache(maxsize=64)
def _calibrate(name: str, spec: bool, _state: object) -> Calibration:
    card, found, warnings = _find(name)
    profiles = [stored.profile for stored in found if stored.profile]
    label = f"your profile {found[0].name}" if found else ""
    return Calibration(card, profiles, spec=spec, label=label, warnings=warnings)


def _state_of_files(name: str) -> tuple[object, ...]:
    """Changes whenever the answer might, so that a cached one is never stale."""
    paths = [Path(name), *sorted(store_folder().glob("*.json"))]
    return tuple((path.absolute(), path.stat().st_mtime_ns) for path in paths if is_file(path))


def _find(name: str) -> tuple[Gpu, list[Stored], list[str]]:
    card = lookup_gpu(name)
    if card is None and (path := _profile_file(name)):
        return _starting_with([Stored(path, load_profile(path))], [])
    store = stored_profiles()
    own = [stored for stored in store if stored.profile and _is_of(stored.profile.device, card, name)]
    sound = [stored for stored in own if stored.profile and _is_sound(stored.profile)]
    warnings = [f"Ignoring a stored profile. {stored.problem}" for stored in store if stored.problem]
    if own and own[:1] != sound[:1] and (card or sound):
        warnings.append(f"Passing over {own[0].name}, which is unfinished or empty: `roofcast probe --resume`.")
    if sound or (own and not card):
        return _starting_with((sound or own)[: 1 + _EARLIER_PROFILES], warnings)
    if card:
        return card, [], warnings
    hint = suggest_gpus(name) or did_you_mean(name, (stored.name for stored in store))
    if slug(name) == "cpu":
        raise InputError("There is no profile of a CPU yet. Make one with `roofcast probe --device cpu --quick`.")
    raise InputError(f"Unknown GPU {name!r}.{hint} See `roofcast list gpus` and `roofcast list profiles`.")


def _starting_with(found: list[Stored], warnings: list[str]) -> tuple[Gpu, list[Stored], list[str]]:
    profile = found[0].profile
    assert profile is not None
    unfinished = [f"{found[0].name} is from a probe that did not finish."] if _unfinished(profile) else []
    return hardware_of(profile), found, [*warnings, *unfinished, *profile.warnings]


def _profile_file(name: str) -> Path | None:
    stored = store_folder() / f"{name.removesuffix('.json')}.json"
    for path in (Path(name), stored):
        if is_file(path):
            return path
    return Path(name) if name.casefold().endswith(".json") or Path(name).parent != Path() else None


def _is_of(device: Device, card: Gpu | None, name: str) -> bool:
    if card:
        return device.gpu_id == card.id
    return slug(name) == slug(device.name) or slug(name) == device.kind == "cpu"


def _is_sound(profile: Profile) -> bool:
    return bool(profile.measurements) and not _unfinished(profile)


def _unfinished(profile: Profile) -> bool:
    return profile.run is not None and not profile.run.finished
