"""Fits an engine's overheads to the user's benchmarks, and tests the fit on runs that it did not see."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ...catalog.files import check_writable
from ...catalog.overheads import Overheads
from ..arguments import checked
from ..engines.fit_store import FittedRun, Means, StoredFit, new_fit_path, save_fit
from ..engines.fits import subject_of
from .benchmark import Benchmark

Array = NDArray[np.float64]

# For each constant: how far hosts and versions usually move it, and its least and greatest believable values.
_FREE = {
    "step_ms": (1.0, 0, 100),
    "sequence_us": (20, 0, 2000),
    "launch_us": (400, 0, 20_000),
    "request_ms": (8, 0, 1000),
    "kernel_factor": (0.12, 0.5, 4),
    "prefill_factor": (0.15, 0.5, 4),
    "compile_s": (8, 0, 600),
}
_SCALE, _LEAST, _MOST = np.array(list(_FREE.values()), dtype=float).T
_NOISE = np.array([0.1, 0.03, 0.05])  # between repeats of one benchmark, in each of Means' fields
_ROUNDS = 4
_SETTLED = 0.05  # a step this small, in each constant's usual movement, ends the fit
_FOLDS = 5
_MOST_FAILED = 0.05  # of a run's requests


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """Fitted overheads, with mean absolute relative errors. `error_left_out` is cross-validated."""

    overheads: Overheads
    shipped: Overheads
    error_shipped: Means
    error_fitted: Means
    error_left_out: Means

    @property
    def generalises(self) -> bool:
        """Whether it forecasts the runs left out better than the shipped constants, without giving up TPOT for it."""
        shipped, left_out = np.array([astuple(self.error_shipped), astuple(self.error_left_out)], float)
        keeps_tpot = (self.error_left_out.tpot_ms or 0) <= (self.error_shipped.tpot_ms or 0) + _NOISE[1]
        return bool(keeps_tpot and np.nanmean(left_out) <= np.nanmean(shipped))


def by_deployment(benchmarks: Sequence[Benchmark]) -> list[list[Benchmark]]:
    """The runs in groups that one fit can cover."""
    groups: dict[object, list[Benchmark]] = {}
    for benchmark in benchmarks:
        deployment, engine = benchmark.deployment, benchmark.deployment.engine
        subject = replace(subject_of(deployment), model="")
        groups.setdefault((engine.name, engine.version, subject), []).append(benchmark)
    return list(groups.values())


@checked
def fit_and_store(benchmarks: Sequence[Benchmark]) -> tuple[Fit, Path]:
    """Stores a new fit of one deployment's runs. The file's stem is its name."""
    deployment = benchmarks[0].deployment
    check_writable(path := new_fit_path(deployment.engine.name, subject := subject_of(deployment)))
    fit = fit_overheads(benchmarks)
    stored = StoredFit(
        engine=deployment.engine.name,
        engine_version=str(deployment.engine.version),
        created=datetime.now(UTC),
        subject=subject,
        run_count=len(benchmarks),
        runs=tuple(map(_as_stored, benchmarks)),
        constants={name: getattr(fit.overheads, name) for name in _FREE},
        generalises=fit.generalises,
        error_shipped=fit.error_shipped,
        error_left_out=fit.error_left_out,
    )
    save_fit(stored, path)
    return fit, path


def _as_stored(benchmark: Benchmark) -> FittedRun:
    workload = benchmark.run.workload
    return FittedRun(
        name=workload.name,
        input_len=round(workload.mean_input),
        output_len=round(workload.mean_output),
        concurrency=workload.concurrency,
        rate=workload.rate,
        requests=workload.requests,
        measured=benchmark.run.measured,
    )


def check_runs(benchmarks: Sequence[Benchmark]) -> None:
    """Raises InputError unless these runs of one deployment can give a fit, and a fair test of it."""
    for run in (benchmark.run for benchmark in benchmarks):
        if run.failed > _MOST_FAILED * (run.failed + (run.workload.requests or 0)):
            raise InputError(f"{run.failed:,} requests of {run.workload.name} failed. Leave that run out of the fit.")
    if len({_load_key(benchmark) for benchmark in benchmarks}) < 2:
        raise InputError(
            "--fit needs two different loads for each card, model and layout, so that the fit can be cross-validated."
            f" Beside {benchmarks[0].run.workload.name}, add a run with another concurrency or other lengths."
        )


def _load_key(benchmark: Benchmark) -> tuple[object, ...]:
    """A key that repeats of one benchmark share. A random dataset's mean lengths differ a little between runs."""
    load = benchmark.run.workload
    return load.concurrency, load.rate, *(round(4 * math.log2(mean)) for mean in (load.mean_input, load.mean_output))


