"""Plans side by side, as tables and tiles."""

from collections.abc import Callable, Iterator

from ...roofline.api import (
    Cost,
    Job,
    Measure,
    Metric,
    Outcome,
    Plan,
    SideBySide,
    Statistic,
    Way,
    gpus_of,
    measure_of,
    rate_of,
    score,
)
from ..terminal import figure, gib, percent
from .cost_view import DOING
from .document import Cell, Section, Table, Tile, Tone, labelled
from .technique_view import chosen_settings
from .verdict import amount
from .words import counted, describe_bounds, describe_layout, describe_range, listed, money, whole

Fact = Callable[[Plan], Cell | str | None]
Facts = dict[tuple[str, str], Fact]  # by label and unit

_MOST_SPANS = 9


def _forecast(value: float, plan: Plan, detail: str = "") -> Cell:
    return Cell(figure(value), detail, plan.calibration.source)


def _latency(metric: Metric, statistic: Statistic) -> Fact:
    def fact(plan: Plan) -> Cell | None:
        if plan.overloaded or plan.batch:
            return None if plan.batch else Cell("overloaded", tone="fails")
        latency = getattr(plan, metric)
        return _forecast(getattr(latency, statistic), plan, describe_range(latency) if statistic == "mean" else "")

    return fact


def _prefill(plan: Plan) -> str | None:
    return f"{pool.replicas:,} of {describe_layout(pool.layout)}" if (pool := plan.prefill) else None


def _colocated_gpus(plan: Plan) -> str | None:
    if not plan.versus:
        return None
    return f"{plan.versus.ordinary.gpus:,}" if plan.versus.ordinary else "none"


def _settings(plan: Plan) -> str | None:
    if not plan.optimized:
        return None
    return chosen_settings(plan.optimized) if plan.optimized.settings else "defaults"


def _speculation_limit(plan: Plan) -> str | None:
    if not plan.speculation:
        return None
    return f"{at:,}" if (at := plan.speculation.stops_paying_at) else "never"


def _hours(plan: Plan) -> Cell | None:
    run = plan.batch
    return _forecast(run.hours, plan, f"{figure(run.hours_low)} – {figure(run.hours_high)}") if run else None


_SERVING: Facts = {
    ("GPUs in all, and their range", ""): lambda plan: Cell(
        whole(plan.fleet.gpus), describe_bounds(gpus_of(plan), whole)
    ),
    ("Highest rate within the targets, and its range", "requests/s"): lambda plan: (
        _forecast(rate, plan, describe_bounds(rate_of(plan), figure)) if (rate := plan.fleet.max_rate) else None
    ),
    ("Users at that rate", ""): lambda plan: None if plan.fleet.max_users is None else f"{plan.fleet.max_users:,}",
    ("Replicas", ""): lambda plan: f"{plan.fleet.replicas:,} of {describe_layout(plan.layout)}",
    ("Prefill workers", ""): _prefill,
    ("GPUs of a colocated fleet", ""): _colocated_gpus,
    ("Weights and KV", ""): lambda plan: f"{plan.layout.weights}, {plan.memory.kv_dtype}",
    ("Settings chosen", ""): _settings,
    ("KV pool on each GPU", ""): lambda plan: gib(plan.memory.kv_pool_bytes),
    ("Requests that fit a replica's KV pool", ""): lambda plan: f"{plan.requests_that_fit:,}",
    ("Time for the job, and its range", "hours"): _hours,
    ("Mean TTFT and its range", "ms"): _latency("ttft_ms", "mean"),
    ("p95 TTFT", "ms"): _latency("ttft_ms", "p95"),
    ("Mean TPOT and its range", "ms"): _latency("tpot_ms", "mean"),
    ("p95 TPOT", "ms"): _latency("tpot_ms", "p95"),
    ("p99 gap between tokens", "ms"): _latency("itl_ms", "p99"),
    ("Speed-up from speculation", ""): lambda plan: f"{plan.speculation.speed_up:.2f}×" if plan.speculation else None,
    ("Speculation stops helping at", "requests"): _speculation_limit,
    ("Output", "tokens/s"): lambda plan: _forecast(plan.output_tok_s.mean, plan),
    ("Prompt tokens found in a cache", ""): lambda plan: (
        percent(plan.cache_hit_share) if plan.cache_hit_share else None
    ),
    ("Utilisation", ""): lambda plan: percent(used) if (used := plan.fleet.utilisation) else None,
    ("Limited by", ""): lambda plan: plan.limit,
    ("Best change, and the GPUs after it", ""): lambda plan: next(
        (
            Cell(f"{each.gpus:,}", f"{each.change} *" if each.affects_quality else each.change)
            for each in plan.fleet.savings
        ),
        None,
    ),
    ("GPUs with routes", ""): lambda plan: f"{plan.mixed.gpus:,}" if plan.mixed else None,
}


