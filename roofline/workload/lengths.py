"""The distribution of a prompt's or a reply's length, from the few figures that people know about it."""

from functools import cache
from statistics import NormalDist

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError

GOLDEN_RATIO = 1.618034  # whose multiples spread most evenly

_GRID = (np.arange(500) + 0.5) / 500  # its last point, p99.9, is the longest length ever drawn
# Where only one tail percentile is given, p99 / p95 = (p95 / mean) ** this, as for a log-normal of moderate width.
_TAIL_EXPONENT = 0.3
_WIDEST_BODY = 8.0
_MEAN_WITHIN = 1.02


class Lengths(msgspec.Struct, frozen=True):
    """A distribution: uniform within `spread` of the mean or, given a percentile, two log-normals that meet at p95.

    One log-normal would not do: its p95 is never more than 3.9 times its mean, and real prompts pass that.
    """

    mean: float
    spread: float = 0.0
    p95: float | None = None
    p99: float | None = None

    @property
    def shortest(self) -> int:
        return int(self.at(np.zeros(1))[0])

    @property
    def longest(self) -> int:
        return int(self.at(np.ones(1))[0])

    def at(self, quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
        if self.p95 or self.p99:
            lengths = np.interp(quantiles, _GRID, _skewed(self.mean, self.p95, self.p99))
        else:
            lengths = self.mean * (1 + self.spread * (2 * quantiles - 1))
        return np.maximum(np.rint(lengths), 1).astype(np.int64)

    def check(self, name: str) -> None:
        """Raises InputError if no distribution has these figures."""
        given = [value for value in (self.mean, self.p95, self.p99) if value is not None]
        if given != sorted(given):
            raise InputError(f"The {name} lengths must rise from mean to p95 to p99.")
        if len(given) > 1 and _skewed(self.mean, self.p95, self.p99).mean() > _MEAN_WITHIN * self.mean:
            raise InputError(f"The longest 5% of {name} lengths alone exceed the mean: raise it, or lower p95 or p99.")


@cache
def _skewed(mean: float, p95: float | None, p99: float | None) -> NDArray[np.float64]:
    """Lengths at each point of the grid. The percentiles fix the tail, and the body's width then fixes the mean."""
    p95 = p95 or ((p99 or mean) * mean**_TAIL_EXPONENT) ** (1 / (1 + _TAIL_EXPONENT))
    p99 = p99 or p95 * (p95 / mean) ** _TAIL_EXPONENT
    score = NormalDist().inv_cdf
    beyond_p95 = np.array([score(quantile) for quantile in _GRID]) - score(0.95)
    tail_width = np.log(p99 / p95) / (score(0.99) - score(0.95))
    narrow, wide = 0.0, _WIDEST_BODY
    for _ in range(30):
        width = (narrow + wide) / 2
        lengths: NDArray[np.float64] = p95 * np.exp(np.where(beyond_p95 < 0, width, tail_width) * beyond_p95)
        narrow, wide = (width, wide) if lengths.mean() > mean else (narrow, width)
    return lengths
