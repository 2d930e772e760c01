"""`roofcast check`: is this card as fast as it should be?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from ...catalog.errors import InfeasibleError, InputError
from ...roofline.api import (
    Amount,
    Calibration,
    File,
    Finding,
    Health,
    Lab,
    Profile,
    Seconds,
    Text,
    check_health,
    check_many,
    datasheet_of,
    is_folder,
    read_lab,
    reference_profile,
)
from ..device.extras import require_probe_extra
from ..options.command import Positional, command
from ..options.common import DeviceName, Json
from ..report import lab_view
from ..report.output import check_page, save, write_report
from ..report.text import print_section
from ..report.words import library
from ..terminal import Cell, plain, print_json, print_table, say, warn
from ..waiting import working
from .show import rate


@command()
def check(
    profiles: Annotated[
        Sequence[str],
        Positional(
            metavar="PROFILE...", help="Profile files, folders or names. A GPU's id means your newest profile of it."
        ),
    ] = (),
    against: Annotated[
        str | None,
        Text("--against", metavar="PROFILE|FOLDER", help="A profile to compare with, or a folder of earlier ones."),
    ] = None,
    tolerance: Annotated[
        float | None,
        Amount("--tolerance", help="The shortfall to allow on every figure: 0.03 is 3%.", least=1e-6, most=0.9),
    ] = None,
    output: Annotated[
        Path | None, File("--output", "-o", help="Also write a row for each card, to a .html or a .csv file.")
    ] = None,
    as_json: Json = False,
    soak: Annotated[
        float | None, Seconds("--soak", help="Stress-test the local card for this long instead, such as 10m.")
    ] = None,
    device: DeviceName = None,
) -> int:
    """Check whether GPUs are as fast as they should be.

    It compares each profile with a reference for that card, and with the other profiles. If a card falls short, it
    names the likely cause and exits with 1.
    """
    check_page(output, also=[".csv"])
    if soak and (profiles or against or output):
        raise InputError("--soak tests the local card, not a profile. Run the two checks one after the other.")
    if device and not soak:
        raise InputError("--device picks the card for --soak. Add --soak 10m, or leave it out.")
    if soak:
        healthy = _check_soak(device, soak, tolerance, as_json)
    elif not profiles:
        raise InputError("Name one or more profiles to check, or test the local card with --soak 10m.")
    else:
        with working("Reading the profiles"):
            lab = read_lab(profiles)
        if len(lab.profiles) > 1 or output or any(map(is_folder, [*profiles, against or ""])):
            healthy = _check_lab(lab, against, tolerance, as_json, output)
        else:
            healthy = _check_one(lab.profiles, against, tolerance, as_json)
    return 0 if healthy else InfeasibleError.exit_code


def _check_soak(device: str | None, seconds: float, tolerance: float | None, as_json: bool) -> bool:
    require_probe_extra()
    from ..device.soak import run_soak, show_soak

    result = run_soak(device, seconds, tolerance)
    (print_json if as_json else show_soak)(result)
    return result.healthy


def _check_one(profiles: dict[str, Profile], against: str | None, tolerance: float | None, as_json: bool) -> bool:
    (own,) = profiles.values()
    result = check_health(own, reference_profile(against) if against else None, tolerance)
    datasheet = datasheet_of(own.device)
    standard = against or (Calibration(datasheet).description if datasheet else "no reference")
    if as_json:
        print_json({"card": _subject(own), "reference": standard, **msgspec.structs.asdict(result)})
    else:
        _show(result, _subject(own), f"Probed on {own.created:%Y-%m-%d}, and compared with {standard}.")
    return result.healthy


def _check_lab(lab: Lab, against: str | None, tolerance: float | None, as_json: bool, output: Path | None) -> bool:
    with working(f"Checking {len(lab.profiles):,} cards"):
        earlier = read_lab(against) if against and is_folder(against) else Lab({}, [], {})
        verdicts = check_many(
            lab.profiles,
            (earlier.profiles | earlier.superseded) or (reference_profile(against) if against else None),
            tolerance,
        )
    known = {each for verdict in verdicts for each in (verdict.uuid, verdict.previous) if each}
    gone = (
        [name for name, each in earlier.profiles.items() if not known & {name, each.device.uuid}]
        if earlier.profiles
        else None
    )
    warnings = [f"Left out: {problem}" for problem in (*lab.unreadable, *earlier.unreadable)]
    warnings += [
        f"The probe of {name} did not finish."
        for name, each in lab.profiles.items()
        if each.run and not each.run.finished
    ]
    if lab.superseded:
        warnings.append(f"Only each card's newest profile is checked, which leaves out {len(lab.superseded):,}.")
    if output and output.suffix.casefold() == ".csv":
        save(output, lab_view.lab_csv(verdicts))
    elif output:
        write_report(output, "outliers", *lab_view.lab_report(verdicts, gone, warnings))
    healthy = all(verdict.healthy for verdict in verdicts) and not lab.unreadable
    if as_json:
        outliers = [verdict.name for verdict in verdicts if verdict.outlier]
        print_json({"healthy": healthy, "outliers": outliers, "cards": verdicts, "warnings": warnings})
    else:
        say(f"{lab_view.answer(verdicts)}.", "bold green" if healthy else "bold red")
        for line in (*lab_view.findings(verdicts), ""):
            say(line)
        print_section(lab_view.history(verdicts, gone))
        print_section(lab_view.glance(verdicts))
    warn(*warnings)
    if not (healthy or any(verdict.failed for verdict in verdicts)):
        unjudged = sum(not verdict.healthy for verdict in verdicts) + len(lab.unreadable)
        raise InputError(f"{unjudged} of the profiles could not be judged.")
    return healthy


def _subject(profile: Profile) -> str:
    device, datasheet = profile.device, datasheet_of(profile.device)
    return f"{datasheet.name if datasheet else device.name}{f' in {device.host}' if device.host else ''}"


def _show(health: Health, subject: str, basis: str) -> None:
    by_figure = {finding.key: finding for finding in sorted(health.findings, key=_display_priority)}
    shown = [by_figure[key] for key in dict.fromkeys(finding.key for finding in health.findings)]
    short = sum(finding.short for finding in shown)
    if health.healthy:
        say(f"PASS: {subject} keeps up with its reference on {_figures(len(shown))}.", "bold green")
    elif short:
        say(f"FAIL: {subject} falls short on {short} of {_figures(len(shown))}.", "bold red")
    else:
        say(f"FAIL: {subject} has kernels that do not work.", "bold red")
    for rank, cause in enumerate(health.causes):
        say(f"{'Also possible' if rank else 'Likely cause'}: {cause.name}. {cause.evidence} {cause.advice}")
    if short and not health.causes:
        say("Nothing that was recorded explains it. Probe again on an idle machine; if it repeats, suspect the card.")
    for kernel in health.broken:
        say(f"Broken: {kernel}")
    say(f"{basis}\n")
    if shown:
        columns = ["On the shapes that both timed", "Kernel", "Measured", "Expected", "From", "Change", "Allowed", ""]
        print_table("", columns, map(_row, shown), left=2)
    if any(finding.match == "other kernel" for finding in shown):
        say("* The reference was timed with another kernel, so a larger shortfall is allowed.", "dim")
    if health.not_compared:
        say(f"Not compared, since the reference lacks them: {'; '.join(health.not_compared)}.", "dim")
    for remark in health.remarks:
        say(f"Note: {remark}")


def _display_priority(finding: Finding) -> tuple[bool, float, bool, float]:
    """A sort key that puts last the kernel to show for a figure: the furthest short, or else the one a server runs."""
    return (
        finding.short,
        -finding.change if finding.short else 0,
        finding.timing == "sustained" and finding.unit == "FLOP/s",
        finding.expected,
    )


def _figures(count: int) -> str:
    return f"{count} figure{'' if count == 1 else 's'}"


def _row(finding: Finding) -> list[Cell]:
    is_burst = finding.unit == "FLOP/s" and finding.timing == "burst"
    return [
        finding.label + (" (burst)" if is_burst else ""),
        library(finding.provider),
        rate(finding.measured, finding.unit),
        rate(finding.expected, finding.unit).partition(" ")[0],
        {"same kernel": finding.source, "other kernel": f"{finding.source}*", "datasheet": "datasheet"}[finding.match],
        f"{finding.change:+.1%}",
        f"{-finding.allowed:.1%}",
        plain("SHORT", "bold red") if finding.short else "ok",
    ]
