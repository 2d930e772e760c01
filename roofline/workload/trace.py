"""A request log, held as columns."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from .prefixes import BlockIds, Sessions

PEAK_WINDOW_SECONDS = 60.0

_REPLY_WEIGHT = 5  # roughly, the prompt tokens that cost a busy server as much as one of a reply
_CLEARLY_HEAVIER = 1.25
_SPANS = {"years": 365 * 86_400, "days": 86_400, "hours": 3600, "minutes": 60}


class Trace(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The requests of a log, in order of arrival."""

    name: str
    prompts: NDArray[np.int64]
    replies: NDArray[np.int64]
    cached: NDArray[np.int64]  # leading prompt tokens that the log says were cached
    arrivals: NDArray[np.float64] | None  # seconds from the first, if the log says
    notes: tuple[str, ...] = ()  # warnings from reading it
    prefixes: BlockIds | Sessions | None = None
    tick: float = 0.0  # seconds to which the times were cut, where that makes requests seem to come together
    columns: str = ""  # those that were read, in words
    left_out: int = 0  # rows
    flags: tuple[str, ...] = ()  # the command-line flags that read it again

    @cached_property
    def mean_prompt(self) -> float:
        return float(self.prompts.mean())

    @cached_property
    def mean_reply(self) -> float:
        return float(self.replies.mean())

    @cached_property
    def longest(self) -> int:
        return int((self.prompts + self.replies).max())

    @cached_property
    def reusable_share(self) -> float:
        """The share of prompt tokens that repeat an earlier prefix."""
        return self.prefixes.reusable_share() if self.prefixes else float(self.cached.sum() / self.prompts.sum())

    @property
    def rate(self) -> float | None:
        if self.arrivals is None:
            return None
        unseen = self.tick if self.tick >= PEAK_WINDOW_SECONDS else 0  # the rest of the last minute
        return (len(self.arrivals) - 1) / (float(self.arrivals[-1]) + unseen)

    @cached_property
    def peak_to_mean(self) -> float:
        """The load of the busiest minute over the mean load."""
        if self.arrivals is None or not self.rate:
            return 1.0
        return max(1.0, float(self._minute_loads.max()) / PEAK_WINDOW_SECONDS / self.rate)

    @property
    def summary(self) -> str:
        """A description of what was read, for the user to check."""
        parts = [f"{len(self.prompts):,} requests"]
        if self.arrivals is not None and self.rate:
            worth = "" if self._minute_loads is self._minute_counts else "the work of "
            busiest = f"{worth}{self.rate * self.peak_to_mean:,.3g} in its busiest minute"
            parts[0] += f" over {in_words(self.arrivals[-1])}, {self.rate:,.3g} a second ({busiest})"
        means = f"{self.mean_prompt:,.0f} tokens in and {self.mean_reply:,.0f} out on average"
        parts.append(f"{means}, {self.longest:,} at most")
        if self.reusable_share:
            parts.append(f"{self.reusable_share:.0%} of prompt tokens repeat an earlier prefix")
        parts.append(f"{self.left_out:,} rows left out")
        return f"{self.name}: {'; '.join(parts)}. Columns: {self.columns}."

    def __str__(self) -> str:
        return self.name

    def only(self, rows: NDArray[np.bool_]) -> "Trace":
        """A trace of these rows. It has no prefix ids, and no times if the rows all arrived at once."""
        times = None if self.arrivals is None else self.arrivals[rows]
        arrivals = times - times[0] if times is not None and times[-1] > times[0] else None
        prompts, replies, cached = self.prompts[rows], self.replies[rows], self.cached[rows]
        return replace(self, prompts=prompts, replies=replies, cached=cached, arrivals=arrivals, prefixes=None)

    def without_times(self) -> "Trace":
        return replace(self, arrivals=None, notes=())

    def busiest(self, count: int) -> slice:
        """Up to `count` consecutive rows around the busiest minute."""
        start = int(self._minute_loads.argmax())
        middle = start + int(self._minute_counts[start]) // 2
        first = max(0, min(middle - count // 2, len(self.prompts) - count))
        return slice(first, first + count)

    def rows_at(self, quantiles: NDArray[np.float64]) -> NDArray[np.intp]:
        """The rows at these quantiles of total length: a small sample that keeps the log's mix."""
        return self._by_length.take((quantiles * len(self.prompts)).astype(np.intp))

    @cached_property
    def _by_length(self) -> NDArray[np.intp]:
        return np.argsort(self.prompts + self.replies, kind="stable")

    @cached_property
    def _minute_loads(self) -> NDArray[Any]:
        """The requests in the minute after each row, weighted by length if that makes some minute clearly heavier."""
        counts, work = self._minute_counts, self.prompts + _REPLY_WEIGHT * self.replies
        done = np.concatenate([[0], np.cumsum(work)]) / work.mean()
        loads = done[np.arange(len(counts)) + counts] - done[:-1]
        return loads if loads.max() > _CLEARLY_HEAVIER * counts.max() else counts

    @cached_property
    def _minute_counts(self) -> NDArray[np.intp]:
        """The number of requests in the minute that starts at each row."""
        assert self.arrivals is not None
        return np.searchsorted(self.arrivals, self.arrivals + PEAK_WINDOW_SECONDS) - np.arange(len(self.arrivals))


def in_words(seconds: float) -> str:
    unit = next((unit for unit, length in _SPANS.items() if seconds >= 3 * length), "seconds")
    return f"{seconds / _SPANS.get(unit, 1):.3g} {unit}"
