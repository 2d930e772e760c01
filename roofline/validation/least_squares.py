"""Finds the overheads that explain a server's runs: first by causes, and then by a small correction over load."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from ...catalog.overheads import BATCH_KNOTS, PROMPT_KNOTS, Overheads
from ..progress import report_progress
from .benchmark import Benchmark

Array = NDArray[np.float64]
Runs = NDArray[np.bool_]


class _Free(NamedTuple):
    usual_move: float  # between hosts and versions. That of a factor is a move of its logarithm
    least: float
    most: float
    is_factor: bool = False


_CAUSES = {
    "kernel_factor": _Free(0.10, 0.2, 5000, True),
    "prefill_factor": _Free(0.15, 0.2, 50, True),
    "attention_factor": _Free(0.20, 0.2, 50, True),
    "attention_prefill_factor": _Free(0.30, 0.05, 50, True),
    "link_factor": _Free(0.40, 0.1, 100, True),
    "logit_passes": _Free(60, 0, 300),
    "step_ms": _Free(0.7, 0, 10_000),
    "floor_ms": _Free(5, 0, 10_000),
    "sequence_us": _Free(20, 0, 100_000),
    "loop_sequence_us": _Free(60, 0, 100_000),
    "launch_us": _Free(300, 0, 50_000),
    "request_ms": _Free(3, 0, 10_000),
    "delay_ms": _Free(10, 0, 100_000),
    "compile_s": _Free(4, 0, 600),
}
_CORRECTIONS = {
    "by_batch": (BATCH_KNOTS, _Free(0.05, 0.4, 2.5, True)),
    "by_prompt": (PROMPT_KNOTS, _Free(0.10, 0.3, 3, True)),
}
FITTED = *_CAUSES, *_CORRECTIONS
# The noise in each of Means' fields. The lengths and arrivals of a run of `bench` are known exactly, so it has less.
_NOISE, _BENCH_NOISE = (0.06, 0.02, 0.06), (0.03, 0.01, 0.06)

_NAMES = [*_CAUSES, *(name for name, (knots, _) in _CORRECTIONS.items() for _ in knots)]
_FREE = [*_CAUSES.values(), *(free for knots, free in _CORRECTIONS.values() for _ in knots)]
_USUAL_MOVE, _LEAST, _MOST, _IS_FACTOR = (np.array(column) for column in zip(*_FREE, strict=True))
_ROUNDS, _TRIES = 3, 3  # of taking slopes, and of following each set of them
_TAIL = 3.0  # usual moves of an amount, beyond which it counts by its logarithm, as a factor does
_NEGLIGIBLE = 0.02  # usual moves
_NEAR = 3.0  # usual moves, within which slopes still hold
_WELL_EXPLAINED = 0.02  # the mean error in TPOT, below which no other start is tried


class Solution(NamedTuple):
    """Constants, with each run's times under them, and the slopes of those times."""

    values: Array
    times: Array  # by run and metric, as multiples of what was measured. Throughput counts as the time for a token
    slopes: Array  # by run, metric and constant


