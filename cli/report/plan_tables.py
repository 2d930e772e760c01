"""Plans side by side, as a table, tiles and sentences."""

from collections.abc import Callable, Iterator, Sequence

from ...roofline.planning.across_cards import Outcome, bill
from ...roofline.planning.answer import Plan
from ...roofline.planning.job import Job
from ...roofline.workload.metrics import METRIC_NAMES, Metric, Statistic
from ..terminal import figure, gib, percent
from .document import Cell, Section, Table, Tile, labelled
from .plan_view import counted, describe_layout, describe_load, describe_range

Fact = Callable[[Plan], Cell | str | None]

_TOO_CLOSE = " The gap is within the forecast's error."


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else figure(amount)


def describe_job(plan: Plan) -> str:
    limits = [f"{METRIC_NAMES[metric]} {limit:,.10g} ms" for metric, limit in plan.targets.limits.items()]
    targets = f"; targets at {plan.targets.statistic}: {', '.join(limits)}" if limits else ""
    scenarios = f" ({plan.load.name}, the hardest of {len(plan.scenarios)} scenarios)" if plan.scenarios[1:] else ""
    return f"{plan.model} with {plan.engine} {plan.engine_version}: {describe_load(plan.load)}{scenarios}{targets}."


def _forecast(value: float, plan: Plan, detail: str = "") -> Cell:
    return Cell(figure(value), detail, plan.calibration.source)


def _latency(metric: Metric, statistic: Statistic) -> Fact:
    def fact(plan: Plan) -> Cell:
        if plan.overloaded:
            return Cell("overloaded", tone="fails")
        latency = getattr(plan, metric)
        return _forecast(getattr(latency, statistic), plan, describe_range(latency) * (statistic == "mean"))

    return fact


_FACTS: dict[tuple[str, str], Fact] = {
    ("GPUs in all", ""): lambda plan: f"{plan.fleet.gpus:,}",
    ("Replicas", ""): lambda plan: f"{plan.fleet.replicas:,} of {describe_layout(plan.layout)}",
    ("Weights and KV", ""): lambda plan: f"{plan.layout.weights}, {plan.memory.kv_dtype}",
    ("KV pool on each GPU", ""): lambda plan: gib(plan.memory.kv_pool_bytes),
    ("Requests that fit a replica", ""): lambda plan: f"{plan.requests_that_fit:,}",
    ("Mean TTFT and its range", "ms"): _latency("ttft_ms", "mean"),
    ("p95 TTFT", "ms"): _latency("ttft_ms", "p95"),
    ("Mean TPOT and its range", "ms"): _latency("tpot_ms", "mean"),
    ("p95 TPOT", "ms"): _latency("tpot_ms", "p95"),
    ("Output", "tokens/s"): lambda plan: _forecast(plan.output_tok_s.mean, plan),
    ("Capacity used", ""): lambda plan: percent(used) if (used := plan.fleet.utilisation) else None,
    ("Limited by", ""): lambda plan: plan.limit,
    ("Cost of an hour", ""): lambda plan: money(plan.cost.per_hour) if plan.cost else None,
    ("Cost of 1M output tokens", ""): lambda plan: money(plan.cost.per_million_output_tokens) if plan.cost else None,
}


def serving_section(outcomes: Sequence[Outcome]) -> Section:
    rows = [
        labelled("Serves the load", [Cell("no", tone="fails") if each.problems else "yes" for each in outcomes]),
        labelled("The model fits on", [counted(each.fits_on, "GPU") if each.fits_on else "–" for each in outcomes]),
    ]
    for (label, unit), fact in _FACTS.items():
        cells = [fact(outcome.plan) if outcome.plan else None for outcome in outcomes]
        if any(cells):
            rows.append(labelled(label, [cell or "–" for cell in cells], unit))
    note = "TTFT is the time to the first token, and TPOT that for each one after. Ranges come from measured error."
    table = Table("Latency, GPUs and cost", ["", *(outcome.name for outcome in outcomes)], rows, note)
    problems = [f"{outcome.name}: {problem.rstrip('.')}." for outcome in outcomes for problem in outcome.problems]
    return Section("Serving the model", [table], problems)


