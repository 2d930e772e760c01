"""A comparison for other programs to read. Rates are in bytes and FLOPs a second."""

from collections.abc import Iterator

from msgspec.structs import asdict

from ...catalog.tables import to_csv
from ...roofline.api import Plan, SideBySide, Value, assumptions
from ..terminal import to_json

_COLUMNS = ("card", "figure", "unit", *Value.__struct_fields__, "note")


def as_json(answer: str, result: SideBySide) -> str:
    serving = [
        {
            "name": each.name,
            "card": each.offer.card.name,
            "fits": each.fits,
            "problems": each.problems,
            "ratio": result.ratio(each, result.ranked[0])._asdict() if each in result.ranked[1:] else None,
            "plan": each.plan,
        }
        for each in result.outcomes
    ]
    order = {"ranking": [each.name for each in result.ranked], "tied": [each.name for each in result.tied]}
    assumed = assumptions(result.job) if result.job else []
    return to_json({"answer": answer, **asdict(result.figures), "serving": serving, **order, "assumptions": assumed})


def as_csv(result: SideBySide) -> str:
    comparison = result.figures
    rows: list[dict[str, object]] = [
        {"card": card, "figure": row.key, "unit": row.unit, **asdict(value)}
        for row in comparison.rows
        for card, value in row.values.items()
    ]
    for outcome in result.outcomes:
        about = {"card": outcome.name, "source": outcome.source}
        note = " ".join(outcome.problems)
        rows.append({**about, "figure": "serving.fits", "measured": int(outcome.fits)})
        rows.append({**about, "figure": "serving.holds", "measured": int(not outcome.problems), "note": note})
        if outcome in result.ranked:
            rows.append({**about, "figure": "serving.rank", "measured": result.ranked.index(outcome) + 1})
            rows.append({**about, "figure": "serving.tied", "measured": int(outcome in result.tied)})
        if outcome in result.ranked[1:]:
            ratios = result.ratio(outcome, result.ranked[0])._asdict()
            rows += ({**about, "figure": f"serving.ratio.{end}", "measured": ratio} for end, ratio in ratios.items())
        for name, unit, value in _forecasts(outcome.plan) if outcome.plan else ():
            rows.append({**about, "figure": f"serving.{name}", "unit": unit, "measured": value, "note": "forecast"})
    rows += ({"figure": "unlike", "note": remark} for remark in comparison.unlike)
    return to_csv(_COLUMNS, rows)


def _forecasts(plan: Plan) -> Iterator[tuple[str, str, float]]:
    yield "gpus", "", plan.fleet.gpus
    yield "replicas", "", plan.fleet.replicas
    yield "tp", "", plan.layout.tp
    yield "pp", "", plan.layout.pp
    yield "dp_attention", "", plan.layout.dp_attention
    yield "kv_pool", "B", plan.memory.kv_pool_bytes
    yield "requests_that_fit", "", plan.requests_that_fit
    for name, latency in (("ttft", plan.ttft_ms), ("tpot", plan.tpot_ms)):
        yield from ((f"{name}.{statistic}", "ms", value) for statistic, value in asdict(latency).items())
    yield "output", "tokens/s", plan.output_tok_s.mean
    if plan.cost:
        yield "cost_per_hour", "", plan.cost.per_hour
        yield "cost_per_million_output_tokens", "", plan.cost.per_million_output_tokens
        yield from ((f"{each.way}_per_month", "", each.per_month) for each in plan.cost.ways if not plan.batch)
    cost, run = plan.cost, plan.batch
    optional = {
        "gpus.low": plan.fleet.gpus_low,
        "gpus.high": plan.fleet.gpus_high,
        "max_rate": plan.fleet.max_rate,
        "max_users": plan.fleet.max_users,
        "gpus_bought": cost.gpus_bought if cost else None,
        "purchase": cost.purchase if cost else None,
        "break_even_rate": cost.break_even_rate if cost else None,
        **{
            f"batch.{name}": getattr(run, name, None)
            for name in ("hours", "hours_low", "hours_high", "cost", "api_cost")
        },
    }
    yield from ((name, "", value) for name, value in optional.items() if value)
