"""A report's assumptions, in two sections: the options that were given or decide the answer, and the other defaults."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...roofline.api import Assumption, Job, assumptions
from .document import Section, text_table

FORECAST = "This is a forecast from microbenchmarks and a simulated engine. Benchmark one replica before you order."

_ALWAYS = {"--weights"}
_WITH_A_RATE = {"--utilisation", "--spare", "--peak-rate", "--growth", "--cache-hit"}
_WITH_A_PURCHASE = {"--lifetime-years", "--electricity-price"}


def assumed_sections(job: Job, notes: Sequence[str] = ()) -> tuple[Section, Section]:
    has_rate = any(each.design_rate for each in job.scenarios[:1]) and not job.scenarios[1:]
    decisive = (
        _ALWAYS | (_WITH_A_RATE if has_rate else set()) | (_WITH_A_PURCHASE if job.prices.purchase_price else set())
    )
    every = assumptions(job)
    shown = [each for each in every if not each.is_default or each.option in decisive]
    rest = [each for each in every if each not in shown]
    return _section("What was assumed", shown, notes), replace(
        _section("Options left at their defaults", rest), is_printed=False
    )


def deciding(job: Job) -> str:
    """The assumptions that decide a verdict, as the end of its sentence."""
    prices, usual, phrases = job.prices, job.scenarios[0], []
    if job.has_rate and not job.batch.batch_requests:
        has_peak = job.scenarios[1:] or usual.design_rate != usual.usual_rate
        load = "the peak load" if has_peak else "the mean load with no peak"
        phrases.append(
            f"at {load}" if job.has_fixed_size else f"sized for {load} at {job.sizing.utilisation:.0%} utilisation"
        )
        if not job.targets.limits:
            phrases.append("with no latency target")
    if prices.purchase_price:
        power = f"electricity at {prices.electricity_price:g} a kWh" if prices.electricity_price else "free electricity"
        phrases.append(f"with GPUs that last {prices.lifetime_years:g} years and {power}")
    return ", ".join(phrases)


def _section(title: str, rows: Sequence[Assumption], notes: Sequence[str] = ()) -> Section:
    cells = [[each.group, each.option, each.value, each.meaning] for each in rows]
    return Section(title, [text_table("", ["", "Option", "Value", "Meaning"], cells, left=4)], notes)
