"""Cards side by side: each figure against its datasheet, a baseline card, the power limit and the price."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from ..calibration import Provenance, least_sure
from .card import Card
from .causes import suspects
from .conditions import conditions, differences, usual_power_limit
from .lab import Spread
from .summary import Figure, Unit

_RIDGE_DTYPES = ("bf16", "fp8", "nvfp4")


class Value(msgspec.Struct, frozen=True, kw_only=True):
    """One figure of one card."""

    datasheet: float | None
    measured: float
    source: Provenance
    provider: str = ""
    derated: bool = False  # a sustained rate inferred from bursts
    adjusted: bool = False  # to the standard shape at which plans are compared
    efficiency: float | None = None
    ratio: float | None = None  # to the baseline card
    per_watt: float | None = None  # of the power limit
    per_dollar: float | None = None  # of the price of an hour


class FigureRow(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    label: str
    unit: Unit | Literal["FLOP/B"]
    values: dict[str, Value]  # by card, for those that have the figure


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    gpu: str
    source: Provenance
    description: str
    memory_bytes: int
    watts: float | None
    price: float | None
    conditions: dict[str, str]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    cards: list[Entry]
    baseline: str
    rows: list[FigureRow]
    unlike: list[str]  # conditions that make the comparison less than fair
    warnings: list[str]
    credits: list[str]
    spreads: list[Spread] = []  # within each kind, where one card stands for many


def compare_figures(
    cards: Sequence[Card], prices: Sequence[float | None] = (), baseline: Card | None = None
) -> Comparison:
    """A comparison of cards with distinct names. `prices` are hourly, and the first card is the default baseline."""
    entries = [_entry(card, price) for card, price in zip(cards, prices or [None] * len(cards), strict=True)]
    baseline = baseline or cards[0]
    rows = [_figure_row(key, cards, entries) for key in _keys(cards)]
    rows += [_ridge_row(dtype, cards) for dtype in _RIDGE_DTYPES]
    return Comparison(
        cards=entries,
        baseline=baseline.name,
        rows=[_with_ratios(row, baseline.name) for row in rows if row.values],
        unlike=_unequal_conditions(cards),
        warnings=[
            f"{', '.join(card.name for card in cards if warning in card.warnings)}: {warning}"
            for warning in dict.fromkeys(warning for card in cards for warning in card.warnings)
        ],
        credits=list(dict.fromkeys(line for card in cards for each in card.evidence for line in each.profile.credits)),
    )


def _entry(card: Card, price: float | None) -> Entry:
    return Entry(
        name=card.name,
        gpu=card.gpu.id,
        source=card.source,
        description=card.description,
        memory_bytes=card.gpu.memory_bytes,
        watts=card.watts,
        price=price,
        conditions=conditions(card.device) if card.device else {},
    )


def _keys(cards: Sequence[Card]) -> list[str]:
    """Every figure that any card has, with those of a kind together."""
    keys = dict.fromkeys(key for card in sorted(cards, key=lambda card: -len(card.figures)) for key in card.figures)
    kinds = [key.partition(".")[0] for key in keys]
    return sorted(keys, key=lambda key: kinds.index(key.partition(".")[0]))


def _figure_row(key: str, cards: Sequence[Card], entries: Sequence[Entry]) -> FigureRow:
    found = [(card.figures[key], entry) for card, entry in zip(cards, entries, strict=True) if key in card.figures]
    first = found[0][0]
    values = {entry.name: _value(figure, entry) for figure, entry in found}
    return FigureRow(key=key, label=first.label, unit=first.unit, values=values)


def _value(figure: Figure, entry: Entry) -> Value:
    def per(amount: float | None) -> float | None:
        return figure.measured / amount if amount and figure.unit != "s" else None

    return Value(
        datasheet=figure.datasheet,
        measured=figure.measured,
        source=figure.source,
        provider=figure.provider,
        derated=figure.derated,
        adjusted=figure.adjusted,
        efficiency=figure.efficiency,
        per_watt=per(entry.watts),
        per_dollar=per(entry.price),
    )


def _ridge_row(dtype: str, cards: Sequence[Card]) -> FigureRow:
    """The FLOPs for each byte at which an operation stops waiting for memory."""
    values = {}
    for card in cards:
        if (compute := card.figures.get(f"matmul.{dtype}")) and (memory := card.figures.get("bandwidth")):
            values[card.name] = Value(
                datasheet=compute.datasheet / memory.datasheet if compute.datasheet and memory.datasheet else None,
                measured=compute.measured / memory.measured,
                source=least_sure(compute.source, memory.source),
                derated=compute.derated,
            )
    is_plain = all(card.figures["bandwidth"].label == "Memory bandwidth" for card in cards if card.name in values)
    label = f"Ridge point {dtype}{'' if is_plain else ', on weights'}"
    return FigureRow(key=f"ridge.{dtype}", label=label, unit="FLOP/B", values=values)


def _with_ratios(row: FigureRow, baseline: str) -> FigureRow:
    if baseline not in row.values:
        return row
    replace, base = msgspec.structs.replace, row.values[baseline].measured
    return replace(row, values={name: replace(v, ratio=v.measured / base) for name, v in row.values.items()})


def _unequal_conditions(cards: Sequence[Card]) -> list[str]:
    devices = {card.name: card.device for card in cards if card.device}
    remarks = differences(devices)
    for name, device in devices.items():
        if (limit := device.power_limit_w) and (usual := usual_power_limit(device)) and limit > usual + 1:
            remarks.append(f"{name}: The power limit was raised to {limit:,.0f} W from {usual:,.0f} W.")
        if device.kind == "cpu" and any(card.gpu.id != "cpu" for card in cards):
            remarks.append(f"{name} is a CPU, timed at small sizes.")
    for card in cards:
        faults = [suspect for suspect in suspects(card.profile, None) if suspect.is_fault] if card.profile else []
        remarks += [f"{card.name}: {fault.evidence}" for fault in faults]
    by_source = {card.source: [each.name for each in cards if each.source == card.source] for card in cards}
    if len(by_source) > 1:
        sources = "; ".join(f"{source} for {', '.join(names)}" for source, names in by_source.items())
        remarks.append(f"The cards' timings come from different kinds of source: {sources}.")
    return remarks
