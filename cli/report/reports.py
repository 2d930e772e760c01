"""The reports of `compare`, `show`, `plan` and `bench`, each with its charts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ...roofline.api import (
    Card,
    Comparison,
    Diagnosis,
    Job,
    Outcome,
    Plan,
    SideBySide,
    Solution,
    Validation,
    compare_figures,
    gpus_of,
    score,
)
from ..terminal import figure
from . import card_tables, cost_view, diagnosis_view, plan_tables, plan_view
from .assumed import FORECAST, assumed_sections, deciding
from .card_charts import card_charts, roofline_chart, rooflines
from .document import Chart, Report, Section, Tile
from .plan_charts import Shown, load_chart, operations_on_roofline, plan_charts, roof_dtypes
from .verdict import serving_verdict
from .words import counted, describe_bounds, describe_range, listed, money, whole

_Part = TypeVar("_Part", Section, Chart)


def comparison_report(result: SideBySide) -> Report:
    comparison, job, outcomes = result.figures, result.job, result.outcomes
    answer, reasons = card_tables.verdict(comparison)
    alone = len(comparison.cards) == 1
    report = Report(
        subject=("Profile of " if alone else "Comparing ") + listed([card.name for card in comparison.cards]),
        answer=answer,
        reasons=reasons,
        tiles=card_tables.figure_tiles(comparison) if alone else card_tables.card_tiles(comparison),
        cautions=comparison.unlike,
        sections=[
            card_tables.main_figures(comparison),
            card_tables.spread_section(comparison.spreads),
            card_tables.relative_figures(comparison),
            card_tables.basis(comparison),
        ],
        appendix=[card_tables.other_figures(comparison), Section("Credits", notes=comparison.credits)],
        warnings=[*result.warnings, *_warnings(comparison, outcomes)],
        open_sections=2 if comparison.spreads and not job else 1,
    )
    if job is None:
        return report
    answer, reasons = serving_verdict(result, job)
    notes = list(dict.fromkeys(note for each in outcomes if each.plan for note in each.plan.notes))
    assumed, defaults = assumed_sections(job, notes)
    launches = [replace(plan_view.launch_section(o.plan), title=f"Launch on {o.name}") for o in result.ranked if o.plan]
    return replace(
        report,
        answer=answer,
        reasons=reasons,
        tiles=list(plan_tables.serving_tiles(result, job)),
        notice=FORECAST,
        assumed=assumed,
        sections=[plan_tables.serving_section(result), *report.sections],
        provided=deciding(job) if result.ranked else "",
        launch=next(iter(launches), None),
        appendix=[*map(_on_screen, [*launches[1:], report.appendix[0]]), defaults, *report.appendix[1:]],
        open_chart="load" if result.curves else "latency",
    )


def _on_screen(part: _Part) -> _Part:
    """A detail that a decision does not rest on, and that is printed only if the reader has opened it."""
    return replace(part, is_printed=False)


def _warnings(comparison: Comparison, outcomes: Sequence[Outcome]) -> list[str]:
    """Each distinct warning, prefixed with the names of the fleets that it applies to."""
    names: dict[str, list[str]] = defaultdict(list)
    for outcome in outcomes:
        for warning in outcome.plan.warnings if outcome.plan else ():
            if warning not in outcome.offer.card.warnings:
                names[warning].append(outcome.name)
    return [*comparison.warnings, *(f"{listed(each)}: {warning}" for warning, each in names.items())]


def comparison_charts(result: SideBySide) -> list[Chart]:
    cards = result.cards
    plans = [
        Shown(each.offer.card, cards.index(each.offer.card), each.solution.plan, each.solution.steps())
        for each in result.outcomes
        if each.solution
    ]
    # Most charts are of one replica, so of two fleets that differ only in size, the one that passes is enough.
    holding = {each.replica: each for each in sorted(plans, key=lambda each: not each.plan.problems)}
    shown = [each for each in plans if each is holding[each.replica]]
    if not (shown and result.job):
        return [roofline_chart(rooflines(cards)), *card_charts(cards)]
    together = rooflines(cards, roof_dtypes(shown[0])[-1:]) if cards[1:] else []
    by_load = (
        [replace(load_chart(result, result.job), tables=[plan_tables.winners_table(result, result.job)])]
        if result.curves
        else []
    )
    roofs = roofline_chart([*together, *map(operations_on_roofline, shown)])
    return [*by_load, *plan_charts(shown), roofs, *map(_on_screen, card_charts(cards))]


def card_report(card: Card, remarks: Sequence[str]) -> tuple[Report, list[Chart]]:
    alone = SideBySide([card], compare_figures([card]))
    report = comparison_report(alone)
    sections = [*report.sections, Section("During the probe", notes=remarks)]
    return replace(report, reasons=[f"Timings: {card.description}."], sections=sections), comparison_charts(alone)


def plan_report(job: Job, solution: Solution) -> tuple[Report, list[Chart]]:
    plan, card = solution.plan, Card.calibrated(solution.chosen.card)
    shown = Shown(card, 0, plan, solution.steps())
    hardware, leading = compare_figures([card]), list(plan_view.answers(plan))
    assumed, defaults = assumed_sections(job, [*plan_view.basis(plan), *plan.notes])
    report = Report(
        subject=f"Plan for {plan.model}",
        answer=_plan_answer(plan),
        provided=deciding(job),
        launch=plan_view.launch_section(plan),
        reasons=[*plan_view.summary(plan), *_money_verdicts(plan)],
        tiles=list(_plan_tiles(plan)),
        notice=FORECAST,
        cautions=plan_view.problems(plan),
        assumed=assumed,
        warnings=plan.warnings,
        sections=[*leading, *plan_view.details(plan), plan_view.benchmarks_section(plan)],
        appendix=[
            defaults,
            card_tables.main_figures(hardware),
            card_tables.basis(hardware),
            Section("Credits", notes=hardware.credits),
        ],
        open_sections=len(leading),
        open_chart="frontier" if plan.optimized else "latency",
    )
    return report, [
        *plan_charts([shown]),
        roofline_chart([operations_on_roofline(shown)]),
        *map(_on_screen, card_charts([card])),
    ]


def _plan_answer(plan: Plan) -> str:
    headline = plan_view.headline(plan)
    if plan.problems:
        return f"{headline} falls short"
    if plan.fleet.max_rate:
        return f"{headline} carries {figure(plan.fleet.max_rate)} requests/s"
    return f"The API is cheaper than {headline}" if cost_view.is_api_cheaper(plan) else headline


def server_report(
    diagnosis: Diagnosis, sections: Sequence[Section], runs: Sequence[Validation], warnings: Sequence[str]
) -> tuple[Report, list[Chart]]:
    tiles = [
        Tile(each.case.capitalize(), f"{figure(each.measured_ms)} ms", [f"should be {figure(each.expected_ms)} ms"])
        for each in diagnosis.causes
    ]
    report = Report(
        subject=diagnosis.setup,
        answer=diagnosis_view.verdict(diagnosis),
        reasons=[diagnosis_view.limit(diagnosis)],
        tiles=tiles,
        sections=sections,
        warnings=warnings,
        open_sections=len(sections),
        open_chart="latency",
    )
    return report, [diagnosis_view.runs_chart(runs)]


def _money_verdicts(plan: Plan) -> Iterator[str]:
    if plan.cost and (way := cost_view.cheapest_way(plan, plan.cost)):
        yield way
    if plan.mixed:
        yield cost_view.mixed_verdict(plan, plan.mixed)


def _plan_tiles(plan: Plan) -> Iterator[Tile]:
    source = plan.calibration.source

    def tile(label: str, value: str, bounds: str, detail: str) -> Tile:
        return Tile(label, value, [f"range {bounds}", detail] if bounds else [detail], source)

    gpus = describe_bounds(gpus_of(plan), whole)
    yield tile("Fleet", counted(plan.fleet.gpus, "GPU"), gpus, f"limited by {plan.limit}")
    if run := plan.batch:
        bounds = f"{figure(run.hours_low)} – {figure(run.hours_high)}"
        yield tile("The job", f"{figure(run.hours)} hours", bounds, f"{figure(run.output_tok_s)} tokens/s")
    for label, value in () if run else (("First token", plan.ttft_ms), ("Each token after", plan.tpot_ms)):
        yield tile(label, f"{figure(value.mean)} ms", describe_range(value), f"95% within {figure(value.p95)} ms")
    if cost := plan.cost:
        bill = score(plan, "cost of the job" if run else "cost of an hour")
        slower = plan.output_tok_s.mean / run.output_tok_s if run else 1
        per_million = f"{money(slower * cost.per_million_output_tokens)} per 1M output tokens"
        yield tile("Cost", money(bill.value) + ("" if run else " an hour"), describe_bounds(bill, money), per_million)
    elif not run:
        yield tile("Output", f"{figure(plan.output_tok_s.mean)} tokens/s", describe_range(plan.output_tok_s), "in all")
