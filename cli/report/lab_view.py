"""Many cards at a glance, and what has changed since their earlier probes: as text, as a page or as CSV."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from ...catalog.tables import to_csv
from ...roofline.api import HEADLINES, Verdict
from ..terminal import figure
from .document import Cell, Chart, Line, LinePlot, Report, Section, Table, Tile
from .words import SCALES, counted, library, listed

_MOST_NAMED = 5  # in a sentence


def answer(verdicts: Sequence[Verdict]) -> str:
    if failed := sum(each.failed for each in verdicts):
        return f"FAIL: {failed:,} of {counted(len(verdicts), 'card')}"
    if unjudged := sum(not each.healthy for each in verdicts):
        return f"{unjudged:,} of {counted(len(verdicts), 'card')} could not be judged"
    return f"PASS: all {len(verdicts):,} cards keep up" if verdicts[1:] else "PASS: the card keeps up"


def findings(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """A sentence or two for each finding, which names all the cards that share it."""
    cards: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in verdicts:
        if not each.healthy:
            label = {"outlier": "Outlier", "fails": "Failed"}.get(each.status, "Not judged")
            cards[label, why(each)].append(each.name)
    yield from (f"{label}: {_some(names)}. {reason}" for (label, reason), names in cards.items())


def why(verdict: Verdict) -> str:
    if not (verdict.failed and (health := verdict.against_peers if verdict.outlier else verdict.against_reference)):
        return verdict.not_judged or ""
    standard = "its peers" if verdict.outlier else "its earlier probe" if verdict.previous else "its reference"
    short = dict.fromkeys(finding.label for finding in health.findings if finding.short)
    sentences = [f"Short of {standard} on: {'; '.join(_first_few(list(short)))}."] if short else []
    sentences += [f"Likely cause: {cause.name}. {cause.evidence}" for cause in health.causes[:1]]
    return " ".join([*sentences, *(f"Broken: {kernel}." for kernel in health.broken)])


def history(verdicts: Sequence[Verdict], gone: Sequence[str] | None) -> Section:
    """What changed, for each group of cards that changed alike. `gone` were not probed again; None means no history."""
    groups: dict[object, list[Verdict]] = defaultdict(list)
    for each in verdicts:
        if each.previous:
            groups[each.kind, tuple(each.differences), frozenset((c.key, c.change > 0) for c in each.changes)].append(
                each
            )
    notes = [_changed(alike) for alike in groups.values()]
    if new := [each.name for each in verdicts if not each.previous]:
        notes.append(f"No earlier profile has the UUID or host of {_some(new)}, so the shipped reference is used.")
    if gone:
        notes.append(f"Not probed again: {_some(gone)}.")
    return Section("Since the earlier probes", notes=[] if gone is None else notes)


def _changed(alike: Sequence[Verdict]) -> str:
    first, moves = alike[0], []
    for change in first.changes:
        amounts = [own.change for each in alike for own in each.changes if own.key == change.key]
        ends = f"{min(amounts):+.0%}", f"{max(amounts):+.0%}"
        spread = f", from {ends[0]} to {ends[1]}" if ends[0] != ends[1] else ""
        moves.append(f"{change.label} {median(amounts):+.1%} ({library(change.provider)}{spread})")
    differs = (
        f"What differs: {'; '.join(first.differences)}." if first.differences else "Nothing that was recorded differs."
    )
    cards = f"{len(alike):,} × {first.kind} ({_some([each.host or each.name for each in alike])})"
    return f"{cards}: {'; '.join(_first_few(moves)) or 'no rate has changed'}. {differs}"


def _some(names: Sequence[str]) -> str:
    return listed(_first_few(list(dict.fromkeys(names))))


def _first_few(names: list[str]) -> list[str]:
    return [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED:,} more"] if names[_MOST_NAMED + 1 :] else names


def glance(verdicts: Sequence[Verdict]) -> Section:
    """One row for each card, by kind, with the unhealthy first."""
    known = {key: rate for key in HEADLINES for each in verdicts if (rate := each.rates.get(key))}

    def cell(verdict: Verdict, key: str) -> Cell:
        if not (rate := verdict.rates.get(key)):
            return Cell("–")
        detail = "" if rate.against_kind is None else f"{rate.against_kind:+.1%}"
        return Cell(("~" if rate.derated else "") + figure(rate.measured / SCALES[rate.unit][1]), detail, rate.source)

    def row(each: Verdict) -> list[Cell]:
        facts = each.name, each.host or "", each.kind, each.driver or "", f"{each.date:%Y-%m-%d}"
        health = Cell(each.status, tone="fails" if each.failed else "")
        return [*map(Cell, facts), health, *(cell(each, key) for key in known)]

    rates = [f"{rate.label}, {SCALES[rate.unit][0]}" for rate in known.values()]
    rows = list(map(row, sorted(verdicts, key=lambda each: (each.kind, each.healthy))))
    kernels = [f"{rate.label} by {listed(_kernels(verdicts, key))}" for key, rate in known.items()]
    notes = [
        "Each percentage is against the median of the cards of that kind, or against its reference for a card that is"
        " alone. It is not a change over time. `roofcast check PROFILE` shows all of one card's figures.",
        *([f"Kernels: {'; '.join(kernels)}."] if kernels else []),
    ]
    table = Table("", ["Profile", "Host", "Kind", "Driver", "Probed", "Health", *rates], rows, left=6)
    return Section("Every card", [table], notes)


def _kernels(verdicts: Sequence[Verdict], key: str) -> list[str]:
    return sorted({library(each.rates[key].provider) for each in verdicts if key in each.rates})


def lab_csv(verdicts: Sequence[Verdict]) -> str:
    """Rates are in bytes and FLOPs a second."""
    parts = {"": "measured", ".against_kind": "against_kind", ".source": "source", ".kernel": "provider"}
    rows = [
        {
            "profile": each.name,
            **{fact: getattr(each, fact) for fact in ("host", "uuid", "kind", "driver")},
            "date": f"{each.date:%Y-%m-%d}",
            "health": each.status,
            **{
                key + end: getattr(each.rates.get(key), field, None)
                for key in HEADLINES
                for end, field in parts.items()
            },
            "finding": why(each),
            "previous": each.previous,
            "changes": "; ".join(f"{change.label} {change.change:+.1%}" for change in each.changes),
            "differences": "; ".join(each.differences),
        }
        for each in verdicts
    ]
    return to_csv(list(rows[0]), rows)


def lab_report(
    verdicts: Sequence[Verdict], gone: Sequence[str] | None, warnings: Sequence[str]
) -> tuple[Report, list[Chart]]:
    kinds: dict[str, list[Verdict]] = defaultdict(list)
    for each in verdicts:
        kinds[each.kind].append(each)
    tiles = [
        Tile(
            kind,
            counted(len(cards), "card"),
            [f"{failed:,} short" if failed else "none short"],
            tone="fails" if failed else "",
        )
        for kind, cards, failed in ((kind, cards, sum(each.failed for each in cards)) for kind, cards in kinds.items())
    ]
    report = Report(
        subject="The lab",
        answer=answer(verdicts),
        reasons=[],
        tiles=tiles,
        cautions=list(findings(verdicts)),
        warnings=warnings,
        sections=[history(verdicts, gone), glance(verdicts)],
        open_chart="outliers",
        open_after_chart=1,
    )
    plots = [plot for key in HEADLINES if (plot := _plot(kinds, key))]
    caption = "Each point is a card. A healthy one lies within a few percent of zero."
    return report, [Chart("outliers", "Each card against its kind", caption, plots)]


def _plot(kinds: dict[str, list[Verdict]], key: str) -> LinePlot | None:
    cards = [each for alike in kinds.values() for each in alike]
    points = {
        each.name: (place, 100 * rate.against_kind)
        for place, each in enumerate(cards, start=1)
        if (rate := each.rates.get(key)) and rate.against_kind is not None
    }
    if not points:
        return None
    lines = [
        Line(kind, own, place, "none", place)
        for place, (kind, alike) in enumerate(kinds.items())
        if (own := [points[each.name] for each in alike if each.name in points])
    ]
    failed = sorted(
        (each for each in cards if (each.outlier or (each.failed and not each.previous)) and each.name in points),
        key=lambda each: points[each.name][1],
    )
    if failed:
        lines.append(Line("short on some figure", [points[each.name] for each in failed], None, "none", 0, hollow=True))
        lines.append(
            Line("", [points[failed[0].name]], stroke="none", last_label=(failed[0].host or failed[0].name)[-24:])
        )
    label = next(each.rates[key].label for each in cards if key in each.rates)
    return LinePlot(label, "Card", "Against its kind, %", lines, log_x=False, about_zero=True)
