"""A request log, held as columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

PEAK_WINDOW_SECONDS = 60.0


@dataclass(frozen=True, eq=False)
class Trace:
    """Rows are in order of arrival."""

    name: str
    prompts: NDArray[np.int64]
    replies: NDArray[np.int64]
    cached: NDArray[np.int64]  # leading prompt tokens that an earlier request also had
    reuse_distance: NDArray[np.int64]  # the new tokens seen since that request, which may have evicted them
    arrivals: NDArray[np.float64] | None  # seconds from the first, if the log says
    notes: tuple[str, ...] = ()

    @cached_property
    def mean_prompt(self) -> float:
        return float(self.prompts.mean())

    @cached_property
    def mean_reply(self) -> float:
        return float(self.replies.mean())

    @cached_property
    def longest(self) -> int:
        return int((self.prompts + self.replies).max())

    @property
    def rate(self) -> float | None:
        return None if self.arrivals is None else (len(self.arrivals) - 1) / float(self.arrivals[-1])

    @cached_property
    def peak_to_mean(self) -> float:
        """The rate in the busiest minute over the mean rate."""
        if self.arrivals is None or not self.rate:
            return 1.0
        return max(1.0, float(self._next_minute.max()) / PEAK_WINDOW_SECONDS / self.rate)

    @property
    def summary(self) -> str:
        rates = (
            self.rate and f", {self.rate:,.3g} a second ({self.rate * self.peak_to_mean:,.3g} in its busiest minute)"
        )
        reused = self.cached.sum() / self.prompts.sum()
        prefixes = f"; {reused:.0%} of prompt tokens repeat an earlier prefix" if reused else ""
        return f"{self.name}: {len(self.prompts):,} requests{rates or ''}{prefixes}."

    def busiest(self, count: int) -> slice:
        """Up to `count` consecutive rows around the busiest minute."""
        start = int(self._next_minute.argmax())
        middle = start + int(self._next_minute[start]) // 2
        first = max(0, min(middle - count // 2, len(self.prompts) - count))
        return slice(first, first + count)

    def rows_at(self, quantiles: NDArray[np.float64]) -> NDArray[np.intp]:
        """The rows at these quantiles of total length: a small sample that keeps the log's mix."""
        return self._by_length.take((quantiles * len(self.prompts)).astype(np.intp))

    @cached_property
    def _by_length(self) -> NDArray[np.intp]:
        return np.argsort(self.prompts + self.replies, kind="stable")

    @cached_property
    def _next_minute(self) -> NDArray[np.intp]:
        """For each row, the requests in the minute that it opens."""
        assert self.arrivals is not None
        return np.searchsorted(self.arrivals, self.arrivals + PEAK_WINDOW_SECONDS) - np.arange(len(self.arrivals))
