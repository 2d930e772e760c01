"""What a probe hands to the harness: something to time, and how to tell that it is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...roofline.operations import Operation
from ...roofline.profile import Timing
from .bench import Bench

Call = Callable[[], object]

TORCH = "torch"  # the provider of everything on a CPU
SUSTAINED_SECONDS = 0.3
METERED_SECONDS = 1.5  # the energy counter ticks about ten times a second


@dataclass(frozen=True)
class Trial:
    calls: Sequence[Call]  # the same work on each copy of the operands
    compare: Callable[[], tuple[Tensor, Tensor]]  # runs the kernel once: its answer, and the reference's
    tolerance: float = 0.02
    eager: bool = False  # launched from Python rather than replayed in a graph

    def error(self) -> float:
        return relative_error(*self.compare())


@dataclass(frozen=True)
class Case:
    op: Operation
    impl: str
    prepare: Callable[[Bench], Trial]
    timing: Timing = "burst"
    metered: bool = False  # sustained for long enough to count joules
    unsupported: str | None = None

    @property
    def sustained_seconds(self) -> float:
        return METERED_SECONDS if self.metered else SUSTAINED_SECONDS


def timings(sustained: bool) -> tuple[Timing, ...]:
    return ("burst", "sustained") if sustained else ("burst",)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst row, so that a few wrong ones cannot hide among many. NaN counts as infinitely wrong."""
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    return float(errors.nan_to_num(torch.inf).max())


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` indices from the first to the last: the rows that a costly reference is asked for."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})
