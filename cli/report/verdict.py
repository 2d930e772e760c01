"""Which card wins a comparison, by how much, and how sure that is."""

from collections.abc import Iterator

from ...roofline.api import Job, Measure, Outcome, Plan, SideBySide, measure_of, rate_of
from ..terminal import figure, percent
from .cost_view import cheapest_way, is_api_cheaper
from .words import (
    describe_bounds,
    describe_engine,
    describe_lengths,
    describe_targets,
    describe_work,
    listed,
    money,
    whole,
)

UNITS: dict[Measure, str] = {
    "cost of the job": "for the job",
    "cost of an hour": "an hour",
    "cost of a token": "per 1M output tokens",
    "GPUs": "GPUs",
    "time for a request": "requests/s",
}


def serving_verdict(result: SideBySide, job: Job) -> tuple[str, list[str]]:
    first = next((outcome.plan for outcome in (*result.ranked, *result.outcomes) if outcome.plan), None)
    context = [_describe_job(first, job)] if first else []
    if not (result.ranked and first):
        return f"None of these can serve {job.model} as asked", context
    best, tied = result.ranked[0], result.tied
    if tied[1:]:
        answer = f"{listed([each.name for each in tied])} tie for serving {first.model}"
    else:
        answer = f"{best.name} {_merit(result, first, job)}"
    if job.split.is_asked or job.routes:
        answer += ", with prefill workers" if job.split.is_asked else ", with no routes"
    if first.cost and is_api_cheaper(first):
        answer = f"The API is cheaper than any of these. Among them, {answer}"
    return answer, [*_margin(result, job), *_alternatives(result, job), *_remarks(result, first), *context]


def amount(result: SideBySide, outcome: Outcome, job: Job) -> tuple[str, str]:
    """The cost or GPU count by which a card is ranked, and its range, both as text."""
    measure, score = measure_of(job), result.score(outcome)
    if outcome.plan and measure == "time for a request":
        return f"{figure(rate_of(outcome.plan).value)} requests/s", describe_bounds(rate_of(outcome.plan), figure)
    show, unit = (whole if measure == "GPUs" else money), UNITS[measure]
    unit = "GPU" if unit == "GPUs" and score.value == 1 else unit
    return f"{show(score.value)} {unit}", describe_bounds(score, show)


def _describe_job(plan: Plan, job: Job) -> str:
    targets = f"; targets at {plan.targets.statistic}: {describe_targets(plan)}" if plan.targets.limits else ""
    scenarios = f" ({plan.load.name}, the hardest of {len(plan.scenarios)} scenarios)" if plan.scenarios[1:] else ""
    usual = job.scenarios[0].usual_rate or 0
    is_peak = usual and plan.load.rate != usual and not (plan.batch or job.scenarios[1:])
    peak = f" (the peak; the average is {usual:,.4g}/s)" if is_peak else ""
    weights = " or ".join(job.sizing.precisions) or plan.layout.weights
    work = describe_lengths(plan.load) if job.asks_capacity else describe_work(plan)
    return f"{plan.model} in {weights} with {describe_engine(plan)}: {work}{peak}{scenarios}{targets}."


def _merit(result: SideBySide, best: Plan, job: Job) -> str:
    rivals = [each.plan for each in result.ranked[1:] if each.plan]
    if not rivals:
        return f"{'can serve' if len(result.outcomes) == 1 else 'is the only choice that serves'} {best.model}"
    if measure_of(job) == "time for a request":
        return f"carries the most traffic for {best.model}"
    if measure_of(job) != "GPUs":
        return f"serves {best.model} at the lowest cost"
    if all(best.fleet.gpus < rival.fleet.gpus for rival in rivals):
        return f"serves {best.model} with the fewest GPUs"
    return f"serves {best.model} {'cheapest' if best.cost else 'fastest'} of those that need the fewest GPUs"


def _margin(result: SideBySide, job: Job) -> Iterator[str]:
    def with_range(outcome: Outcome) -> str:
        value, bounds = amount(result, outcome, job)
        return f"{value} ({bounds})" if bounds else value

    best, *rivals = result.ranked
    if not rivals:
        return
    rival, by_rate = rivals[0], measure_of(job) == "time for a request"
    if best.plan and rival.plan and result.compares_replies(best, rival):
        ours, theirs = (figure(plan.latency_ms.mean / 1e3) for plan in (best.plan, rival.plan))
        yield f"{best.name} finishes a reply in {ours} s, against {theirs} s for {rival.name}."
    elif by_rate:
        yield f"{best.name} carries {with_range(best)}, against {with_range(rival)} for {rival.name}."
    else:
        lead = 1 - result.score(best).value / result.score(rival).value
        verb = "needs" if measure_of(job) == "GPUs" else "costs"
        than = f"{percent(lead)} less than" if round(lead, 2) else "about the same as"
        yield f"{best.name} {verb} {with_range(best)}: {than} {rival.name}, at {with_range(rival)}."
    for other in dict.fromkeys([rival, *(each for each in result.tied if each is not best)]):
        ratio = result.ratio(other, best) if by_rate else result.ratio(best, other)
        holds = ratio.low <= 1 <= ratio.high
        meaning = (
            "includes 1, so the forecast cannot choose between them" if holds else "excludes 1, so the lead is clear"
        )
        subject = "The ratio of the two" if other is rival else f"Its ratio to {other.name}, at {with_range(other)},"
        if bounds := describe_bounds(ratio, "{:.2f}".format):
            yield f"{subject} is {ratio.value:.2f}, with a range of {bounds}. That range {meaning}."
    if not (job.prices.has_gpus or job.asks_capacity):
        yield "Give --price or --purchase-price to rank them by cost."


def _alternatives(result: SideBySide, job: Job) -> Iterator[str]:
    """Sentences that name the best colocated fleet and the best fleet with routes, if any."""
    plans = [(each.offer.card.name, each.plan) for each in result.ranked if each.plan]
    colocated = [(name, each) for name, plan in plans if plan.versus and (each := plan.versus.ordinary)]
    mixed = [(name, mix) for name, plan in plans if (mix := plan.mixed) and not any(r.problems for r in mix.routes)]
    leader = plans[0][1].fleet
    for way, fleets in (("Without prefill workers", colocated), ("With routes", mixed)):
        if bills := [(fleet.cost_per_hour or fleet.gpus, fleet.gpus, name) for name, fleet in fleets]:
            bill, gpus, name = min(bills)
            price = f", at {money(bill)} an hour" if job.prices.has_gpus else ""
            is_better = job.has_goal and bill < (leader.cost_per_hour or leader.gpus)
            remark = ": that beats every fleet ranked here" if is_better else ""
            yield f"{way}, the best is {gpus:,} × {name}{price}{remark}."


def _remarks(result: SideBySide, best: Plan) -> Iterator[str]:
    if best.cost and (way := cheapest_way(best, best.cost)):
        yield f"For {result.ranked[0].name}: {way[0].lower()}{way[1:]}"
    plans = [(outcome.name, outcome.plan) for outcome in result.ranked if outcome.plan]
    quickest, fastest = min(plans, key=lambda named: named[1].latency_ms.mean)
    if fastest is not best and not (best.batch or best.fleet.max_rate):
        times = (f"{figure(plan.latency_ms.mean / 1e3)} s" for plan in (fastest, best))
        yield f"{quickest} finishes a reply soonest: in {' against '.join(times)}."
    if borrowed := [name for name, plan in plans if plan.calibration.source == "borrowed"]:
        yield f"The figures for {listed(borrowed)} are borrowed from another card: probe one before buying."
