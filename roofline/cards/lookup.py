"""Resolves the name that a user gives for a GPU to its calibration or profile."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import is_file
from ...catalog.gpus import Gpu, lookup_gpu, read_gpu, slug, suggest_gpus
from ..arguments import FilePath, checked
from ..calibration import Calibration
from ..profiles.datasheet import hardware_of
from ..profiles.profile import Device, Profile
from ..profiles.store import Stored, load_profile, search_store, shipped_profile, store_folder
from .typical import Choice, identity, typical_card

GpuName = FilePath | Calibration


@checked
def calibrate(gpu: GpuName, spec: bool = False) -> Calibration:
    """Calibrate a catalog id, an NVML name, a stored profile's name, a profile file or a card described in TOML.

    A kind of card means the user's typical healthy one, else the shipped profile, else the nearest measured card's.
    """
    if isinstance(gpu, Calibration):
        return gpu.datasheet() if spec else gpu
    return _calibrate(str(gpu), spec, _state_of_files(str(gpu)))


def find_profile(gpu: str) -> Profile | None:
    """The profile that `calibrate` asks first, however few its rows. None for a card that has to borrow."""
    card, found = _find(gpu)
    return next(iter(found.profiles.values()), None) or shipped_profile(card.id)


@checked
def own_profile(name: FilePath) -> Profile:
    """The profile that `check` looks at. For a kind of card it is the newest one, healthy or not."""
    if card := lookup_gpu(name := str(name)):
        newest = _newest_complete(lambda device: device.gpu_id == card.id)
        profile = newest.profile if newest else None
    else:
        profile = find_profile(name)
    if profile is None:
        raise InputError(f"You have no finished profile of {name} to check. Make one with `roofcast probe`.")
    return profile


@checked
def reference_profile(name: FilePath) -> Profile:
    """The profile to check against. A card's id means its shipped one, as the newest may be the one being checked."""
    card = lookup_gpu(name := str(name))
    if profile := shipped_profile(card.id) if card else find_profile(name):
        return profile
    raise InputError(f"No profile ships for {name}. Give --against a profile file, or leave it out.")


def last_probed() -> str:
    """The kind of card that the newest stored profile is of, or that profile's name if the catalog lacks the kind."""
    for stored in search_store(lambda device: True):
        if stored.profile and stored.profile.measurements:
            return stored.profile.device.gpu_id or stored.name
    raise InputError("Name a card with --gpu (`roofcast list gpus`), or measure this one with `roofcast probe`.")


def name_of(local: Device) -> str:
    """The name to give `calibrate` for this very card: that of its own newest profile, if it has one."""
    own = _newest_complete(lambda device: (device.name, identity(device)) == (local.name, identity(local)))
    if own and local.gpu_id:
        return own.name
    return local.gpu_id or ("cpu" if local.kind == "cpu" else local.name)


@lru_cache(maxsize=64)
def _calibrate(name: str, spec: bool, _state: object) -> Calibration:
    card, found = _find(name)
    label = f"your profile {next(iter(found.profiles), '')}"
    if found.healthy_cards > 1:
        label += f", the typical one of {found.healthy_cards} healthy cards"
    return Calibration(card, list(found.profiles.values()), spec=spec, label=label, warnings=found.warnings)


def _state_of_files(name: str) -> tuple[object, ...]:
    """A cache key that changes whenever a file that could affect the calibration does."""
    paths = filter(is_file, [Path(name), *sorted(store_folder().glob("*.json"))])
    return tuple((path.absolute(), (stat := path.stat()).st_mtime_ns, stat.st_size, stat.st_ino) for path in paths)


def _find(name: str) -> tuple[Gpu, Choice]:
    if name.casefold().endswith(".toml"):
        return read_gpu(Path(name)), Choice()
    card = None if name.startswith((".", "/")) else lookup_gpu(name)
    if path := None if card else _profile_file(name):
        found = Choice({path.stem: load_profile(path)})
    else:
        found = typical_card(search_store(lambda device: _is_of(device, card, name)), in_catalog=card is not None)
    if not found.profiles:
        if card is None:
            raise _unknown(name)
        return card, found
    newest, profile = next(iter(found.profiles.items()))
    if not profile.is_complete:
        found.warnings.append(f"{newest} is empty, or from a probe that did not finish.")
    found.warnings += profile.warnings
    return hardware_of(profile), found


def _profile_file(name: str) -> Path | None:
    path = Path(name)
    existing = filter(is_file, (path, store_folder() / f"{name.removesuffix('.json')}.json"))
    return next(existing, path if path.suffix.casefold() == ".json" or path.parent != Path() else None)


def _newest_complete(wanted: Callable[[Device], bool]) -> Stored | None:
    return next((stored for stored in search_store(wanted) if stored.profile and stored.profile.is_complete), None)


def _is_of(device: Device, card: Gpu | None, name: str) -> bool:
    if card:
        return device.gpu_id == card.id
    return slug(name) == slug(device.name) or slug(name) == device.kind == "cpu"


def _unknown(name: str) -> InputError:
    if slug(name) == "cpu":
        return InputError("There is no profile of a CPU yet. Make one with `roofcast probe --device cpu --quick`.")
    hint = suggest_gpus(name) or did_you_mean(name, (path.stem for path in store_folder().glob("*.json")))
    return InputError(f"Unknown GPU {name!r}.{hint} See `roofcast list gpus` and `roofcast list profiles`.")
