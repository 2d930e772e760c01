"""The time of one kind of operation at any shape and load, from its timings at a few.

A three-constant law gives the trend, and keeps extrapolation physical. What the law misses is interpolated:
linearly along the load, and by Gaussian-process regression across shapes. A measured point comes back exactly.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from math import exp
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...catalog.gpus import Gpu
from ..operations import Operation
from ..profiles.profile import Measurement
from .coordinates import Shape, charged_times, coordinates

Array = NDArray[np.float64]
Item = TypeVar("Item")
Times = TypeVar("Times", float, Array)

_OVERLAP = 3.0  # how sharp the roofline's corner is: 1 would add the two times, infinity take the longer
_USUAL_LAW = (3e-6, 1 / 0.85, 1 / 0.65)  # settles only what the timings leave open
_TRUST_IN_USUAL = (0.06, 0.12, 0.12)  # the noise of a timing, over how far each constant varies between cards
_BEST_LAW = (1.2e-6, 1.0, 0.5)  # an empty kernel in a graph; pin bandwidth; and a rated peak can be beaten
_LONG_ENOUGH = 30e-6  # for bytes to stand out from latency
_OUTLIER = 0.1
_MOST_STEPS, _SETTLED = 25, 1e-3  # of the fit
_QUIRK = 0.2  # the variance that is a shape's own, over the variance that it shares with its neighbours
_NEAR = 2.0
_MOST_KNOTS = 96
_MOST_SHAPES = 400


class Law(msgspec.Struct, frozen=True):
    """A fixed cost, plus a rounded maximum of the two datasheet times, each stretched by a factor."""

    latency: float
    memory_stretch: float
    compute_stretch: float

    def seconds(self, memory: Times, compute: Times) -> Times:
        powers = (self.memory_stretch * memory) ** _OVERLAP + (self.compute_stretch * compute) ** _OVERLAP
        seconds: Times = self.latency + powers ** (1 / _OVERLAP)
        return seconds

    @classmethod
    def fit(cls, memory: Array, compute: Array, seconds: Array) -> "Law":
        """The law that fits best, by Gauss-Newton on logarithms with Huber weights. scipy is too slow to import."""
        usual, trust = np.log(_USUAL_LAW), np.square(_TRUST_IN_USUAL)
        if not (memory > np.maximum(compute, _LONG_ENOUGH)).any():  # else it would soak up the other terms' errors
            trust[1] = 100
        constants = usual.copy()
        for _ in range(_MOST_STEPS):
            law = cls(*np.exp(constants))
            predicted = law.seconds(memory, compute)
            error = np.log(seconds / predicted)
            work = predicted - law.latency
            memory_share = (law.memory_stretch * memory / np.maximum(work, 1e-30)) ** _OVERLAP
            slopes = np.stack([predicted - work, work * memory_share, work * (1 - memory_share)]) / predicted
            weighted = slopes * _OUTLIER / np.maximum(abs(error), _OUTLIER)
            step = np.linalg.solve(weighted @ slopes.T + np.diag(trust), weighted @ error + trust * (usual - constants))
            constants = np.maximum(constants + step.clip(-1, 1), np.log(_BEST_LAW))
            if abs(step).max() < _SETTLED:
                break
        return cls(*np.exp(constants).tolist())


class Surface:
    def __init__(self, rows: Sequence[Measurement], gpu: Gpu) -> None:
        bounds = np.array([charged_times(row.op, gpu) for row in rows])
        seconds = np.array([row.seconds for row in rows])
        self.law = Law.fit(bounds[:, 0], bounds[:, 1], seconds)
        residuals = np.log(seconds / self.law.seconds(bounds[:, 0], bounds[:, 1]))

        curves: dict[Shape, dict[float, float]] = defaultdict(dict)
        for row, residual in zip(rows, residuals.tolist(), strict=True):
            shape, load = coordinates(row.op)
            curves[shape][load] = min(residual, curves[shape].get(load, residual))
        shapes = _thinned(sorted(curves), _MOST_SHAPES)
        self._shapes = np.array(shapes)
        self._box = self._shapes.min(axis=0), self._shapes.max(axis=0)
        self._knots = _thinned(sorted({load for shape in shapes for load in curves[shape]}), _MOST_KNOTS)
        self._means, self._weights = self._regress(np.array([self._at_knots(curves[shape]) for shape in shapes]))
        self._curves: dict[Shape, list[float]] = {}
        self._is_near: dict[Shape, bool] = {}

    def seconds(self, op: Operation, gpu: Gpu) -> float:
        """The time of `op`. On another card than the measured one, all but the latency scales with the datasheet."""
        shape, load = coordinates(op)
        return self.law.seconds(*charged_times(op, gpu)) * exp(_interpolate(load, self._knots, self._curve(shape)))

    def covers(self, op: Operation) -> bool:
        """Whether `op` is near enough to what was measured for its estimate to stand against a real timing."""
        shape, load = coordinates(op)
        if shape not in self._is_near:
            self._is_near[shape] = bool(self._distances(np.array(shape)).min() <= _NEAR)
        return self._knots[0] <= load <= self._knots[-1] and self._is_near[shape]

    def _at_knots(self, curve: dict[float, float]) -> Array:
        loads = sorted(curve)
        return np.interp(self._knots, loads, [curve[load] for load in loads], left=np.nan, right=np.nan)

    def _regress(self, residuals: Array) -> tuple[Array, Array]:
        """The mean residual at each knot, and each shape's weight there, over the shapes whose curves reach it."""
        covariance = _covariance(np.array([self._distances(shape) for shape in self._shapes]))
        means, weights = np.nanmean(residuals, axis=0), np.zeros_like(residuals)
        for knot, column in enumerate(residuals.T):
            known = ~np.isnan(column)
            weights[known, knot] = np.linalg.solve(covariance[known][:, known], column[known] - means[knot])
        return means, weights

    def _curve(self, shape: Shape) -> list[float]:
        if shape not in self._curves:
            likeness = _covariance(self._distances(np.clip(shape, *self._box)))
            self._curves[shape] = (self._means + likeness @ self._weights).tolist()
        return self._curves[shape]

    def _distances(self, shape: Array) -> Array:
        distances: Array = np.sqrt(np.square(self._shapes - shape).sum(axis=1))
        return distances


def _covariance(distances: Array) -> Array:
    covariance: Array = np.exp(-distances) + _QUIRK * (distances == 0)
    return covariance


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """`numpy.interp` for one point, at a tenth of its cost."""
    above = bisect_right(xs, x)
    if not 0 < above < len(xs):
        return ys[0 if above == 0 else -1]
    below = above - 1
    return ys[below] + (ys[above] - ys[below]) * (x - xs[below]) / (xs[above] - xs[below])


def _thinned(items: list[Item], most: int) -> list[Item]:
    """Evenly spaced items, which bound the cost of an enormous table."""
    return items if len(items) <= most else [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]
