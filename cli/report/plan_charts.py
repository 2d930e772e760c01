"""Charts of a model as it is served."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...catalog.dtypes import MATH_UNIT, Dtype
from ...catalog.files import GIB
from ...roofline.cards.card import Card
from ...roofline.operations import AllReduce, DecodeAttention, Gemm, MlaDecode, Moe, PrefillAttention
from ...roofline.planning.answer import Plan
from ...roofline.step.stepper import OperationTime
from ..terminal import duration, figure
from .card_charts import datasheet_key, roofline_plot, roofs, stroke_of
from .document import Bar, BarPlot, Chart, Line, LinePlot, Plot
from .plan_view import counted, describe_layout

_KINDS = ("linear layers", "attention", "experts", "small kernels", "all-reduce")
_NARROW: tuple[Dtype, ...] = ("fp8", "int8", "nvfp4")
_MEMORY = {"weights": "weight", "activations": "activation", "runtime": "runtime", "KV pool": "kv_pool"}


@dataclass(frozen=True)
class Shown:
    """A plan, with what its charts need."""

    card: Card
    colour: int
    plan: Plan
    steps: dict[str, list[OperationTime]]  # by phase

    @property
    def replica(self) -> str:
        layout = self.plan.layout
        return self.card.name + f", {describe_layout(layout)}" * (layout.tp * layout.pp > 1)


def plan_charts(plans: Sequence[Shown]) -> list[Chart]:
    return [_latency(plans), _steps(plans), _memory(plans)]


def roof_dtypes(shown: Shown) -> list[str]:
    """Attention computes at 16 bits whatever the weights, so it has a roof of its own."""
    units = {MATH_UNIT[cost.op.dtype] for cost in shown.steps["prefill"] if isinstance(cost.op, Gemm | Moe)}
    narrow = [dtype for dtype in _NARROW if MATH_UNIT[dtype] in units and f"matmul.{dtype}" in shown.card.figures]
    return ["bf16", *narrow]


def operations_on_roofline(shown: Shown) -> Plot:
    lines = []
    for dtype in roof_dtypes(shown):
        for roof in roofs(shown.card, shown.colour, dtype):
            name = "" if roof.stroke == "dashed" else dtype
            label = "borrowed" if roof.stroke == "dotted" else "measured"
            lines.append(replace(roof, label=label if name == "bf16" else "", marker=None, last_label=name))
    return roofline_plot(
        f"{shown.plan.model.rpartition('/')[2]} on {shown.replica}",
        [*lines, *datasheet_key(lines), *_operations(shown)],
    )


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
        case AllReduce():
            return "all-reduce"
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
        text = f"{figure(parts['KV pool'])} GiB of KV pool"
        bars.append(Bar(shown.replica, {**parts, "left free": memory.unused_bytes / GIB}, text))
    caption = "The KV pool is what the weights leave, and decides how many requests run at once."
    return Chart("memory", "Memory", caption, [BarPlot("On each GPU", "GiB", list(_MEMORY), bars, "left free")])


def _latency(plans: Sequence[Shown]) -> Chart:
    caption = "One replica, as its users double from point to point. Lower and further right is better."
    has_second_token = all(at.tpot_ms.p50 for shown in plans for at in shown.plan.sweep)
    plots = [_latency_plot(plans, "tpot_ms", "Time per output token")] if has_second_token else []
    plots.append(_latency_plot(plans, "ttft_ms", "Time to first token"))
    return Chart("latency", "Latency against throughput", caption, plots)


def _latency_plot(plans: Sequence[Shown], metric: Literal["ttft_ms", "tpot_ms"], title: str) -> Plot:
    targets = plans[0].plan.targets
    limit = targets.limits.get(metric)
    statistic = targets.statistic if limit else "mean"
    lines = []
    for place, shown in enumerate(plans):
        plan, gpus = shown.plan, shown.plan.layout.tp * shown.plan.layout.pp
        points = [(at.output_tok_s.mean / gpus, getattr(getattr(at, metric), statistic)) for at in plan.sweep]
        source, users = plan.calibration.source, counted(plan.sweep[-1].concurrency, "user")
        is_repeat = any(earlier.card is shown.card for earlier in plans[:place])
        label = f"{shown.replica} ({source}), up to {users}"
        lines.append(Line(label, points, shown.colour, stroke_of(source), shown.colour, is_repeat))
    if limit:
        across = [x for line in lines for x, _ in line.points]
        lines.append(Line("target", [(min(across), limit), (max(across), limit)], stroke="dashed"))
    return LinePlot(title, "Output tokens/s for each GPU", f"{statistic}, ms", lines, log_y=True)