def serving_tiles(outcomes: Sequence[Outcome], ranked: Sequence[Outcome], job: Job) -> Iterator[Tile]:
    for outcome in (*ranked, *(outcome for outcome in outcomes if outcome.problems)):
        source, plan = outcome.source, outcome.plan
        if plan is None or outcome.problems:
            yield Tile(outcome.name, _failure(outcome), [], source, "fails")
            continue
        speed = f"{figure(plan.output_tok_s.mean)} tokens/s"
        latency = [
            f"{figure(plan.ttft_ms.mean)} ms to the first token",
            f"{figure(plan.tpot_ms.mean)} ms for each after",
        ]
        if plan.cost is None:
            value, *details = counted(plan.fleet.gpus, "GPU") if job.has_goal else speed, *latency
        elif job.has_goal:
            value, *details = f"{money(plan.cost.per_hour)} an hour", *latency
        else:
            value, *details = f"{money(plan.cost.per_million_output_tokens)} per 1M tokens", speed, *latency
        yield Tile(outcome.name, value, details, source, "best" if outcome is ranked[0] else "")


def _failure(outcome: Outcome) -> str:
    if outcome.offer.card.calibration is None:
        return "Too few timings"
    if not outcome.fits:
        return "Does not fit"
    return "Overloaded" if outcome.plan and outcome.plan.overloaded else "Falls short"


def serving_verdict(outcomes: Sequence[Outcome], ranked: Sequence[Outcome], job: Job) -> tuple[str, list[str]]:
    plans = [(outcome.name, outcome.plan) for outcome in ranked if outcome.plan]
    first = next((outcome.plan for outcome in (*ranked, *outcomes) if outcome.plan), None)
    context = [describe_job(first), *first.notes] if first else []
    if not plans:
        return f"None of these can serve {job.model} as asked", context
    (name, best), *rivals = plans
    reasons = [_against(best, *rival, job) for rival in rivals[:1]]
    quickest, fastest = min(plans, key=lambda named: named[1].latency_ms.mean)
    if fastest is not best:
        times = (f"{figure(plan.latency_ms.mean / 1e3)} s" for plan in (fastest, best))
        reasons.append(f"{quickest} finishes a reply soonest: in {' against '.join(times)}.")
    if borrowed := [name for name, plan in plans if plan.calibration.source == "borrowed"]:
        reasons.append(
            f"The figures for {', '.join(borrowed)} are borrowed from another card: probe one before buying."
        )
    return f"{name} {_merit(best, [plan for _, plan in rivals], job, len(outcomes))}", context + reasons


def _merit(best: Plan, rivals: Sequence[Plan], job: Job, entered: int) -> str:
    if not rivals:
        return f"{'can serve' if entered == 1 else 'is the only choice that serves'} {best.model}"
    if best.cost and job.sizing.objective != "gpus":
        return f"serves {best.model} at the lowest cost"
    if all(best.fleet.gpus < rival.fleet.gpus for rival in rivals):
        return f"serves {best.model} with the fewest GPUs"
    return f"serves {best.model} {'cheapest' if best.cost else 'fastest'} of those that need the fewest GPUs"


def _against(best: Plan, name: str, rival: Plan, job: Job) -> str:
    if best.cost is None or rival.cost is None:
        is_close = rival.fleet.gpus == best.fleet.gpus and rival.latency_ms.mean < best.latency_ms.high
        return f"The runner-up is {name}.{_TOO_CLOSE * is_close} Give --price to rank them by cost."
    unit = "an hour" if job.has_goal else "for a million output tokens"
    ours, theirs = bill(job, best.cost), bill(job, rival.cost)
    if money(ours) == money(theirs):
        return f"It costs {money(ours)} {unit} at your prices, as does the runner-up, {name}."
    # The cost of a token is only as sure as the throughput.
    is_close = not job.has_goal and ours < theirs < ours * best.output_tok_s.mean / best.output_tok_s.low
    doubt = _TOO_CLOSE * is_close
    return f"It costs {money(ours)} {unit} at your prices, against {money(theirs)} for the runner-up, {name}.{doubt}"
