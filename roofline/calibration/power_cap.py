"""The rate of arithmetic that a card holds once it reaches its power limit."""

from statistics import median

from ...catalog.dtypes import MATH_UNIT, MathUnit
from ...catalog.gpus import Gpu
from ..operations import Gemm, Operation
from .providers import Rows, best_of, grouped

# Both were measured on an H100.
_USUAL_BURST_GAIN = 1.12  # a burst's rate over the sustained one, for a profile that has no pair to show its own
_NARROW_SHARE = 0.94  # the share of peak sustained at 8 bits, over the share sustained at 16

_MANY_ROWS, _WIDE = 1024, 4096


def sustained_rates(gemms: Rows, gpu: Gpu) -> dict[MathUnit, float]:
    """The sustained FLOP/s of each math unit: as measured, or else inferred from bursts."""
    large = [row for row in gemms if _is_large(row.op)]
    gain = _burst_gain(large)
    rates: dict[MathUnit, float] = {}
    for unit, rows in sorted(grouped(large, lambda row: MATH_UNIT[row.op.dtype]).items()):  # bf16 first
        if held := [row for row in rows if row.timing == "sustained"]:
            rates[unit] = _typical_rate(held)
        elif "bf16" in rates and unit in gpu.peaks:  # a kernel that stays under the 16-bit cap is not slowed by it
            cap = _NARROW_SHARE * gpu.peaks[unit] * rates["bf16"] / gpu.peaks["bf16"]
            rates[unit] = max(cap, _typical_rate(rows) / gain)
        else:
            rates[unit] = _typical_rate(rows) / gain
    return rates


def _typical_rate(rows: Rows) -> float:
    """The median FLOP/s of the format that does best: a slow kernel says nothing about the power cap."""
    formats = grouped(best_of(rows), lambda row: row.op.dtype).values()
    return max(median(row.op.flops / row.seconds for row in own) for own in formats)


def _burst_gain(rows: Rows) -> float:
    bursts = {(row.op, row.impl): row.seconds for row in rows if row.timing == "burst"}
    held = [row for row in rows if row.timing == "sustained" and (row.op, row.impl) in bursts]
    return max(1.0, median(row.seconds / bursts[row.op, row.impl] for row in held)) if held else _USUAL_BURST_GAIN


def _is_large(op: Operation) -> bool:
    """Whether `op` is a matmul that is compute-bound on any card, with enough tiles for every SM."""
    return isinstance(op, Gemm) and op.m >= _MANY_ROWS and min(op.n, op.k) >= _WIDE
