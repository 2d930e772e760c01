"""`roofcast check`: is this card as fast as it should be?"""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from ..catalog.errors import InfeasibleError, InputError
from ..catalog.gpus import lookup_gpu
from ..roofline.calibration import Calibration, find_profile
from ..roofline.datasheet import datasheet_of
from ..roofline.profile import Profile
from ..roofline.store import shipped_profile
from .options import Json, amount
from .show import library, rate
from .terminal import Cell, plain, print_json, print_table, say

if TYPE_CHECKING:
    from ..roofline.health import Finding, Health

ProfileName = Annotated[
    str, typer.Argument(metavar="PROFILE", help="A profile file or name, or a card's id for your newest of it.")
]
Against = Annotated[
    str | None, typer.Option("--against", metavar="PROFILE", help="An earlier run, instead of the shipped reference.")
]
Tolerance = Annotated[
    float | None, amount("--tolerance", help="The shortfall to allow on every figure: 0.03 is 3%.", most=0.9)
]


def check(profile: ProfileName, against: Against = None, tolerance: Tolerance = None, as_json: Json = False) -> None:
    """Hold a card against its reference, name the likely cause of a shortfall, and exit 1 if there is one."""
    from ..roofline import health

    own = _own_profile(profile)
    reference = _reference(against) if against else None
    result = health.check(own, reference, tolerance)
    sheet = datasheet_of(own.device)
    subject = f"{sheet.name if sheet else own.device.name}{f' in {own.device.host}' if own.device.host else ''}"
    standard = Calibration(sheet).description if sheet and not reference else str(against)
    if as_json:
        print_json({"card": subject, "reference": standard, **msgspec.structs.asdict(result)})
    else:
        _show(result, subject, f"Probed on {own.created:%Y-%m-%d}, and held against {standard}.")
    raise typer.Exit(0 if result.healthy else InfeasibleError.exit_code)


def _own_profile(name: str) -> Profile:
    profile, card = find_profile(name), lookup_gpu(name)
    if profile is None or (card and profile is shipped_profile(card.id)):
        raise InputError(f"You have no finished profile of {name} to check. Make one with `roofcast probe`.")
    return profile


def _reference(name: str) -> Profile:
    """A card's id means what ships for it: the newest profile of that card may be the very one being checked."""
    card = lookup_gpu(name)
    if profile := shipped_profile(card.id) if card else find_profile(name):
        return profile
    raise InputError(f"No profile ships for {name}. Give --against a profile file, or leave it out.")


def _show(health: "Health", subject: str, basis: str) -> None:
    telling = {finding.key: finding for finding in sorted(health.findings, key=_interest)}
    shown = [telling[key] for key in dict.fromkeys(finding.key for finding in health.findings)]
    short = sum(finding.short for finding in shown)
    if health.healthy:
        say(f"PASS: {subject} keeps up with its reference on {_figures(len(shown))}.", "bold green")
    elif short:
        say(f"FAIL: {subject} falls short on {short} of {_figures(len(shown))}.", "bold red")
    else:
        say(f"FAIL: {subject} cannot run kernels that its reference ran.", "bold red")
    for rank, cause in enumerate(health.causes):
        say(f"{'Also possible' if rank else 'Likely cause'}: {cause.name}. {cause.evidence} {cause.advice}")
    if short and not health.causes:
        say("Nothing that was recorded explains it. Probe again on an idle machine; if it repeats, suspect the card.")
    for kernel in health.broken:
        say(f"Broken: {kernel}")
    say(f"{basis}\n")
    if shown:
        columns = ["", "Kernel", "Measured", "Expected", "From", "Change", "Allowed", ""]
        print_table("", columns, map(_row, shown), left=2)
    if any(finding.match == "other kernel" for finding in shown):
        say("* The reference was timed with another kernel, so more is allowed.", "dim")
    if health.not_compared:
        say(f"The reference has nothing like: {'; '.join(health.not_compared)}.", "dim")
    for remark in health.remarks:
        say(f"Note: {remark}")


def _interest(finding: "Finding") -> tuple[bool, float, bool, float]:
    """Of the kernels behind a figure, show the one furthest short, or else the one that a server would run."""
    return (
        finding.short,
        -finding.change * finding.short,
        finding.timing == "sustained" and finding.unit == "FLOP/s",
        finding.expected,
    )


def _figures(count: int) -> str:
    return f"{count} figure{'' if count == 1 else 's'}"


def _row(finding: "Finding") -> list[Cell]:
    is_burst = finding.unit == "FLOP/s" and finding.timing == "burst"
    return [
        finding.label + " (burst)" * is_burst,
        library(finding.provider),
        rate(finding.measured, finding.unit),
        rate(finding.expected, finding.unit).partition(" ")[0],
        {"same kernel": finding.source, "other kernel": f"{finding.source}*", "datasheet": "datasheet"}[finding.match],
        f"{finding.change:+.1%}",
        f"{-finding.allowed:.1%}",
        plain("SHORT", "bold red") if finding.short else "ok",
    ]
