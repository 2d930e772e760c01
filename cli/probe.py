"""`roofcast probe`: measure the local card and store a profile."""

from typing import Annotated

import typer

from ..catalog.errors import InputError
from .extras import require_probe_extra
from .options import Json, Output


def probe(
    quick: Annotated[bool, typer.Option("--quick", help="Measure fewer shapes.")] = False,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Of bandwidth, launch, matmul, decode, prefill, elementwise, mla, moe, transfer and all-reduce.",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="cuda:N|cpu", help="By default, the first GPU.")] = None,
    every_card: Annotated[bool, typer.Option("--all", help="Measure each GPU of this host in turn.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the profile at -o, or this device's latest unfinished one.")
    ] = False,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Measure the local card and store a profile. Under torchrun, each rank measures its card, and all-reduce."""
    if every_card and device:
        raise InputError("--all and --device name different cards. Give one of them.")
    require_probe_extra()
    from .probing import Request, probe_devices

    probe_devices(Request(quick, only, resume, output, as_json), device, every_card)
