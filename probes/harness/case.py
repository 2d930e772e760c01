"""What a probe hands to the harness: something to time, and how to tell that it is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from ...roofline.operations import Operation
from ...roofline.profiles.profile import Skip, SkipCause, Timing
from .answers import erase, relative_error
from .bench import Bench
from .builds import Build

Call = Callable[[], object]
Pair = tuple[Tensor, Tensor]  # a kernel's answer, and the reference's

TORCH = "torch"  # the provider of everything on a CPU
SUSTAINED_SECONDS = 0.3
METERED_SECONDS = 1.5  # the energy counter ticks about ten times a second


@dataclass(frozen=True)
class Trial:
    calls: Sequence[Call]  # the same work on each copy of the operands
    compare: Callable[[], Pair]  # runs the kernel once
    tolerance: float = 0.02
    eager: bool = False  # launched from Python rather than replayed in a graph
    judge: Callable[[Any], Pair] | None = None  # reads what the last call gave while it was timed
    reset: Callable[[Any], object] = erase  # takes that output just before the timing
    lap_bytes: float | None = None  # distinct bytes touched between two uses of an operand that must be cold

    @classmethod
    def against(
        cls,
        reference: Callable[[], Tensor],
        calls: Sequence[Call],
        read: Callable[[Any], Tensor] = lambda output: output,
        **options: Any,
    ) -> "Trial":
        """The last of `calls` must give, once `read`, all that `reference` does."""
        expected = cache(reference)

        def judge(output: Any) -> Pair:
            return read(output), expected()

        return cls(calls, lambda: judge(calls[-1]()), judge=judge, **options)

    def error(self) -> float:
        return relative_error(*self.compare())

    def error_of(self, output: object) -> float:
        return relative_error(*self.judge(output)) if self.judge else self.error()


@dataclass(frozen=True)
class Case:
    """Cases travel to the worker by pickle, so `prepare` is a module's function, or a partial of one."""

    op: Operation
    impl: str
    prepare: Callable[[Bench], Trial]
    timing: Timing = "burst"
    metered: bool = False  # sustained for long enough to count joules
    unsupported: str | None = None
    too_large: str | None = None
    method: int = 1  # see Measurement
    build: Build | None = None  # what a library must compile before it can run

    @property
    def sustained_seconds(self) -> float:
        return METERED_SECONDS if self.metered else SUSTAINED_SECONDS

    @property
    def kernel(self) -> tuple[str, str, str]:
        """What it has in common with the same kernel's cases at other shapes."""
        return self.op.name, self.op.dtype, self.impl

    @property
    def label(self) -> str:
        return f"{self.op.dtype} {self.op.name} by {self.impl}"

    @property
    def foreseen_skip(self) -> Skip | None:
        if self.unsupported:
            return self.skip("unsupported", self.unsupported)
        return self.skip("out of memory", self.too_large) if self.too_large else None

    def skip(self, cause: SkipCause, reason: str) -> Skip:
        return Skip(op=self.op, impl=self.impl, cause=cause, reason=reason)


def timings(sustained: bool) -> tuple[Timing, ...]:
    return ("burst", "sustained") if sustained else ("burst",)


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` indices from the first to the last."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})
