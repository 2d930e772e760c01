"""Charts of what cards achieve, whatever the model."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from ...catalog.dtypes import Dtype
from ...catalog.files import MIB
from ...roofline.api import Card, DecodeAttention, Figure, Gemm, Operation, Read, curve, least_sure
from ..terminal import figure
from .document import INFERRED, Bar, BarPlot, Chart, Line, LinePlot, Plot, Point, Stroke, estimate_mark
from .words import library

_DTYPES: tuple[Dtype, ...] = ("bf16", "fp8", "int4", "nvfp4")
_INTENSITIES = (0.8, 10_000)  # FLOPs a byte: from one user's decode to a long prefill
_LLAMA_HEADS = (32, 8, 128)


def card_charts(cards: Sequence[Card]) -> list[Chart]:
    return [_bandwidth(cards), _matmul(cards), _attention(cards), _burst(cards)]


def roofline_chart(plots: Sequence[Plot]) -> Chart:
    caption = (
        "The highest FLOP/s that a card reaches at each arithmetic intensity. Left of the bend a kernel is"
        " memory-bound, and right of it compute-bound. Dashed lines are the datasheet; solid ones were measured."
    )
    return Chart("roofline", "Rooflines", caption, plots)


def roofline_plot(title: str, lines: Sequence[Line]) -> LinePlot:
    return LinePlot(title, "FLOPs for each byte moved", "TFLOP/s", lines, log_y=True)


def rooflines(cards: Sequence[Card], dtypes: Sequence[str] = ("bf16", "fp8")) -> list[Plot]:
    """A plot for each dtype, with every card in it."""
    plots: list[Plot] = []
    for dtype in dtypes:
        if lines := [line for place, card in enumerate(cards) for line in roofs(card, place, dtype)]:
            plots.append(roofline_plot(f"Roofs for {dtype}", lines))
    return plots


def roofs(card: Card, colour: int, dtype: str) -> Iterator[Line]:
    """The measured roof, then the datasheet's."""
    memory, compute = card.figures.get("bandwidth"), card.figures.get(f"matmul.{dtype}")
    if memory and compute:
        source = least_sure(memory.source, compute.source)
        points = _roof(memory.measured, compute.measured)
        reader = "" if memory.label == "Memory bandwidth" else ", on weights"
        yield Line(f"{card.name} ({source}{reader})", points, colour, stroke_of(source), marker=colour)
        if memory.datasheet and compute.datasheet:
            yield Line(f"{card.name}, datasheet", _roof(memory.datasheet, compute.datasheet), colour, "dashed")


def _roof(bandwidth: float, peak: float) -> list[Point]:
    ridge = peak / bandwidth
    return [(x, min(peak, x * bandwidth) / 1e12) for x in sorted((*_INTENSITIES, ridge))]


def stroke_of(source: str) -> Stroke:
    return "dotted" if source == "borrowed" else "solid"


def _bandwidth(cards: Sequence[Card]) -> Chart:
    def megabytes(op: Operation) -> float:
        return op.traffic / MIB

    reads = [Read("fp32", MIB * 4**power) for power in range(7)]
    weights = [Gemm("bf16", 1, 1024 * 2**power, 1024 * 2**power) for power in range(5)]
    plots = [
        *_sweep(cards, "Reading a buffer", reads, "Size, MiB", megabytes),
        *_sweep(cards, "Streaming bf16 weights for one token", weights, "Size, MiB", megabytes),
    ]
    caption = "Small reads do not reach full bandwidth, so small models, and models at a high TP, get less of it."
    return Chart("bandwidth", "Bandwidth against size", caption, plots)


def _matmul(cards: Sequence[Card]) -> Chart:
    plots: list[Plot] = []
    for dtype in _DTYPES:
        ops = [Gemm(dtype, m, 8192, 8192) for m in (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)]
        plots += _sweep(cards, f"{dtype} weights, 8,192 × 8,192", ops, "Tokens in the step (M)", attrgetter("m"), True)
    caption = (
        "A card needs some hundreds of tokens in a step to reach its full rate."
        " Where only a burst was timed, the rate is limited to what the card can sustain."
    )
    return Chart("matmul", "Matmul rate against M", caption, plots)


