"""`roofcast calibrate`: a profile from timings made elsewhere."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import GIB, check_writable, open_text
from ...catalog.gpus import find_gpu, lookup_gpu
from ...roofline.operations import is_cache_hit
from ...roofline.profiles.datasheet import pin_bandwidth
from ...roofline.profiles.profile import Device, Profile
from ...roofline.profiles.store import load_profile, new_profile_path, save_profile
from ...roofline.profiles.timings import merged, read_timings
from ..options.common import Output, amount
from ..terminal import note, say, warn


def calibrate(
    inputs: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Tables of timings (CSV), or profiles.")],
    gpu: Annotated[
        str | None, typer.Option("--gpu", metavar="GPU", help="The card that was timed, unless a profile says so.")
    ] = None,
    output: Output = None,
    memory_gib: Annotated[
        float | None, amount("--memory-gib", help="Usable memory, for a card that is not in the catalog.", most=4096)
    ] = None,
    credit: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Who made the timings.")] = None,
) -> None:
    """Build a profile from timings made elsewhere, or merge profiles. It holds no host name or UUID."""
    if output:
        _check_output(output, inputs)
    is_profile = {path: _is_json(path) for path in inputs}
    profiles = [load_profile(path) for path in inputs if is_profile[path]]
    timings = [row for path in inputs if not is_profile[path] for row in read_timings(path)]
    profile = merged(_device(gpu, memory_gib, profiles), profiles, timings)
    profile.credits += credit or []
    _check_against_pins(profile)
    path = output or new_profile_path(profile.device)
    save_profile(profile, path)
    say(f"Wrote {len(profile.measurements):,} timings of {profile.device.name} to {path}")
    note(f"Use it with --gpu {path if output else profile.device.gpu_id or path.stem}")


def _check_output(output: Path, inputs: list[Path]) -> None:
    check_writable(output)
    if any(output.resolve() == path.resolve() and not _is_json(path) for path in inputs):
        raise InputError(f"{output} is one of the tables being read. Name another file.")


def _is_json(path: Path) -> bool:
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


def _check_against_pins(profile: Profile) -> None:
    rows, pins = profile.measurements, pin_bandwidth(profile.device)
    hits = sum(is_cache_hit(row.op, row.seconds, pins) for row in rows) if pins else 0
    if hits == len(rows):
        raise InputError("No timing is within the card's pin bandwidth. Check --gpu, and that `us` is microseconds.")
    if hits:
        warn(f"{hits:,} of {len(rows):,} timings beat the pin bandwidth. They are rejected as cache hits.")