def _money(read: Callable[[Cost], float | None], show: Callable[[float], str] = money) -> Fact:
    return lambda plan: show(value) if plan.cost and (value := read(plan.cost)) else None


def _ranged(measure: Measure) -> Fact:
    def fact(plan: Plan) -> Cell | None:
        if not plan.cost or (measure == "cost of the job") != bool(plan.batch):
            return None
        bounded = score(plan, measure)
        return Cell(money(bounded.value), describe_bounds(bounded, money))

    return fact


def _monthly(way: Way) -> Fact:
    monthly = _money(lambda cost: next((each.per_month for each in cost.ways if each.way == way), None))
    return lambda plan: None if plan.batch else monthly(plan)


def _payback(way: Way) -> Fact:
    def fact(plan: Plan) -> str | None:
        if not plan.cost or plan.batch or way not in plan.cost.payback_months:
            return None
        return figure(months) if (months := plan.cost.payback_months[way]) else "never"

    return fact


def _break_even(plan: Plan) -> str | None:
    if not plan.cost or plan.cost.breaks_even is None:
        return None
    return figure(plan.cost.break_even_rate) if plan.cost.break_even_rate else "never"


def _gpu_hour(plan: Plan) -> Cell | None:
    if not (cost := plan.cost):
        return None
    paid_for = (cost.hosting == "own" and cost.gpus_bought) or plan.fleet.gpus
    return Cell(money(cost.per_hour / paid_for), DOING[cost.hosting])


def _colocated_bill(plan: Plan) -> str | None:
    colocated = plan.versus.ordinary if plan.versus else None
    return money(colocated.cost_per_hour) if colocated and colocated.cost_per_hour else None


def _power(plan: Plan) -> Cell | None:
    return Cell(whole(cost.watts), cost.power_source or "") if (cost := plan.cost) and cost.watts else None


_COSTS: Facts = {
    ("Cost of the job, and its range", ""): _ranged("cost of the job"),
    ("The job, from the API", ""): lambda plan: money(bill) if plan.batch and (bill := plan.batch.api_cost) else None,
    ("Cost of an hour, and its range", ""): _ranged("cost of an hour"),
    ("Cost of a GPU-hour", ""): _gpu_hour,
    ("Average output", "tokens/s"): _money(lambda cost: cost.usual_output_tok_s, figure),
    ("Cost of 1M output tokens", ""): _money(lambda cost: cost.per_million_output_tokens),
    ("A month, renting", ""): _monthly("rent"),
    ("A month, owning", ""): _monthly("own"),
    ("A month of the API", ""): _monthly("api"),
    ("GPUs to buy, in whole machines", ""): _money(lambda cost: cost.gpus_bought, whole),
    ("Purchase", ""): _money(lambda cost: cost.purchase),
    ("Power of a GPU", "W"): _power,
    ("Payback against renting", "months"): _payback("rent"),
    ("Payback against the API", "months"): _payback("api"),
    ("Breaks even with the API", "requests/s"): _break_even,
    ("An hour of a colocated fleet", ""): _colocated_bill,
    ("An hour with routes", ""): lambda plan: (
        money(bill) if (bill := plan.mixed and plan.mixed.cost_per_hour) else None
    ),
}


