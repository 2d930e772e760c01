"""Phrases and figures that the views of a plan share."""

import math
import re
from collections.abc import Callable, Sequence

from ...roofline.api import METRIC_NAMES, Latency, Layout, Load, Plan, Score, Throughput, find_engine, in_words
from ..terminal import figure

SCALES = {"B/s": ("GB/s", 1e9), "FLOP/s": ("TFLOP/s", 1e12), "s": ("us", 1e-6), "FLOP/B": ("FLOP/B", 1)}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def library(provider: str) -> str:
    """The library in a kernel provider's name: `torch` for `torch._scaled_mm rowwise`."""
    return re.split("[ .,]", provider)[0]


def money(amount: float) -> str:
    return figure(amount) if amount < 1 else f"{amount:,.{2 if amount < 1000 else 0}f}"


def whole(count: float) -> str:
    return f"{count:,.0f}"


def describe_layout(layout: Layout) -> str:
    stages = f", PP {layout.pp}" if layout.pp > 1 else ""
    ranks = f", DP attention {layout.dp_attention}" if layout.dp_attention > 1 else ""
    return f"TP {layout.tp}{stages}{ranks}{', expert parallel' if layout.expert_parallel else ''}"


def describe_engine(plan: Plan) -> str:
    spec = find_engine(plan.engine).spec
    return plan.engine if spec.oldest == spec.newest else f"{plan.engine} {plan.engine_version}"


def describe_load(load: Load) -> str:
    arrivals = f"{load.rate:,.4g} requests/s" if load.rate else counted(load.concurrency or 1, "user")
    run = f", {counted(load.requests, 'request')} in all" if load.requests else ""
    return f"{arrivals}, {describe_lengths(load)}{run}"


def describe_work(plan: Plan) -> str:
    if run := plan.batch:
        deadline = f", within {in_words(3600 * run.deadline_hours)}" if run.deadline_hours else ""
        return f"a batch of {counted(run.requests, 'request')}, {describe_lengths(plan.load)}{deadline}"
    return describe_load(plan.load)


def describe_targets(plan: Plan) -> str:
    return ", ".join(f"{METRIC_NAMES[metric]} {limit:,.10g} ms" for metric, limit in plan.targets.limits.items())


def describe_range(value: Latency | Throughput) -> str:
    return f"{figure(value.low)} – {figure(value.high)}" if value.low < value.high else ""


def describe_bounds(score: Score, show: Callable[[float], str]) -> str:
    if math.isinf(score.high):
        return f"{show(score.low)} or more"
    return f"{show(score.low)} – {show(score.high)}" if score.low < score.high else ""


def describe_lengths(load: Load) -> str:
    return f"{load.input_len:,} tokens in and {load.output_len:,} out"
