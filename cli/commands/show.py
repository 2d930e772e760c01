"""`roofcast show`: what a card achieves, beside its datasheet."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec

from ...catalog.errors import InputError
from ...catalog.gpus import Gpu
from ...roofline.api import (
    CURVE_ROWS,
    CURVE_WIDTH,
    Calibration,
    Device,
    Figure,
    Flag,
    Profile,
    Skip,
    Unit,
    calibrate,
    can_plan,
    card_figures,
    card_named,
    efficiency_curves,
    find_profile,
    hardware_of,
    links,
    source_of_rows,
    summarize,
    timings_csv,
)
from ..options.command import Positional, command
from ..options.common import GPU_HELP, Json
from ..report.document import INFERRED, estimate_mark
from ..report.output import ChartName, ReportFile, check_output, write_report
from ..report.words import library
from ..terminal import duration, figure, gib, percent, print_json, print_table, say, warn


@command()
def show(
    gpu: Annotated[str, Positional(metavar="GPU", help=GPU_HELP)],
    as_csv: Annotated[
        bool, Flag("--csv", help="Print the raw timings, in the CSV format that `calibrate` reads.")
    ] = False,
    as_json: Json = False,
    report: ReportFile = None,
    chart: ChartName = None,
) -> None:
    """Show a card's datasheet, measured rates and efficiency."""
    check_output(report, chart)
    profile = find_profile(gpu)
    if report:
        from ..report.reports import card_report

        write_report(report, chart, *card_report(card_named(gpu), list(_remarks(profile)) if profile else []))
    if as_csv:
        if as_json:
            raise InputError("Choose one of --csv and --json.")
        if profile is None:
            raise InputError(f"{gpu} has no timings of its own. `roofcast list gpus` shows the cards that do.")
        sys.stdout.write(timings_csv(profile.measurements))
    elif profile and not can_plan(hardware_of(profile)):
        _show_profile_alone(profile, as_json)
    elif as_json:
        print_json(_card_data(calibrate(gpu)))
    else:
        _print_card(calibrate(gpu))


def print_profile(profile: Profile) -> None:
    """Prints what this profile measured, with nothing borrowed from other cards."""
    _print_heading(hardware_of(profile), profile.device)
    say()
    _print_figures(summarize(profile))
    _print_remarks(profile, profile.warnings)


