"""The reports of `compare`, `show` and `plan`, each with its charts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...roofline.cards.card import Card
from ...roofline.cards.compare import Comparison, compare
from ...roofline.planning.across_cards import Outcome, SideBySide
from ...roofline.planning.answer import Plan
from ...roofline.planning.planner import Solution
from ..terminal import figure
from . import card_tables, plan_tables, plan_view
from .card_charts import card_charts, roofline_chart, rooflines
from .document import Chart, Report, Section, Tile
from .plan_charts import Shown, operations_on_roofline, plan_charts, roof_dtypes


def comparison_report(result: SideBySide) -> Report:
    comparison, job, outcomes, ranked = result.figures, result.job, result.outcomes, result.ranked
    answer, reasons = card_tables.verdict(comparison)
    alone = len(comparison.cards) == 1
    report = Report(
        subject=("Profile of " if alone else "Comparing ")
        + card_tables.listed([card.name for card in comparison.cards]),
        answer=answer,
        reasons=reasons,
        tiles=card_tables.figure_tiles(comparison) if alone else card_tables.card_tiles(comparison),
        cautions=comparison.unlike,
        sections=[
            card_tables.main_figures(comparison),
            card_tables.relative_figures(comparison),
            card_tables.basis(comparison),
        ],
        appendix=[card_tables.other_figures(comparison), Section("Credits", notes=comparison.credits)],
        warnings=_warnings(comparison, outcomes),
    )
    if job is None:
        return report
    answer, reasons = plan_tables.serving_verdict(outcomes, ranked, job)
    tiles = list(plan_tables.serving_tiles(outcomes, ranked, job))
    sections = [plan_tables.serving_section(outcomes), *report.sections]
    return replace(report, answer=answer, reasons=reasons, tiles=tiles, sections=sections)


def _warnings(comparison: Comparison, outcomes: Sequence[Outcome]) -> list[str]:
    """Each once, after the names of all that it applies to."""
    names: dict[str, list[str]] = defaultdict(list)
    for outcome in outcomes:
        for warning in outcome.plan.warnings if outcome.plan else ():
            if warning not in outcome.offer.card.warnings:
                names[warning].append(outcome.name)
    return [*comparison.warnings, *(f"{card_tables.listed(each)}: {warning}" for warning, each in names.items())]


def comparison_charts(cards: Sequence[Card], outcomes: Sequence[Outcome] = ()) -> list[Chart]:
    plans = [
        Shown(each.offer.card, cards.index(each.offer.card), each.solution.plan, each.solution.steps())
        for each in outcomes
        if each.solution
    ]
    # The charts are of one replica, so of two fleets that differ only in size, the one that holds is enough.
    holding = {each.replica: each for each in sorted(plans, key=lambda each: not each.plan.problems)}
    shown = [each for each in plans if each is holding[each.replica]]
    if not shown:
        return [roofline_chart(rooflines(cards)), *card_charts(cards)]
    together = rooflines(cards, roof_dtypes(shown[0])[-1:]) if cards[1:] else []
    return [roofline_chart([*together, *map(operations_on_roofline, shown)]), *plan_charts(shown), *card_charts(cards)]


def card_report(card: Card, remarks: Sequence[str]) -> tuple[Report, list[Chart]]:
    report = comparison_report(SideBySide([card], compare([card])))
    sections = [*report.sections, Section("During the probe", notes=remarks)]
    return replace(report, reasons=[f"Timings: {card.description}."], sections=sections), comparison_charts([card])


def plan_report(solution: Solution) -> tuple[Report, list[Chart]]:
    plan, card = solution.plan, Card.calibrated(solution.chosen.card)
    shown = Shown(card, 0, plan, solution.steps())
    hardware = compare([card])
    *sections, table_of_sweep, launch, benchmarks = plan_view.sections(plan)
    report = Report(
        subject=f"Plan for {plan.model}",
        answer=plan_view.headline(plan) + " does not hold" * bool(plan.problems),
        reasons=list(plan_view.summary(plan)),
        tiles=_plan_tiles(plan),
        cautions=plan_view.problems(plan),
        warnings=plan.warnings,
        sections=[*sections, launch, table_of_sweep, benchmarks],
        appendix=[
            card_tables.main_figures(hardware),
            card_tables.basis(hardware),
            Section("Credits", notes=hardware.credits),
        ],
        before_charts=len(sections) + 1,
    )
    return report, [roofline_chart([operations_on_roofline(shown)]), *plan_charts([shown]), *card_charts([card])]


def _plan_tiles(plan: Plan) -> list[Tile]:
    source = plan.calibration.source
    tiles = [
        Tile(label, f"{figure(value.mean)} ms", [f"95% within {figure(value.p95)} ms"], source)
        for label, value in (("First token", plan.ttft_ms), ("Each token after", plan.tpot_ms))
    ]
    tiles.append(Tile("Output", f"{figure(plan.output_tok_s.mean)} tokens/s", [f"limited by {plan.limit}"], source))
    if cost := plan.cost:
        per_million = f"{plan_tables.money(cost.per_million_output_tokens)} per 1M output tokens"
        tiles.append(Tile("Cost", f"{plan_tables.money(cost.per_hour)} an hour", [per_million], source))
    return tiles
