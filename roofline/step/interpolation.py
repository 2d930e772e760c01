"""Interpolates costly functions of a step's shape, evaluating them only at the few knots that a run comes near."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

# Two knots an octave, and the first count past each small tile edge, where a matmul's time takes a stair step.
_KNOTS = sorted({1, 33, 65, 129, 257, 513} | {2**n for n in range(32)} | {3 * 2**n for n in range(3, 31)})


def curve(function: Callable[[int], float]) -> Callable[[int], float]:
    """A piecewise linear approximation to a function of a count from 1 up."""
    exact = cache(function)

    @cache
    def between_knots(count: int) -> float:
        index = bisect_left(_KNOTS, count)
        below, above = _KNOTS[index - 1], _KNOTS[index]
        if count == above:
            return exact(count)
        return exact(below) + (exact(above) - exact(below)) * (count - below) / (above - below)

    return between_knots


def lines(function: Callable[[int, int], float]) -> Callable[[int, int], tuple[float, float]]:
    """An approximation to `function(count, context)`: an intercept and a slope, by count and context's bit length.

    Attention is close to linear in the context, so one knot an octave is enough.
    """

    @cache
    def at_context(context: int) -> Callable[[int], float]:
        return curve(lambda count: function(count, context))

    @cache
    def line(count: int, octave: int) -> tuple[float, float]:
        if not octave:
            return at_context(0)(count), 0.0
        low = 2 ** (octave - 1)
        slope = (at_context(2 * low)(count) - at_context(low)(count)) / low
        return at_context(low)(count) - slope * low, slope

    return line