class LeastSquares:
    """Robust least squares on log ratios, pulled towards the shipped constants, which settle what the runs leave open.

    The pull is as robust as the rest, so a large shortfall is laid on the one cause that explains it best.
    """

    def __init__(self, benchmarks: Sequence[Benchmark], free: Sequence[str] = FITTED) -> None:
        self._free = free
        self._benchmarks, self._shipped = benchmarks, benchmarks[0].deployment.engine.spec.overheads
        corrections = [1.0 for knots, _ in _CORRECTIONS.values() for _ in knots]
        self.start = np.array([*(getattr(self._shipped, name) for name in _CAUSES), *corrections], dtype=float)
        self._measured = np.array([astuple(each.run.measured) for each in benchmarks], dtype=float)
        # An open loop's throughput is only the rate that was sent.
        self._measured[[bool(each.run.workload.rate and each.run.measured.tpot_ms) for each in benchmarks], 2] = np.nan
        self.everything = np.ones(len(benchmarks), dtype=bool)
        self._noise = np.array([_BENCH_NOISE if each.run.is_from_bench else _NOISE for each in benchmarks])
        self.amplified = np.ones_like(self._measured)

    def overheads(self, values: Array) -> Overheads:
        rounded = iter(values.round(3).tolist())
        fields: dict[str, Any] = {name: next(rounded) for name in _CAUSES}
        fields |= {name: tuple(next(rounded) for _ in knots) for name, (knots, _) in _CORRECTIONS.items()}
        return replace(self._shipped, **fields)

    def times(self, values: Array, runs: Runs) -> Array:
        """As in a Solution. NaN where a run is not among `runs`, or there is nothing to compare."""
        overheads, predicted = self.overheads(values), np.full_like(self._measured, np.nan)
        predicted[runs] = [astuple(each.predict(overheads)) for each in compress(self._benchmarks, runs)]
        return np.asarray((np.where(predicted > 0, predicted, np.nan) / self._measured) ** [1, 1, -1])

    def solve(self, runs: Runs) -> Solution:
        """A limit of the host has no slope until it binds, so if the first answer is poor, each is tried binding."""
        # Near saturation a latency moves many times as far as its causes, and is so much the less sure.
        times, slower = (
            self.times(self.start, runs),
            self.times(self.start * np.where(np.arange(len(self.start)), 1, 1.2), runs),
        )
        self.amplified = np.fmax(np.log(slower / times) / np.log(1.2), 1)
        best = self._descend(self.start, runs)
        for start in self._binding_starts(runs):
            if np.nanmean(abs(np.log(best.times[:, 1]))) > _WELL_EXPLAINED or self._is_far(best.values, self.start):
                best = min(best, self._descend(start, runs, beating=best), key=lambda each: self._cost(each, runs))
        return best

    def refined(self, solution: Solution, runs: Runs) -> Solution:
        """The best constants for `runs` that are found along the solution's slopes. Its own are not assumed good."""
        tried = []
        for _ in range(_TRIES):
            values = self._along_slopes(solution, runs)
            is_settled = abs(self._moves(values) - self._moves(solution.values)).max() < 0.2
            tried.append(solution := Solution(values, self.times(values, runs), solution.slopes))
            if is_settled:
                break
        return min(tried, key=lambda each: self._cost(each, runs))

    def _descend(self, start: Array, runs: Runs, beating: Solution | None = None) -> Solution:
        found = [Solution(start, self.times(start, runs), np.empty(0))]
        for _ in range(_ROUNDS):
            report_progress(f"Fitting {runs.sum()} runs of {self._benchmarks[0].deployment.model.name}")
            found[-1] = last = found[-1]._replace(slopes=self._slopes(found[-1], runs))
            found.append(new := self._no_further_than_helps(last, self.refined(last, runs), runs))
            is_hopeless = beating and self._cost(new, runs) > 2 * self._cost(beating, runs)
            if is_hopeless or not self._is_far(new.values, last.values):
                break
        return min(found, key=lambda each: self._cost(each, runs))

    def _no_further_than_helps(self, old: Solution, new: Solution, runs: Runs) -> Solution:
        """The best point on the way to the new constants, since slopes mislead where a limit starts to bind."""
        between = (old.values + share * (new.values - old.values) for share in (0.5, 0.25))
        tried = [new, *(new._replace(values=values, times=self.times(values, runs)) for values in between)]
        return min(tried, key=lambda each: self._cost(each, runs))

    def _binding_starts(self, runs: Runs) -> list[Array]:
        """Starts at which a floor under every step, or the engine loop's time for each sequence, sets some TPOT."""
        chosen = [each.run for each in compress(self._benchmarks, runs)]
        steps = sorted(
            (run.workload.concurrency, run.measured.tpot_ms)
            for run in chosen
            if run.workload.concurrency and run.measured.tpot_ms
        )
        if len(steps) < 3 or "floor_ms" not in self._free:
            return []
        binding = {"floor_ms": min(ms for _, ms in steps), "loop_sequence_us": 1e3 * steps[-1][1] / steps[-1][0]}
        places = np.arange(len(self.start))
        return [np.where(places == list(_CAUSES).index(name), value, self.start) for name, value in binding.items()]

    def _slopes(self, at: Solution, runs: Runs) -> Array:
        """A simulation is rough at small scales, so slopes are taken over wide steps."""
        steps = np.where(_IS_FACTOR, 0.2 * at.values, np.maximum(_USUAL_MOVE, 0.1 * at.values))
        slopes = np.zeros((*at.times.shape, len(steps)))
        for place in np.flatnonzero(self._may_matter(at.values)):
            moved = self.times(at.values + steps * (np.arange(len(steps)) == place), runs)
            slopes[..., place] = np.nan_to_num(moved - at.times) / steps[place]
        return slopes

    def _may_matter(self, values: Array) -> Runs:
        deployment = self._benchmarks[0].deployment
        is_cold = deployment.model.is_recurrent and not self._benchmarks[0].run.is_from_bench
        matters = {
            "link_factor": deployment.parallelism.gpus > 1,
            "compile_s": is_cold,
            "floor_ms": self.overheads(values).floor_ms > 0,
        }
        return np.array([name in self._free and matters.get(name, True) for name in _NAMES])

    def _along_slopes(self, at: Solution, runs: Runs) -> Array:
        """The best constants if every time were linear in them, as it nearly is short of saturation."""
        from scipy.optimize import least_squares

        def residuals(moves: Array) -> Array:
            values = self._values(moves)
            return self._residuals(at._replace(values=values, times=at.times + at.slopes @ (values - at.values)), runs)

        least, most = self._moves(_LEAST) - 1e-6, self._moves(_MOST)
        first = self._moves(at.values).clip(least + 1e-3, most - 1e-3)
        moves = least_squares(residuals, first, bounds=(least, most), loss="soft_l1").x
        moves[abs(moves) < _NEGLIGIBLE] = 0
        return np.asarray(self._values(moves).clip(_LEAST, _MOST))

    def _residuals(self, solution: Solution, runs: Runs) -> Array:
        errors = np.nan_to_num(np.log(solution.times[runs].clip(1e-3)) / (self._noise * self.amplified)[runs])
        return np.concatenate([errors.ravel(), self._moves(solution.values)])

    def _cost(self, solution: Solution, runs: Runs) -> float:
        return float((np.hypot(self._residuals(solution, runs), 1) - 1).sum())

    def _is_far(self, one: Array, other: Array) -> bool:
        return bool(abs(self._moves(one) - self._moves(other)).max() > _NEAR)

    def _moves(self, values: Array) -> Array:
        """How far each constant is from the shipped one, in its usual moves."""
        ratios = np.divide(values, self.start, out=np.ones_like(values), where=_IS_FACTOR)
        amounts = _TAIL * np.arcsinh((values - self.start) / _USUAL_MOVE / _TAIL)
        return np.asarray(np.where(_IS_FACTOR, np.log(ratios) / _USUAL_MOVE, amounts))

    def _values(self, moves: Array) -> Array:
        factors = np.exp(_IS_FACTOR * moves * _USUAL_MOVE)
        return np.asarray(self.start * factors + ~_IS_FACTOR * _USUAL_MOVE * _TAIL * np.sinh(moves / _TAIL))
