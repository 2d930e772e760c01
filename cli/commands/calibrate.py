"""`roofcast calibrate`: a profile from timings made elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from ...catalog.files import check_writable, refuse_an_input
from ...roofline.api import Amount, Text, build_profile, count_cache_hits, new_profile_path, save_profile
from ..options.command import Positional, Repeated, command
from ..options.common import Output
from ..terminal import note, say, warn


@command()
def calibrate(
    inputs: Annotated[
        Sequence[Path], Positional(metavar="FILE...", parse=Path, help="Tables of timings (CSV), or profiles.")
    ],
    gpu: Annotated[
        str | None, Text("--gpu", metavar="GPU", help="The card that was timed, if no input profile names it.")
    ] = None,
    output: Output = None,
    memory_gib: Annotated[
        float | None,
        Amount("--memory-gib", help="Usable memory, for a card that is not in the catalog.", least=0.001, most=4096),
    ] = None,
    credit: Annotated[Sequence[str], Repeated("--credit", metavar="TEXT", help="Who made the timings.")] = (),
) -> None:
    """Build a profile from timings made elsewhere, or merge profiles.

    The new profile holds no host name or UUID.
    """
    if output:
        check_writable(output)
    profile = build_profile(inputs, gpu, memory_gib, credit)
    timings, path = len(profile.measurements), output or new_profile_path(profile.device)
    if hits := count_cache_hits(profile):
        warn(f"{hits:,} of {timings:,} timings exceed the memory's peak bandwidth, so they are rejected as cache hits.")
    refuse_an_input(path)
    save_profile(profile, path)
    say(f"Wrote {timings:,} timings of {profile.device.name} to {path}")
    note(f"Use it with --gpu {path if output else profile.device.gpu_id or path.stem}")
