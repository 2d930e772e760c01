"""Checks that the times in a log are plausible as the arrival times of single requests."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ..workload.limits import MAX_RATE
from ..workload.trace import PEAK_WINDOW_SECONDS, in_words

_ENOUGH_ROWS = 10  # to judge by
_STRAY_SHARE = 0.01
_STRAY_GAP = 10  # times the span of all the rest
_SHORTEST_SPAN, _LONGEST_SPAN = 1.0, 5 * 365 * 86_400
_BRIEF_SPAN, _BRIEF_RATE = PEAK_WINDOW_SECONDS, 1000  # so fast a log, in a unit that was assumed, is in another
_TICKS = 86_400, 3600, 60, 1  # seconds
_TIED_SHARE = 0.1
_REGULAR_SHARE = 0.9
_INSTEAD = "or give --trace-columns time=none and --rate"


def without_strays(times: NDArray[np.float64]) -> slice:
    """The slice of sorted times that leaves out a very few at either end that lie far from the rest."""
    if len(times) < _ENOUGH_ROWS:
        return slice(0, len(times))
    few = max(1, int(_STRAY_SHARE * len(times)))
    far = _STRAY_GAP * max(times[-1 - few] - times[few], PEAK_WINDOW_SECONDS)
    early, late = np.flatnonzero(np.diff(times[: few + 1]) > far), np.flatnonzero(np.diff(times[-1 - few :]) > far)
    return slice(int(early[-1]) + 1 if len(early) else 0, len(times) - few + int(late[0]) if len(late) else len(times))


def check_span(path: Path, column: str, arrivals: NDArray[np.float64], unit_is_stated: bool) -> None:
    span, count = float(arrivals[-1]), len(arrivals)
    too_fast = count / span > (MAX_RATE if unit_is_stated or span >= _BRIEF_SPAN else _BRIEF_RATE)
    too_brief = span < _SHORTEST_SPAN and not unit_is_stated
    if span > _LONGEST_SPAN or (count >= _ENOUGH_ROWS and (too_fast or too_brief)):
        raise InputError(
            f"{path}: by {column}, {count:,} requests came in {in_words(span)}, which makes no sense. Give its unit"
            f" with --time-unit, {_INSTEAD}."
        )


def tick_of(path: Path, column: str, arrivals: NDArray[np.float64]) -> float:
    """The resolution of the times in seconds, if it is coarse enough to bunch requests, and otherwise 0."""
    gaps = np.diff(arrivals)
    if len(arrivals) < _ENOUGH_ROWS or (gaps == 0).mean() < _TIED_SHARE:
        return 0
    steps = gaps[gaps > 0]
    dividing = (tick for tick in _TICKS if np.allclose(steps / tick, np.rint(steps / tick), rtol=0, atol=1e-3))
    tick = next((tick for tick in dividing if steps.min() > tick / 2), 0)
    is_rounded = steps.min() > _TICKS[1] and (gaps == 0).mean() > _REGULAR_SHARE  # as to 1.76001E+12
    if tick > PEAK_WINDOW_SECONDS or is_rounded:
        known = {_TICKS[0]: "day", _TICKS[1]: "hour"}.get(tick, "rough time")
        raise InputError(
            f"{path}: {column} tells only the {known} of a request, and a fleet is sized for the busiest minute."
            f" Name a finer column with --trace-columns time=NAME, {_INSTEAD}."
        )
    return tick if tick and steps.min() < 2 * tick else 0  # bursts that come every ten seconds are real


def period_of_totals(arrivals: NDArray[np.float64]) -> float | None:
    """The period in seconds, if nearly every period has the same few rows. Real requests are never so regular."""
    times, rows = np.unique(arrivals, return_counts=True)
    if len(times) < _ENOUGH_ROWS or (period := np.median(gaps := np.diff(times))) < PEAK_WINDOW_SECONDS:
        return None
    is_regular = min(np.isclose(gaps, period).mean(), (rows == np.median(rows)).mean()) >= _REGULAR_SHARE
    return float(period) if is_regular else None