def fit_overheads(benchmarks: Sequence[Benchmark]) -> Fit:
    check_runs(benchmarks)
    if len(by_deployment(benchmarks)) > 1:
        raise InputError("A fit is of one engine, card, model, precision and layout. Give the runs of one at a time.")
    problem = _LeastSquares(benchmarks)
    everything = np.arange(len(benchmarks))
    loads = list(dict.fromkeys(map(_load_key, benchmarks)))  # repeats share a fold, or they would test each other
    fold_of = np.array([loads.index(_load_key(benchmark)) % _FOLDS for benchmark in benchmarks])
    folds = [everything[fold_of == fold] for fold in range(min(_FOLDS, len(loads)))]
    left_out = [problem.log_errors(problem.solve(np.setdiff1d(everything, fold)), fold) for fold in folds]
    constants = problem.solve(everything)
    return Fit(
        overheads=problem.overheads(constants),
        shipped=problem.shipped,
        error_shipped=_mean_error(problem.first_errors),
        error_fitted=_mean_error(problem.log_errors(constants, everything)),
        error_left_out=_mean_error(np.concatenate(left_out)),
    )


class _LeastSquares:
    """Least squares on log ratios, pulled towards the shipped constants, which settle what the runs leave open.

    A simulation is rough at small scales, so slopes are taken once, over wide steps, and serve every round and fold.
    """

    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        self.benchmarks = benchmarks
        self.shipped = benchmarks[0].deployment.engine.spec.overheads
        self.start = np.array([getattr(self.shipped, name) for name in _FREE])
        everything = np.arange(len(benchmarks))
        self.first_errors = self.log_errors(self.start, everything)
        moved = [self.log_errors(self.start + step, everything) for step in np.diag(_SCALE)]
        self.slopes = np.nan_to_num(np.stack([(errors - self.first_errors) / _NOISE for errors in moved], axis=-1))

    def overheads(self, constants: Array) -> Overheads:
        return replace(self.shipped, **dict(zip(_FREE, constants.round(3).tolist(), strict=True)))

    def log_errors(self, constants: Array, runs: NDArray[np.intp]) -> Array:
        """log(predicted / measured) by run and metric; NaN where there is nothing to compare."""
        overheads, chosen = self.overheads(constants), [self.benchmarks[run] for run in runs]
        predicted = np.array([astuple(benchmark.predict(overheads)) for benchmark in chosen])
        measured = np.array([astuple(benchmark.run.measured) for benchmark in chosen], dtype=float)
        return np.asarray(np.log(np.where(predicted > 0, predicted, np.nan) / measured))

    def solve(self, runs: NDArray[np.intp]) -> Array:
        from scipy.optimize import lsq_linear

        design = np.vstack([self.slopes[runs].reshape(-1, len(_FREE)), np.eye(len(_FREE))])
        constants = self.start
        tried: list[tuple[float, Array]] = []
        for _ in range(_ROUNDS + 1):
            errors = self.log_errors(constants, runs) if tried else self.first_errors[runs]
            residuals = np.concatenate([np.nan_to_num(errors / _NOISE).ravel(), (constants - self.start) / _SCALE])
            tried.append((residuals @ residuals, constants))
            bounds = (_LEAST - constants) / _SCALE, (_MOST - constants) / _SCALE
            step = lsq_linear(design, -residuals, bounds=bounds).x
            if abs(step).max() < _SETTLED:
                break
            constants = (constants + step * _SCALE).clip(_LEAST, _MOST)
        return min(tried, key=lambda attempt: attempt[0])[1]


def _mean_error(log_errors: Array) -> Means:
    known = [np.abs(np.expm1(column[~np.isnan(column)])) for column in log_errors.T]
    return Means(*(float(errors.mean()) if len(errors) else None for errors in known))
