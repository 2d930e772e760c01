"""Charts of a model as it is served."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import MATH_UNIT, Dtype
from ...catalog.files import GIB
from ...roofline.api import (
    Card,
    Collective,
    DecodeAttention,
    Forecast,
    Gemm,
    Job,
    MlaDecode,
    Moe,
    OperationTime,
    Plan,
    PrefillAttention,
    RatePoint,
    SideBySide,
    SweepPoint,
    measure_of,
)
from ..terminal import duration, figure
from .card_charts import roofline_plot, roofs, stroke_of
from .document import Bar, BarPlot, Chart, Line, LinePlot, Plot, Point
from .words import counted, describe_layout, listed

_KINDS = ("linear layers", "attention", "experts", "small kernels", "between GPUs")
_NARROW: tuple[Dtype, ...] = ("fp8", "int8", "nvfp4")
_MEMORY = {"weights": "weight", "activations": "activation", "runtime": "runtime", "KV pool": "kv_pool"}


class Shown(msgspec.Struct, frozen=True):
    """A plan, with what its charts need."""

    card: Card
    colour: int
    plan: Plan
    steps: dict[str, list[OperationTime]]  # by phase

    @property
    def replica(self) -> str:
        layout = self.plan.layout
        return f"{self.card.name}, {describe_layout(layout)}" if layout.gpus > 1 else self.card.name


def plan_charts(plans: Sequence[Shown]) -> list[Chart]:
    frontier = [_frontier(plans)] if plans[0].plan.optimized else []
    latency = [] if plans[0].plan.batch else [_latency(plans)]
    return [*latency, *frontier, _steps(plans), _memory(plans)]


def load_chart(result: SideBySide, job: Job) -> Chart:
    least = {points[0][0]: min(amount for _, amount in points) for points in zip(*result.curves.values(), strict=True)}
    curves = {name: own for name, curve in result.curves.items() if (own := [at for at in curve if at[1] < math.inf])}
    colours = {each.offer.name: place for place, each in enumerate(result.outcomes) if each.offer.name in curves}
    lines = [Line(name, curve, colours[name], stepped=True) for name, curve in curves.items()]
    for name, colour in colours.items():
        if leads := [(span.start, least[span.start]) for span in result.winners if name in span.winners[:1]]:
            lines.append(Line(f"{name} takes the lead", leads, colour, "none", colour))
    usual, amounts = job.scenarios[0].usual_rate or 0, [amount for curve in curves.values() for _, amount in curve]
    lines.append(
        Line("your load", [(usual, min(amounts, default=1)), (usual, max(amounts, default=1))], stroke="dashed")
    )
    title = "GPUs" if measure_of(job) == "GPUs" else "Cost of an hour"
    caption = (
        "A fleet grows a replica at a time, so the winner can change at each step when two cards are close. This"
        " assumes that a replica's capacity stays as it is at your load, and that the peak scales with the average."
        " The line of a fleet of fixed size ends where it no longer carries the load, with no headroom."
    )
    return Chart(
        "load", "The winner at other loads", caption, [LinePlot(title, "Average requests/s", title, lines, True)]
    )


def roof_dtypes(shown: Shown) -> list[str]:
    """The dtypes whose roofs to draw. bf16 is always one, since attention computes at 16 bits whatever the weights."""
    units = {MATH_UNIT[cost.op.dtype] for cost in shown.steps["prefill"] if isinstance(cost.op, Gemm | Moe)}
    narrow = [dtype for dtype in _NARROW if MATH_UNIT[dtype] in units and f"matmul.{dtype}" in shown.card.figures]
    return ["bf16", *narrow]


def operations_on_roofline(shown: Shown) -> Plot:
    lines = []
    for dtype in roof_dtypes(shown):
        for roof in roofs(shown.card, shown.colour, dtype):
            if roof.stroke == "dashed":
                lines.append(replace(roof, label=f"{dtype} datasheet, {figure(roof.points[-1][1])}"))
            else:
                label = "borrowed" if roof.stroke == "dotted" else "measured"
                lines.append(replace(roof, label=label if dtype == "bf16" else "", marker=None, last_label=dtype))
    return roofline_plot(f"{shown.plan.model.rpartition('/')[2]} on {shown.replica}", [*lines, *_operations(shown)])


def _operations(shown: Shown) -> Iterator[Line]:
    for marker, kind in enumerate(_KINDS[:3]):
        for phase, costs in shown.steps.items():
            alike = [cost for cost in costs if _kind(cost) == kind and cost.op.flops]
            if alike:
                flops = sum(cost.count * cost.op.flops for cost in alike)
                traffic = sum(cost.count * cost.op.traffic for cost in alike)
                point = flops / traffic, flops / sum(cost.seconds for cost in alike) / 1e12
                yield Line(f"{phase} {kind}", [point], stroke="none", marker=marker, hollow=phase == "prefill")


def _kind(cost: OperationTime) -> str:
    match cost.op:
        case Gemm():
            return "linear layers"
        case DecodeAttention() | MlaDecode() | PrefillAttention():
            return "attention"
        case Moe():
            return "experts"
        case Collective():
            return "between GPUs"
    return "attention" if cost.name.startswith("recurrent") else "small kernels"


def _steps(plans: Sequence[Shown]) -> Chart:
    def bar(shown: Shown, phase: str, size: str = "") -> Bar:
        costs = shown.steps[phase]
        parts = {kind: 1e3 * sum(cost.seconds for cost in costs if _kind(cost) == kind) for kind in _KINDS}
        return Bar(shown.replica, parts, duration(sum(parts.values()) / 1e3) + size)

    decodes = [bar(shown, "decode", f" for {counted(shown.plan.decode_batch, 'token')}") for shown in plans]
    prefills = [bar(shown, "prefill") for shown in plans]
    plots = [
        BarPlot("A decode step, at the usual batch", "ms", _KINDS, decodes),
        BarPlot(f"Prefill of {counted(plans[0].plan.load.input_len, 'token')}", "ms", _KINDS, prefills),
    ]
    return Chart("step", "A step's time by operation", "GPU time alone, without the engine's overhead.", plots)


def _memory(plans: Sequence[Shown]) -> Chart:
    bars = []
    for shown in plans:
        memory = shown.plan.memory
        parts = {part: getattr(memory, f"{name}_bytes") / GIB for part, name in _MEMORY.items()}
        parts["recurrent state"] = memory.state_pool_bytes / GIB
        text = f"{figure(parts['KV pool'])} GiB of KV pool"
        bars.append(Bar(shown.replica, {**parts, "left free": memory.unused_bytes / GIB}, text))
    caption = "The KV pool is the memory that is left for the KV cache. It decides how many requests can run at once."
    return Chart(
        "memory", "Memory", caption, [BarPlot("On each GPU", "GiB", [*_MEMORY, "recurrent state"], bars, "left free")]
    )


def _frontier(plans: Sequence[Shown]) -> Chart:
    lines = []
    for shown in plans:
        frontier, source = shown.plan.optimized.frontier if shown.plan.optimized else [], shown.plan.calibration.source
        points = [(at.tok_s_per_user, at.tok_s_per_gpu) for at in frontier]
        lines.append(Line(f"{shown.card.name} ({source})", points, shown.colour, stroke_of(source), shown.colour))
    plot = LinePlot(
        "The best layout and KV dtype at each speed", "Tokens/s for a user", "Tokens/s for each GPU", lines, True
    )
    return Chart(
        "frontier", "The frontier", "Each point is the most efficient replica that gives its users that speed.", [plot]
    )


def _latency(plans: Sequence[Shown]) -> Chart:
    is_open = all(shown.plan.rate_sweep for shown in plans)
    swept = (
        "The planned fleet, as the rate rises" if is_open else "One replica, as its users double from point to point"
    )
    has_second_token = all(at.tpot_ms.p50 for shown in plans for at in shown.plan.sweep)
    plots = [_latency_plot(plans, "tpot_ms", "Time per output token")] if has_second_token else []
    plots.append(_latency_plot(plans, "ttft_ms", "Time to first token"))
    title = f"Latency against {'the request rate' if is_open else 'throughput'}"
    return Chart("latency", title, f"{swept}. Lower and further right is better.", plots)


def _latency_plot(plans: Sequence[Shown], metric: Literal["ttft_ms", "tpot_ms"], title: str) -> Plot:
    targets = plans[0].plan.targets
    limit = targets.limits.get(metric)
    statistic = targets.statistic if limit else "mean"
    rate = plans[0].plan.load.rate if all(shown.plan.rate_sweep for shown in plans) else None

    def point(at: Forecast | SweepPoint | RatePoint, gpus: float) -> Point:
        across = at.rate if isinstance(at, RatePoint) else at.output_tok_s.mean / gpus
        return across, getattr(getattr(at, metric), statistic)

    lines, planned = [], []
    for place, shown in enumerate(plans):
        plan, source = shown.plan, shown.plan.calibration.source
        spares = plan.fleet.spare * (plan.layout.gpus + (plan.prefill.layout.gpus if plan.prefill else 0))
        serving = plan.fleet.gpus - spares
        if rate:
            points = [point(at, serving) for at in plan.rate_sweep]
            reach = f"{figure(plan.rate_sweep[-1].rate)} requests/s"
        else:
            points = [point(at, serving if plan.prefill else plan.layout.gpus) for at in plan.sweep]
            reach = counted(plan.sweep[-1].concurrency, "user")
        is_repeat = any(earlier.card is shown.card for earlier in plans[:place])
        label = f"{shown.replica} ({source}), up to {reach}"
        lines.append(Line(label, points, shown.colour, stroke_of(source), shown.colour, is_repeat))
        planned += (
            []
            if plan.overloaded
            else [(plan.load.rate or 0, point(plan, serving)[1]) if rate else point(plan, serving)]
        )
    across = [x for line in lines for x, _ in line.points]
    if planned:
        lines.append(
            Line(
                f"as planned, at {listed(sorted({figure(x) for x, _ in planned}))} requests/s"
                if rate
                else "as planned",
                planned,
                stroke="none",
                marker=0,
                hollow=True,
            )
        )
    if limit:
        lines.append(Line("target", [(min(across), limit), (max(across), limit)], stroke="dashed"))
    x_label = "Requests/s on the whole fleet" if rate else "Output tokens/s for each GPU"
    return LinePlot(title, x_label, f"{statistic}, ms", lines, log_y=True, log_x=not rate)