def _attention(cards: Sequence[Card]) -> Chart:
    by_batch = [DecodeAttention("bf16", batch, 4096, *_LLAMA_HEADS) for batch in (1, 4, 16, 64, 256)]
    by_context = [DecodeAttention("bf16", 16, context, *_LLAMA_HEADS) for context in (256, 1024, 4096, 32768)]
    plots = [
        *_sweep(cards, "By batch, at 4,096 tokens of context", by_batch, "Sequences", attrgetter("batch")),
        *_sweep(cards, "By context, for 16 sequences", by_context, "Tokens of context", attrgetter("context")),
    ]
    caption = (
        "How fast a paged bf16 cache is read, with 32 query and 8 KV heads unless the legend says otherwise."
        " Timings that the L2 cache may have served are left out."
    )
    return Chart("attention", "Decode attention against batch and context", caption, plots)


def _sweep(
    cards: Sequence[Card],
    title: str,
    wanted: Sequence[Operation],
    x_label: str,
    x_of: Callable[[Operation], float],
    flops: bool = False,
) -> Iterator[Plot]:
    """One plot of the cards' rates, or none. The title keeps the shape after its comma if any card was timed at it."""
    lines, as_titled = [], False
    for place, card in enumerate(cards):
        if found := curve(card, wanted):
            rates = {x_of(op): (op.flops / 1e12 if flops else op.traffic / 1e9) / s for op, s in found.seconds.items()}
            shape = "".join(f", {name.replace('_', ' ')} {size:,}" for name, size in found.other_shape.items())
            as_titled |= not shape
            label = f"{card.name} ({': '.join(filter(None, (found.source, library(found.provider))))}{shape})"
            lines.append(
                Line(label, sorted(rates.items()), place, stroke_of(found.source), place, found.source == "borrowed")
            )
            if peak := _datasheet_rate(card, wanted[-1], flops):
                ends = [(x, peak) for x in (min(rates), max(rates))]
                lines.append(Line(f"{card.name}, datasheet", ends, place, "dashed"))
    if lines:
        yield LinePlot(
            title if as_titled else title.partition(",")[0],
            x_label,
            "TFLOP/s" if flops else "GB/s",
            lines,
            binary_x=True,
        )


def _datasheet_rate(card: Card, op: Operation, flops: bool) -> float | None:
    rated = card.figures.get(f"matmul.{op.dtype}" if flops else "bandwidth")
    return rated.datasheet / (1e12 if flops else 1e9) if rated and rated.datasheet else None


def _burst(cards: Sequence[Card]) -> Chart:
    gpus = [card for card in cards if card.gpu.id != "cpu"]  # a CPU is timed only in bursts
    plots = []
    for dtype in ("bf16", "fp8"):
        key = f"matmul.{dtype}"
        if bars := [_burst_bar(card.name, card.figures[key]) for card in gpus if key in card.figures]:
            plots.append(BarPlot(f"Matmul in {dtype}", "TFLOP/s", ("sustained", "only in a burst"), bars, "datasheet"))
    caption = "A card runs faster for a moment than it can under its power limit, and a server gets the slower rate."
    return Chart("burst", "Burst against sustained", f"{caption} {INFERRED}", plots)


def _burst_bar(name: str, matmul: Figure) -> Bar:
    sustained, burst = matmul.measured / 1e12, (matmul.burst or matmul.measured) / 1e12
    unused = max(0, (matmul.datasheet or 0) / 1e12 - burst)
    text = estimate_mark(matmul) + figure(sustained)
    parts = {"sustained": sustained, "only in a burst": burst - sustained, "datasheet": unused}
    return Bar(f"{name} ({matmul.source})", parts, f"{text}, burst {figure(burst)}" if matmul.burst else text)
