"""The winners of a search, kept for each kind of card and version of Triton."""

from pathlib import Path

import msgspec

from ...catalog.errors import InputError
from ...catalog.files import home, read_json, write_atomic
from ...catalog.gpus import slug
from ...roofline.profiles.profile import Device, Tuning


class BestSoFar(msgspec.Struct, kw_only=True):
    """How far the search of one regime has come."""

    setting: dict[str, int]
    speedup: float | None = 1.0  # over the table's entry; None where that did not work on this card
    rounds: int = 0
    settled: bool = False  # no neighbour is faster


class Cache(msgspec.Struct, kw_only=True):
    brief: bool = False  # only a probe has searched
    regimes: dict[str, BestSoFar] = msgspec.field(default_factory=dict)
    # The kernels of a brief search that ran to its end. Any that it had no time for keep their tables.
    briefly_searched: list[str] = msgspec.field(default_factory=list)

    @property
    def tuning(self) -> Tuning:
        changed = {name: found.setting for name, found in self.regimes.items() if found.speedup != 1}
        return Tuning(source="briefly tuned" if self.brief else "tuned", settings=changed)


def cache_path(device: Device) -> Path:
    return home() / "tuning" / f"{slug(device.name)}-triton-{slug(device.versions.get('triton', ''))}.json"


def load_cache(device: Device) -> Cache | None:
    path = cache_path(device)
    try:
        return msgspec.convert(read_json(path), Cache) if path.exists() else None
    except (InputError, msgspec.ValidationError) as error:
        raise InputError(f"The tuned settings in {path} are damaged. Run `roofcast tune --fresh`.") from error


def save_cache(cache: Cache, device: Device) -> None:
    write_atomic(cache_path(device), msgspec.json.format(msgspec.json.encode(cache)) + b"\n")
