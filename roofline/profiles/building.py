"""A profile from timings that were made elsewhere, or from several profiles."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import GIB, open_text
from ...catalog.gpus import find_gpu, lookup_gpu
from ..arguments import FilePath, checked
from ..operations import is_cache_hit
from .datasheet import datasheet_of, ideal_seconds, pin_bandwidth
from .profile import Device, Measurement, Profile
from .store import load_profile
from .timings import read_timings

_SLOW_CARD = "l4"  # the yardstick for one that is not in the catalog
_LAUNCH_SECONDS = 10e-6
_ABSURDLY_SLOW = 50


@checked
def build_profile(
    inputs: Sequence[FilePath], gpu: str | None = None, memory_gib: float | None = None, credits: Sequence[str] = ()
) -> Profile:
    """A profile merged from `inputs`, which are CSV tables of timings or profiles. It holds no host name or UUID."""
    profiles = [load_profile(path) for path in map(Path, inputs) if is_profile_file(path)]
    tables = {path: read_timings(path) for path in map(Path, inputs) if not is_profile_file(path)}
    device = _device(gpu, memory_gib, profiles)
    for path, rows in tables.items():
        _check_unit(path, rows, device)
    profile = merged(device, profiles, [row for rows in tables.values() for row in rows])
    profile.credits += credits
    if count_cache_hits(profile) == len(profile.measurements):
        raise InputError("No timing is within the card's pin bandwidth. Check --gpu, and that `us` is microseconds.")
    return profile


def _check_unit(path: Path, rows: Sequence[Measurement], device: Device) -> None:
    """Refuses a table in nanoseconds, which makes even the best kernel of a kind look absurdly slow."""
    datasheet = datasheet_of(device)
    card = datasheet or find_gpu(_SLOW_CARD)
    best: dict[str, float] = {}
    for row in rows if device.kind != "cpu" else ():
        kind = row.op.name if datasheet else "table"
        slowness = row.seconds / (ideal_seconds(row.op, card) + _LAUNCH_SECONDS)
        best[kind] = min(slowness, best.get(kind, slowness))
    for kind, slowness in best.items():
        if slowness > _ABSURDLY_SLOW:
            raise InputError(
                f"{path}: the best {kind} timing is {slowness:,.0f} times slower than {card.name}"
                " should be. `us` must be microseconds: divide nanoseconds by 1,000."
            )


def count_cache_hits(profile: Profile) -> int:
    pins = pin_bandwidth(profile.device)
    return sum(is_cache_hit(row.op, row.seconds, pins) for row in profile.measurements) if pins else 0


def merged(device: Device, profiles: Sequence[Profile], timings: Sequence[Measurement]) -> Profile:
    """One profile from several, and from timings made elsewhere.

    For an operation and dtype that was probed, published rows stay as further providers only if they say how they
    were timed.
    """
    rows = [*(row for profile in profiles for row in profile.measurements), *timings]
    probed = {(row.op.name, row.op.dtype) for row in rows if row.source == "probed"}
    kept = (row for row in rows if row.source == "probed" or row.timing or (row.op.name, row.op.dtype) not in probed)
    return Profile(
        created=datetime.now(UTC).replace(microsecond=0),
        device=device,
        measurements=list(dict.fromkeys(kept)),
        skips=list(dict.fromkeys(skip for profile in profiles for skip in profile.skips)),
        warnings=list(dict.fromkeys(warning for profile in profiles for warning in profile.warnings)),
        credits=list(dict.fromkeys(credit for profile in profiles for credit in profile.credits)),
    )


def is_profile_file(path: Path) -> bool:
    if path.is_fifo():  # which cannot be read twice
        return False
    with open_text(path) as file:
        return path.suffix.casefold() == ".json" or file.read(256).lstrip().startswith("{")


def _device(name: str | None, memory_gib: float | None, profiles: list[Profile]) -> Device:
    devices = [profile.device for profile in profiles]
    if name and memory_gib and not lookup_gpu(name):
        devices.append(Device(name=name))
    elif name:
        try:
            card = find_gpu(name)
        except InputError as error:
            raise InputError(f"{error} For a card that is not listed, add --memory-gib.") from None
        devices.append(Device(name=card.names[0], gpu_id=card.id))
    if not devices:
        raise InputError("Name the card that was timed with --gpu.")
    if len(cards := {device.gpu_id or device.name for device in devices}) > 1:
        raise InputError(f"A profile is of one card, but these are of {' and '.join(sorted(cards))}.")
    memory_bytes = round(memory_gib * GIB) if memory_gib else devices[0].memory_bytes
    return replace(devices[0], host=None, uuid=None, memory_bytes=memory_bytes)
