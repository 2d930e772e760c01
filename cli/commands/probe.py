"""`roofcast probe`: measure the local card and store a profile."""

from typing import Annotated

import typer

from ...catalog.errors import InputError
from ..device.extras import require_probe_extra
from ..options.common import Deadline, DeviceName, Json, Output


def probe(
    quick: Annotated[bool, typer.Option("--quick", help="Measure fewer shapes.")] = False,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Of bandwidth, launch, matmul, decode, prefill, elementwise, mla, moe and transfer; under torchrun, "
            "all-reduce, all-gather, all-to-all and peer.",
        ),
    ] = None,
    device: DeviceName = None,
    every_card: Annotated[bool, typer.Option("--all", help="Measure each GPU of this host in turn.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the profile at -o, or this device's latest unfinished one.")
    ] = False,
    output: Output = None,
    as_json: Json = False,
    deadline: Deadline = None,
    no_tune: Annotated[
        bool, typer.Option("--no-tune", help="Do not tune first on a card with no tuned settings.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what a probe of --gpu would do. Needs no GPU.")
    ] = False,
    gpu: Annotated[str | None, typer.Option("--gpu", metavar="ID", help="The catalog's card for --dry-run.")] = None,
) -> None:
    """Measure the local card and store a profile. Under torchrun, each rank measures its card, then the links."""
    if every_card and device:
        raise InputError("--all and --device name different cards. Give one of them.")
    if dry_run != bool(gpu):
        raise InputError("--dry-run and --gpu go together, as in --dry-run --gpu l40s. --device picks a card to probe.")
    if dry_run and (device or every_card or resume or output):
        raise InputError("A dry run uses no device and writes no file. Leave out --device, --all, --resume and -o.")
    require_probe_extra()
    if gpu:
        from ..device.dry_run import show_dry_run

        show_dry_run(gpu, only, quick, not no_tune, as_json)
    else:
        from ..device.probing import Request, probe_devices

        probe_devices(Request(quick, only, resume, output, as_json, deadline, not no_tune), device, every_card)
