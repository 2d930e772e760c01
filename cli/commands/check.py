"""`roofcast check`: is this card as fast as it should be?"""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from ...catalog.errors import InfeasibleError, InputError
from ...roofline.api import (
    Amount,
    Calibration,
    Finding,
    Health,
    Profile,
    Seconds,
    Text,
    Verdict,
    check_health,
    check_many,
    datasheet_of,
    own_profile,
    reference_profile,
)
from ..device.extras import require_probe_extra
from ..options.command import Positional, command
from ..options.common import DeviceName, Json
from ..terminal import Cell, plain, print_json, print_table, say
from ..waiting import working
from .show import library, rate


@command()
def check(
    profiles: Annotated[
        Sequence[str],
        Positional(metavar="PROFILE...", help="Profile files or names. A GPU's id means your newest profile of it."),
    ] = (),
    against: Annotated[
        str | None, Text("--against", metavar="PROFILE", help="Compare with this profile instead of the shipped one.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Amount("--tolerance", help="The shortfall to allow on every figure: 0.03 is 3%.", least=1e-6, most=0.9),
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
    if soak and (profiles or against):
        raise InputError("--soak tests the local card, not a profile. Run the two checks one after the other.")
    if device and not soak:
        raise InputError("--device picks the card for --soak. Add --soak 10m, or leave it out.")
    if soak:
        healthy = _check_soak(device, soak, tolerance, as_json)
    elif not profiles:
        raise InputError("Name one or more profiles to check, or test the local card with --soak 10m.")
    else:
        with working("Reading the profiles"):
            own = {name: own_profile(name) for name in profiles}
        healthy = (_check_one if len(own) == 1 else _check_many)(own, against, tolerance, as_json)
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


def _check_many(profiles: dict[str, Profile], against: str | None, tolerance: float | None, as_json: bool) -> bool:
    with working(f"Checking {len(profiles):,} cards"):
        verdicts = check_many(profiles, reference_profile(against) if against else None, tolerance)
    healthy = all(verdict.healthy for verdict in verdicts)
    if as_json:
        outliers = [verdict.name for verdict in verdicts if verdict.outlier]
        print_json({"healthy": healthy, "outliers": outliers, "cards": verdicts})
    else:
        _show_many(verdicts, profiles)
    if not (healthy or any(verdict.failed for verdict in verdicts)):
        raise InputError(f"{sum(not verdict.healthy for verdict in verdicts)} of the profiles could not be judged.")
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
        columns = ["", "Kernel", "Measured", "Expected", "From", "Change", "Allowed", ""]
        print_table("", columns, map(_row, shown), left=2)
    if any(finding.match == "other kernel" for finding in shown):
        say("* The reference was timed with another kernel, so a larger shortfall is allowed.", "dim")
    if health.not_compared:
        say(f"Not compared, since the reference lacks them: {'; '.join(health.not_compared)}.", "dim")
    for remark in health.remarks:
        say(f"Note: {remark}")


def _show_many(verdicts: list[Verdict], profiles: dict[str, Profile]) -> None:
    failed = [verdict for verdict in verdicts if verdict.failed]
    judged = sum(not verdict.not_judged for verdict in verdicts)
    if failed:
        say(f"FAIL: {len(failed)} of {len(verdicts)} cards.", "bold red")
    elif judged == len(verdicts):
        say(f"PASS: all {judged} cards keep up.", "bold green")
    for verdict in verdicts:
        if verdict.not_judged:
            say(f"Not judged: {verdict.name}. {verdict.not_judged}")
    for verdict in failed:
        health = verdict.against_peers if verdict.outlier else verdict.against_reference
        assert health is not None
        short = dict.fromkeys(finding.label for finding in health.findings if finding.short)
        label, standard = ("Outlier", "its peers") if verdict.outlier else ("Failed", "its reference")
        sentences = [f"Short of {standard} on: {'; '.join(short)}."] if short else []
        sentences += [f"Likely cause: {cause.name}. {cause.evidence}" for cause in health.causes[:1]]
        sentences += [f"Broken: {kernel}." for kernel in health.broken]
        say(f"{label}: {verdict.name}. {' '.join(sentences)}")
    say()
    rows: list[list[Cell]] = [
        [
            verdict.name,
            _subject(profiles[verdict.name]),
            _worst(verdict.against_peers),
            _worst(verdict.against_reference),
            _status(verdict),
        ]
        for verdict in verdicts
    ]
    print_table("Each card's worst figure", ["Profile", "Card", "Against peers", "Against reference", ""], rows, left=2)
    for name, profile in profiles.items():
        if profile.run and not profile.run.finished:
            say(f"Note: the probe of {name} did not finish.")
    say(
        "Peers means the median of the cards of the same model. `roofcast check PROFILE` shows one card's figures.",
        "dim",
    )


def _status(verdict: Verdict) -> Cell:
    if verdict.failed:
        return plain("OUTLIER" if verdict.outlier else "FAIL", "bold red")
    return "ok" if verdict.healthy else ""


def _worst(health: Health | None) -> str:
    if not (health and health.findings):
        return ""
    worst = min(health.findings, key=lambda finding: finding.change + finding.allowed)
    return f"{worst.label} {worst.change:+.1%} ({worst.source})"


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
