"""A comparison's figures as tables, tiles and sentences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from ...roofline.api import Comparison, Entry, FigureRow, Spread, Value, least_sure
from ..terminal import figure, gib, percent
from .document import Cell, Section, Table, Tile, estimate_mark, labelled, text_table
from .words import SCALES, library, listed

Measure = Literal["measured", "per_watt", "per_dollar"]

_MAIN_KINDS = ("bandwidth", "matmul", "decode_attention", "prefill_attention", "ridge")
_VALUED = ("bandwidth", "matmul.bf16", "matmul.fp8", "decode_attention.bf16")
_LEADING = {"bandwidth": "memory bandwidth", "matmul.bf16": "bf16 matmul rate"}
_LEVEL = 1.03  # two healthy cards of a kind differ by this much


def main_figures(comparison: Comparison) -> Section:
    note = (
        "A rate marked as planned is adjusted to one standard shape, and may come from another kernel than the best"
        " timing that `show` lists. Weight bandwidth is the rate at which a BF16 matmul of 16 rows reads its weights."
    )
    title = "Rates, and their efficiency against the datasheet"
    rows = _main_rows(comparison)
    if any(row.unit == "FLOP/B" for row in rows):
        note += " The ridge point is the FLOPs per byte above which a kernel is compute-bound, not memory-bound."
    return Section("What was measured", [_table(title, comparison, rows, "measured", note)] if rows else [])


def relative_figures(comparison: Comparison) -> Section:
    rows = _main_rows(comparison)
    valued = [row for row in rows if row.key in _VALUED]
    tables = [
        _ratios(comparison, [row for row in rows if row.unit != "FLOP/B" and comparison.baseline in row.values]),
        _table("Per kilowatt of power limit", comparison, valued, "per_watt", scale=1000),
        _table("Per dollar of hourly price", comparison, valued, "per_dollar"),
    ]
    return Section("Relative performance", [table for table in tables if table.rows])


def other_figures(comparison: Comparison) -> Section:
    rows = [row for row in comparison.rows if row not in _main_rows(comparison)]
    return Section(
        "Further measurements", [_table("", comparison, rows, "measured"), *_kernels(comparison, rows)] if rows else []
    )


def _main_rows(comparison: Comparison) -> list[FigureRow]:
    return [row for row in comparison.rows if row.key.partition(".")[0] in _MAIN_KINDS] or comparison.rows


def basis(comparison: Comparison) -> Section:
    cards = comparison.cards
    facts = {
        "Timings": [Cell(card.source, source=card.source) for card in cards],
        "Memory": [Cell(gib(card.memory_bytes) if card.memory_bytes else "") for card in cards],
        "Power limit": [Cell(f"{card.watts:,.0f} W" if card.watts else "") for card in cards],
        "Price of an hour": [Cell(f"{card.price:,.2f}" if card.price else "") for card in cards],
    }
    for name in (name for card in cards for name in card.conditions):
        facts.setdefault(name, [Cell(card.conditions.get(name, "")) for card in cards])
    rows = [labelled(name, cells) for name, cells in facts.items() if any(cell.text for cell in cells)]
    notes = [f"{card.name}: {card.description}." for card in cards]
    if unrecorded := [card.name for card in cards if not card.conditions]:
        notes.append(f"No conditions were recorded for {listed(unrecorded)}, so any power limit is the datasheet's.")
    tables = [*_kernels(comparison, _main_rows(comparison)), Table("Conditions", _columns(comparison), rows)]
    return Section("What the figures rest on", tables, notes)


def _kernels(comparison: Comparison, rows: Sequence[FigureRow]) -> list[Table]:
    def cell(_: str, value: Value) -> Cell:
        return Cell(value.provider if value.source == "borrowed" else library(value.provider), source=value.source)

    cells = [labelled(row.label, _cells(comparison, row, cell)) for row in rows if row.unit != "FLOP/B"]
    return [Table("The kernel behind each rate", _columns(comparison), cells)] if cells else []


def spread_section(spreads: Sequence[Spread]) -> Section:
    def row(each: Spread) -> list[str]:
        unit, scale = SCALES[each.unit]
        rates = (figure(rate / scale) for rate in (each.least, each.median, each.most))
        return [
            each.kind,
            f"{each.label}, {unit}",
            each.source,
            f"{each.cards:,}",
            *rates,
            percent(1 - each.least / each.most),
        ]

    columns = ["Kind", "Rate", "Source", "Cards", "Least", "Median", "Most", "Spread"]
    note = (
        "Everywhere else, each kind is represented by its card of median speed. `roofcast check` names the slow ones."
    )
    tables = [text_table("The spread within each kind", columns, list(map(row, spreads)), left=3)]
    return Section("The cards of each kind", tables, [note]) if spreads else Section("")


def card_tiles(comparison: Comparison) -> list[Tile]:
    """A tile for each card, headed by its memory bandwidth, which matters most to serving."""

    def rate(key: str, card: Entry) -> str:
        row = next((row for row in comparison.rows if row.key == key and card.name in row.values), None)
        return _rate(row, row.values[card.name]) if row else "–"

    def tile(card: Entry) -> Tile:
        reader = next((row.label.lower() for row in comparison.rows if row.key == "bandwidth"), "bandwidth")
        memory = f"{reader}, from {gib(card.memory_bytes)}" if card.memory_bytes else reader
        return Tile(
            card.name,
            rate("bandwidth", card),
            [memory, f"{rate('matmul.bf16', card)} in bf16, as planned"],
            card.source,
        )

    return list(map(tile, comparison.cards))


def figure_tiles(comparison: Comparison) -> list[Tile]:
    """A tile for each main rate, for a report on a single card."""
    return [
        Tile(
            row.label,
            _rate(row, value),
            [f"{_against_datasheet(row, value)} on the datasheet"] if value.datasheet else [],
            value.source,
        )
        for row in comparison.rows
        for value in row.values.values()
        if row.key in _VALUED
    ]


def _lone_verdict(comparison: Comparison) -> str:
    (card,) = comparison.cards
    values = [(row, row.values[card.name]) for row in comparison.rows if row.key in _LEADING]
    reaches = "should reach" if any(value.source == "borrowed" for _, value in values) else "reaches"
    if shares := [f"{percent(v.efficiency)} of its rated {_LEADING[row.key]}" for row, v in values if v.efficiency]:
        return f"{card.name} {reaches} {' and '.join(shares)}"
    rates = [_rate(row, value) for row, value in values]
    return f"{card.name} {reaches} {' and '.join(rates)}" if rates else f"What {card.name} achieved"


def verdict(comparison: Comparison) -> tuple[str, list[str]]:
    """A headline that names the fastest card, and sentences on its lead and on the best value per watt and dollar."""
    rows = [row for row in comparison.rows if row.key in _LEADING and len(row.values) > 1]
    if len(comparison.cards) == 1:
        return _lone_verdict(comparison), []
    if not rows:
        return "These profiles have too little in common to rank", []
    leaders = {_LEADING[row.key]: _leaders(row, "measured") for row in rows}
    first, *others = leaders.values()
    if best := [name for name in first if all(name in names for names in others)]:
        answer = f"{best[0]} is the fastest" if len(best) == 1 else f"{listed(best)} are level"
    else:
        answer = ", and ".join(
            f"{listed(names)} {'leads' if len(names) == 1 else 'lead'} on {on}" for on, names in leaders.items()
        )
    return answer, [*map(_margin, rows), *_best_value(rows, "per_dollar"), *_best_value(rows, "per_watt")]


def _leaders(row: FigureRow, measure: Measure) -> list[str]:
    """The best card, and any that are level with it."""
    amounts = {name: amount for name, value in row.values.items() if (amount := getattr(value, measure))}
    return [name for name, amount in amounts.items() if _LEVEL * amount >= max(amounts.values())]


def _margin(row: FigureRow) -> str:
    (name, best), (rival, second), *_ = sorted(row.values.items(), key=lambda item: -item[1].measured)
    borrowed = " That rests on a borrowed figure." if "borrowed" in (best.source, second.source) else ""
    pace = f"{row.label} sets decode speed" if row.key == "bandwidth" else "Matmul rate sets prefill speed"
    if len(level := _leaders(row, "measured")) > 1:
        return f"{pace}: {listed(level)} are level.{borrowed}"
    return f"{pace}: {name} has {best.measured / second.measured:,.2f}× that of {rival}.{borrowed}"


def _best_value(rows: Sequence[FigureRow], measure: Measure) -> Iterator[str]:
    ranked = [row for row in rows if sum(bool(getattr(value, measure)) for value in row.values.values()) > 1]
    bests = {_LEADING[row.key]: listed(_leaders(row, measure)) for row in ranked}
    each = (
        set(bests.values()) if len(set(bests.values())) == 1 else [f"{names} for {on}" for on, names in bests.items()]
    )
    if bests:
        yield f"Best {measure.replace('_', ' ')}: {'; '.join(each)}."


def _columns(comparison: Comparison) -> list[str]:
    return ["", *(card.name for card in comparison.cards)]


def _cells(comparison: Comparison, row: FigureRow, cell: Callable[[str, Value], Cell]) -> list[Cell]:
    return [cell(c.name, row.values[c.name]) if c.name in row.values else Cell("–") for c in comparison.cards]


def _table(
    title: str, comparison: Comparison, rows: Sequence[FigureRow], measure: Measure, note: str = "", scale: float = 1
) -> Table:
    def cells(row: FigureRow) -> list[Cell]:
        leaders = _leaders(row, measure) if row.unit in ("B/s", "FLOP/s") else []

        def cell(name: str, value: Value) -> Cell:
            if (amount := getattr(value, measure)) is None:
                return Cell("–")
            detail = _against_datasheet(row, value) if measure == "measured" else ""
            is_best = name in leaders and len(leaders) < len(row.values)
            return Cell(_amount(row, value, scale * amount), detail, value.source, "best" if is_best else "")

        return labelled(row.label, _cells(comparison, row, cell), SCALES[row.unit][0])

    filled = [row for row in rows if any(getattr(value, measure) for value in row.values.values())]
    return Table(title, _columns(comparison), list(map(cells, filled)), note)


def _ratios(comparison: Comparison, rows: Sequence[FigureRow]) -> Table:
    def cells(row: FigureRow) -> list[Cell]:
        def cell(_: str, value: Value) -> Cell:
            source = least_sure(value.source, row.values[comparison.baseline].source)
            return Cell(f"{value.ratio:.2f}×" if (value.ratio or 0) >= 0.1 else f"{value.ratio:.2g}×", source=source)

        return labelled(row.label, _cells(comparison, row, cell))

    return Table(f"Against {comparison.baseline}", _columns(comparison), [cells(r) for r in rows if len(r.values) > 1])


def _rate(row: FigureRow, value: Value) -> str:
    return f"{_amount(row, value, value.measured)} {SCALES[row.unit][0]}"


def _amount(row: FigureRow, value: Value, amount: float) -> str:
    return estimate_mark(value) + figure(amount / SCALES[row.unit][1])


def _against_datasheet(row: FigureRow, value: Value) -> str:
    if value.datasheet is None:
        return ""
    datasheet = figure(value.datasheet / SCALES[row.unit][1])
    return f"{percent(value.efficiency)} of {datasheet}" if value.efficiency else f"rated {datasheet}"