def serving_section(result: SideBySide) -> Section:
    outcomes = result.outcomes

    def rows(facts: Facts) -> Iterator[list[Cell]]:
        for (label, unit), fact in facts.items():
            cells = [fact(outcome.plan) if outcome.plan else None for outcome in outcomes]
            if any(cells):
                yield labelled(label, [cell or "–" for cell in cells], unit)

    fit = [
        labelled("Serves the load", [Cell("no", tone="fails") if each.problems else "yes" for each in outcomes]),
        labelled("The model fits on", [counted(each.fits_on, "GPU") if each.fits_on else "–" for each in outcomes]),
    ]
    columns = ["", *(outcome.name for outcome in outcomes)]
    note = "TTFT is the time to the first token, and TPOT that for each one after. Ranges come from measured error."
    tables = [
        Table("Latency and GPUs", columns, [*fit, *rows(_SERVING)], note),
        Table("Cost, in the currency of your prices", columns, list(rows(_COSTS)), "A month is 730 hours."),
    ]
    problems = [f"{outcome.name}: {problem.rstrip('.')}." for outcome in outcomes for problem in outcome.problems]
    lossy = any(each.affects_quality for outcome in outcomes if outcome.plan for each in outcome.plan.fleet.savings[:1])
    notes = [*problems, *(["A change marked * can affect the quality of replies."] if lossy else [])]
    return Section("Serving the model", [table for table in tables if table.rows], notes)


def winners_table(result: SideBySide, job: Job) -> Table:
    """A table of the best card in each range of request rates near the planned one."""
    spans, usual = result.winners, job.scenarios[0].usual_rate or 0
    here = max(place for place, span in enumerate(spans) if not place or span.start <= usual)
    first = max(0, min(here - _MOST_SPANS // 2, len(spans) - _MOST_SPANS))
    rows = [
        [
            f"{figure(span.start)} – {figure(span.end)}",
            listed(span.winners) or "none",
            "your load" if span is spans[here] else "",
        ]
        for span in spans[first : first + _MOST_SPANS]
    ]
    columns = ["Average requests/s", "Fewest GPUs" if measure_of(job) == "GPUs" else "Cheapest", ""]
    note = f"These are the {len(rows)} ranges nearest to your load, of {len(spans)}." if spans[len(rows) :] else ""
    return Table("", columns, [list(map(Cell, row)) for row in rows], note, left=3)


def serving_tiles(result: SideBySide, job: Job) -> Iterator[Tile]:
    for outcome in (*result.ranked, *(outcome for outcome in result.outcomes if outcome.problems)):
        if not (plan := outcome.plan) or outcome.problems:
            reason = outcome.problems[0][0].upper() + outcome.problems[0][1:].rstrip(".")
            yield Tile(outcome.name, _failure(outcome), [f"{reason}."], outcome.source if plan else "", "fails")
            continue
        speed, (value, bounds) = f"{figure(plan.output_tok_s.mean)} tokens/s", amount(result, outcome, job)
        details = [
            f"{figure(plan.ttft_ms.mean)} ms to the first token",
            f"{figure(plan.tpot_ms.mean)} ms for each after",
        ]
        if plan.batch:
            details = [f"done in {figure(plan.batch.hours)} hours"]
        if not (plan.cost or job.has_goal):
            value, bounds = speed, describe_range(plan.output_tok_s)
        elif not job.has_goal:
            details.insert(0, speed)
        if each := _gpu_hour(plan):
            details.insert(0, f"{each.detail} at {each.text} a GPU-hour")
        if bounds:
            details.insert(0, f"range {bounds}")
        tone: Tone = ("tied" if result.tied[1:] else "best") if outcome in result.tied else ""
        yield Tile(outcome.name, value, details, outcome.source, tone)


def _failure(outcome: Outcome) -> str:
    if outcome.offer.card.calibration is None:
        return "Too few timings"
    if not outcome.fits:
        return "Does not fit"
    return "Overloaded" if outcome.plan and outcome.plan.overloaded else "Falls short"