def rate(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    if unit == "s":
        return duration(value)
    prefix, scale = ("T", 1e12) if unit == "FLOP/s" and value >= 1e12 else ("G", 1e9)
    return f"{figure(value / scale)} {prefix}{unit}"


def skip_remarks(skips: Sequence[Skip], verb: str = "Skipped") -> Iterator[str]:
    skipped = Counter((skip.op.name, skip.op.dtype, skip.impl, skip.cause) for skip in skips)
    reasons = {(skip.op.name, skip.op.dtype, skip.impl, skip.cause): skip.reason for skip in skips}
    for key, shapes in skipped.items():
        yield "{} {} {} by {}".format(verb, *key) + f" ({shapes} × {key[3]}): {reasons[key]}"


def _show_profile_alone(profile: Profile, as_json: bool) -> None:
    if as_json:
        print_json(_data(hardware_of(profile), profile, summarize(profile)))
    else:
        print_profile(profile)


def _print_card(calibration: Calibration) -> None:
    profile = calibration.profile
    _print_heading(calibration.gpu, profile.device if profile else None)
    say(f"Calibration: {calibration.description}\n")
    _print_figures(card_figures(calibration))
    rows = [
        [curve["dtype"], curve["source"], *map(percent, curve["efficiency"].values())]
        for curve in efficiency_curves(calibration)
    ]
    title = f"Matmul efficiency that plans use for {CURVE_WIDTH:,} × {CURVE_WIDTH:,} weights, by tokens in the step (M)"
    print_table(title, ["Weights", "Source", *(f"{m:,}" for m in CURVE_ROWS)], rows, left=2)
    _print_remarks(profile, calibration.warnings)


def _print_heading(gpu: Gpu, device: Device | None) -> None:
    say(f"{gpu.name} (--gpu {gpu.id})", "bold")
    power = (device and device.power_limit_w) or gpu.tdp_w
    facts = [
        gpu.memory_bytes and gib(gpu.memory_bytes),
        gpu.compute_capability and "compute capability {}.{}".format(*gpu.compute_capability),
        gpu.compute_capability and gpu.sm_count and f"{gpu.sm_count} SMs",
        power and f"{power:.0f} W",
        gpu.has_nvlink and "NVLink",
        device and device.ecc is not None and f"ECC {'on' if device.ecc else 'off'}",
        *(f"{name} {version}" for name, version in (device.versions.items() if device else ())),
    ]
    say(", ".join(fact for fact in facts if isinstance(fact, str)))


def _print_figures(figures: Sequence[Figure]) -> None:
    cells = {
        "": [row.label for row in figures],
        "Source": [_source(row) for row in figures],
        "Datasheet": [rate(row.datasheet, row.unit) for row in figures],
        "Measured": [estimate_mark(row) + rate(row.measured, row.unit) for row in figures],
        "Efficiency": [percent(row.efficiency) if row.efficiency else "" for row in figures],
        "Burst": [rate(row.burst, row.unit).partition(" ")[0] for row in figures],
    }
    filled = {name: column for name, column in cells.items() if any(column)}
    if not filled:
        say("No headline figure was measured.")
        return
    print_table("", list(filled), zip(*filled.values(), strict=True), left=2)
    if "Burst" in filled:
        say("Burst is the rate of a short run, before the power limit slows the card. Plans use the sustained rate.")
    if any(cell.startswith("~") for cell in cells["Measured"]):
        say(f"{INFERRED}\n")


def _source(row: Figure) -> str:
    if row.source == "borrowed":
        return f"borrowed {row.provider}"
    return f"{row.source}: {library(row.provider)}"


def _print_remarks(profile: Profile | None, warnings: Sequence[str]) -> None:
    if profile:
        _print_links(profile)
        for remark in _remarks(profile):
            say(remark)
        for credit in profile.credits:
            say(credit, "dim")
    warn(*warnings)


def _print_links(profile: Profile) -> None:
    found = {(link.sender, link.receiver): link for link in links(profile)}
    cards = sorted({card for pair in found for card in pair})
    matrices = {
        "Card to card, GB/s": {pair: link.bandwidth / 1e9 for pair, link in found.items() if link.bandwidth},
        "Card to card, latency in us": {pair: link.latency * 1e6 for pair, link in found.items() if link.latency},
    }
    for title, values in matrices.items():
        if values:
            rows = [[str(a), *(figure(values[a, b]) if (a, b) in values else "" for b in cards)] for a in cards]
            print_table(f"{title} ({source_of_rows(profile.measurements)})", ["From, to", *map(str, cards)], rows)


def _remarks(profile: Profile) -> Iterator[str]:
    if tuning := profile.run and profile.run.tuning:
        changed = f", with {len(tuning.settings)} changed from the defaults" if tuning.settings else ""
        yield f"Launch settings: {tuning.source}{changed}."
    yield from skip_remarks(profile.skips)
    states = (row.telemetry for row in profile.measurements if row.telemetry)
    for reason, timings in Counter(reason for state in states for reason in state.throttle).items():
        yield f"Throttled by {reason} in {timings:,} of {len(profile.measurements):,} timings."


def _card_data(calibration: Calibration) -> dict[str, Any]:
    return {
        **_data(calibration.gpu, calibration.profile, card_figures(calibration)),
        "calibration": {"source": calibration.source, "description": calibration.description},
        "matmul_efficiency": efficiency_curves(calibration),
        "warnings": calibration.warnings,
    }


def _data(gpu: Gpu, profile: Profile | None, figures: Sequence[Figure]) -> dict[str, Any]:
    return {
        "gpu": gpu,
        "device": profile.device if profile else None,
        "figures": [{**msgspec.structs.asdict(row), "efficiency": row.efficiency} for row in figures],
        "links": links(profile) if profile else [],
        "skips": profile.skips if profile else [],
        "warnings": profile.warnings if profile else [],
    }
