"""What a plan costs: owned, rented, from an API, or as a mix of models."""

from collections.abc import Iterator

from ...roofline.api import Cost, Mixed, Plan, Way, score
from ..terminal import figure, percent
from .document import Section, text_table
from .words import counted, describe_bounds, describe_layout, money

WAYS: dict[Way, str] = {"own": "Own", "rent": "Rent", "api": "Call the API"}
DOING: dict[Way, str] = {"own": "owning", "rent": "renting", "api": "the API"}

_TOO_CLOSE = " The difference is smaller than the forecast's error, so it could go either way."


def cost_section(plan: Plan, cost: Cost) -> Section:
    if (run := plan.batch) and run.cost:
        bounds = describe_bounds(score(plan, "cost of the job"), money)
        said = f"{money(run.cost)} for the job ({bounds}), {DOING[cost.hosting]} at {money(cost.per_hour)} an hour."
        return Section(
            "Cost, at your prices", notes=[said, *filter(None, [cheapest_way(plan, cost)]), *_ownership(plan, cost)]
        )
    rows = [
        [
            WAYS[each.way],
            *map(money, (each.per_hour, each.per_month, each.per_million_output_tokens, each.per_million_tokens)),
        ]
        for each in cost.ways
    ]
    columns = ["", "An hour", "A month", "1M output tokens", "1M tokens, in and out"]
    notes = [
        *filter(None, [cheapest_way(plan, cost)]),
        f"The cost per token assumes an average of {figure(cost.usual_rate)} requests/s"
        f" ({figure(cost.usual_output_tok_s)} output tokens/s), 24 hours a day.",
        *_ownership(plan, cost),
        *paybacks(cost),
        *break_even(cost),
    ]
    return Section("Cost", [text_table("Cost at your prices and the average load", columns, rows)], notes)


def cheapest_way(plan: Plan, cost: Cost) -> str:
    if plan.overloaded:  # then it does not do the job that the API would
        return ""
    if run := plan.batch:
        if not (run.cost and run.api_cost):
            return ""
        (least, best), (most, other) = sorted([(run.cost, DOING[cost.hosting]), (run.api_cost, DOING["api"])])
        return f"Cheapest is {best}, at {money(least)} for the job against {money(most)} for {other}."
    if len(cost.ways) < 2:
        return ""
    first, second, *_ = sorted(cost.ways, key=lambda each: each.per_hour)
    hosting = score(plan, "cost of an hour")
    is_close = "api" in (first.way, second.way) and hosting.low <= (cost.api_per_hour or 0) <= hosting.high
    return (
        f"Cheapest is {DOING[first.way]}, at {money(first.per_month)} a month against {money(second.per_month)} for"
        f" {DOING[second.way]}.{_TOO_CLOSE if is_close else ''}"
    )


def is_api_cheaper(plan: Plan) -> bool:
    if run := plan.batch:
        return bool(run.cost and run.api_cost and run.api_cost < run.cost)
    return plan.cost is not None and not plan.overloaded and plan.cost.cheapest == "api"


def paybacks(cost: Cost) -> Iterator[str]:
    for way, months in cost.payback_months.items():
        late = ", which is beyond their lifetime" if (cost.own_per_hour or 0) > _hourly(cost, way) else ""
        when = (
            f"pay back in {figure(months)} months{late}" if months else "never pay back: their power alone costs more"
        )
        yield f"Against {DOING[way]}, the GPUs {when}."


def break_even(cost: Cost) -> Iterator[str]:
    if cost.break_even_rate:
        yield (
            f"Hosting first breaks even with the API at {figure(cost.break_even_rate)} requests/s, on"
            f" {counted(cost.break_even_gpus or 0, 'GPU')}, if the peak rate scales with the average."
        )
    elif cost.breaks_even is not None:
        yield "Hosting never breaks even with the API: the cost of the GPUs grows as fast as the traffic does."


def _hourly(cost: Cost, way: Way) -> float:
    return next(each.per_hour for each in cost.ways if each.way == way)


def _ownership(plan: Plan, cost: Cost) -> Iterator[str]:
    if (spare := (cost.gpus_bought or 0) - plan.fleet.gpus) > 0:
        more, serving = spare // plan.layout.gpus, plan.fleet.replicas - plan.fleet.spare
        room = (
            f", enough for {counted(more, 'more replica')} and {percent(more / serving)} more traffic"
            if more and not plan.prefill
            else ""
        )
        yield (
            f"GPUs are sold in whole machines (--sold-in), so owning means buying {cost.gpus_bought:,}."
            f" That leaves {counted(spare, 'GPU')} of headroom{room}."
        )
    if cost.purchase:
        yield (
            f"Owning is {money(cost.purchase)} up front, and each GPU draws {cost.watts:,.0f} W ({cost.power_source})."
            " Hosts, cooling, space and staff are not counted unless your prices include them."
        )


def mixed_section(plan: Plan, mixed: Mixed) -> Section:
    rows = [
        [
            each.name,
            each.model or "the API",
            f"{each.replicas:,} × {describe_layout(each.layout)} ({each.source})" if each.layout else "",
            f"{each.share:.1%}",
            f"{each.input_len:,}" if each.share else "",
            f"{each.gpus:,}",
            *(figure(latency.p95) if latency else "" for latency in (each.ttft_ms, each.tpot_ms)),
            *([money(each.cost_per_hour or 0)] if plan.cost else []),
        ]
        for each in mixed.routes
    ]
    columns = ["Route", "Served by", "Replicas", "Requests", "Tokens in", "GPUs", "p95 TTFT, ms", "p95 TPOT, ms"]
    if plan.cost:
        columns.append("Cost an hour")
    table = text_table("With routes", columns, rows, left=3)
    problems = [f"{each.name}: {problem}" for each in mixed.routes for problem in each.problems]
    notes = [mixed_verdict(plan, mixed), *problems, "roofcast does not judge the quality of each model's replies."]
    commands = [line for each in mixed.routes if each.command for line in (f"# {each.name!r}", each.command)]
    return Section("A mixed fleet", [table], notes, "\n".join(commands))


def mixed_verdict(plan: Plan, mixed: Mixed) -> str:
    if any(each.problems for each in mixed.routes):
        return "The mixed fleet cannot serve all its routes."
    if not mixed.single_gpus:
        return f"Only the mixed fleet serves all the traffic, on {counted(mixed.gpus, 'GPU')}."
    if mixed.cost_per_hour is None or not mixed.single_cost_per_hour:
        return f"The mixed fleet takes {counted(mixed.gpus, 'GPU')}, against {mixed.single_gpus:,} for one model."
    change = mixed.cost_per_hour / mixed.single_cost_per_hour - 1
    single = score(plan, "cost of an hour")
    is_close = single.low <= mixed.cost_per_hour <= single.high
    by = f"{percent(abs(change))} {'less' if mixed.mix_wins else 'more'}" if round(change, 2) else "about the same"
    return (
        f"The mixed fleet costs {money(mixed.cost_per_hour)} an hour, against {money(mixed.single_cost_per_hour)} for"
        f" one model for everything: {by}.{_TOO_CLOSE if is_close else ''}{_other_scenarios(mixed)}"
    )


def _other_scenarios(mixed: Mixed) -> str:
    more = sum(each.dearest_per_hour - (each.cost_per_hour or 0) for each in mixed.routes if each.dearest_per_hour)
    return f" That is in the first scenario: in another, the API adds up to {money(more)} an hour." if more else ""
