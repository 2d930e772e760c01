"""`roofcast probe`: measure the local card and store a profile."""

from pkgutil import iter_modules
from typing import Annotated

from ... import probes
from ...catalog.errors import InputError
from ...roofline.api import Flag, Text
from ..device.extras import require_probe_extra
from ..options.command import command
from ..options.common import Deadline, DeviceName, Json, Output

# From their files' names, since importing them would import torch.
_PROBES = ", ".join(module.name.replace("_", "-") for module in iter_modules([f"{probes.__path__[0]}/suite"]))


@command()
def probe(
    quick: Annotated[bool, Flag("--quick", help="Measure fewer shapes.")] = False,
    only: Annotated[str | None, Text("--only", metavar="NAME,...", help=f"Run only some of: {_PROBES}.")] = None,
    device: DeviceName = None,
    every_card: Annotated[bool, Flag("--all", help="Measure each GPU of this host in turn.")] = False,
    resume: Annotated[
        bool, Flag("--resume", help="Finish the profile at -o, or this device's latest unfinished one.")
    ] = False,
    output: Output = None,
    as_json: Json = False,
    deadline: Deadline = None,
    no_tune: Annotated[
        bool, Flag("--no-tune", help="Skip the kernel tuning that runs first on an untuned card.")
    ] = False,
    dry_run: Annotated[bool, Flag("--dry-run", help="List what a probe of --gpu would do. Needs no GPU.")] = False,
    gpu: Annotated[str | None, Text("--gpu", metavar="ID", help="The catalog's card for --dry-run.")] = None,
) -> int:
    """Measure the local card and store a profile.

    Under torchrun, each rank measures its own card, and then the links between the cards.
    """
    if every_card and device:
        raise InputError("--all and --device name different cards. Give one of them.")
    if dry_run != bool(gpu):
        raise InputError("--dry-run and --gpu go together, as in --dry-run --gpu l40s. --device picks a card to probe.")
    if dry_run and (device or every_card or resume or output):
        raise InputError("A dry run uses no device and writes no file. Leave out --device, --all, --resume and -o.")
    require_probe_extra()
    if gpu:
        from ..device.dry_run import show_dry_run

        return show_dry_run(gpu, only, quick, not no_tune, as_json)
    from ..device.probing import ProbeRequest, probe_devices

    return probe_devices(ProbeRequest(quick, only, resume, output, as_json, deadline, not no_tune), device, every_card)
