"""Fits an engine's overheads to the user's benchmarks, and tests the fit on runs that it did not see."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from ...catalog.errors import InputError
from ...catalog.files import check_writable
from ...catalog.overheads import Overheads
from ..arguments import checked
from ..engines.fit_store import FittedRun, Means, StoredFit, new_fit_path, save_fit
from ..engines.fits import subject_of
from ..engines.memory_budget import memory_budget
from ..engines.setup import Deployment
from .benchmark import Benchmark
from .least_squares import FITTED, Array, LeastSquares

_FOLDS = 5
_AS_A_WHOLE = "kernel_factor", "delay_ms"
_MOST_FAILED = 0.05  # of a run's requests
_SAME_TPOT = 0.03  # two errors within this are no different
_SERVER_SETTINGS = (
    "engine_version", "kv_pool_tokens", "kv_dtype", "memory_fraction", "max_model_len", "max_num_seqs",
    "max_num_batched_tokens", "state_ratio", "language_model_only", "link", "ecc", "p2p", "enforce_eager",
    "no_async_scheduling", "no_prefix_caching", "api_server_count", "stream_interval", "speculative", "draft_model",
    "draft_tokens",
)  # fmt: skip


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """Fitted overheads, with mean absolute relative errors. `error_left_out` is on runs that a fit did not see."""

    overheads: Overheads
    shipped: Overheads
    error_shipped: Means
    error_fitted: Means
    error_left_out: Means

    @property
    def generalises(self) -> bool:
        """Whether it forecasts the runs left out better than the shipped constants, without giving up TPOT for it."""
        shipped, left_out = np.array([astuple(self.error_shipped), astuple(self.error_left_out)], float)
        keeps_tpot = (self.error_left_out.tpot_ms or 0) <= (self.error_shipped.tpot_ms or 0) + _SAME_TPOT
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
    benchmarks = sound_runs(benchmarks)
    deployment = benchmarks[-1].deployment  # `bench` knows most about the server by its last run
    check_writable(path := new_fit_path(deployment.engine.name, subject := subject_of(deployment)))
    fit = fit_overheads(benchmarks)
    stored = StoredFit(
        engine=deployment.engine.name,
        engine_version=str(deployment.engine.version),
        created=datetime.now(UTC),
        subject=subject,
        run_count=len(benchmarks),
        runs=tuple(map(_as_stored, benchmarks)),
        constants={name: getattr(fit.overheads, name) for name in FITTED},
        settings=_settings(deployment) if benchmarks[-1].run.is_from_bench else {},
        generalises=fit.generalises,
        error_shipped=fit.error_shipped,
        error_left_out=fit.error_left_out,
    )
    save_fit(stored, path)
    return fit, path


def _settings(deployment: Deployment) -> dict[str, Any]:
    settings = {name: value for name in _SERVER_SETTINGS if (value := getattr(deployment.setup, name))}
    if memory_budget(deployment).has_slots:  # whose pool follows from the limits
        settings.pop("kv_pool_tokens", None)
    return settings | {"engine_version": str(deployment.engine.version)}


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


def sound_runs(benchmarks: Sequence[Benchmark]) -> list[Benchmark]:
    """The runs that measure their server. Raises InputError unless they can give a fit, and a fair test of it."""
    if len(by_deployment(benchmarks)) != 1:
        raise InputError("A fit is of one engine, card, model, precision and layout. Give the runs of one at a time.")
    sound = [each for each in benchmarks if not each.run.flaws]
    for run in (benchmark.run for benchmark in sound):
        if run.failed > _MOST_FAILED * (run.failed + (run.workload.requests or 0)):
            raise InputError(f"{run.failed:,} requests of {run.workload.name} failed. Leave that run out of the fit.")
    if distinct_loads([each for each in sound if not each.run.is_held_out]) < 2:
        raise InputError(
            "--fit needs sound runs of two different loads for each card, model and layout, so that the fit can be"
            f" cross-validated. Beside {benchmarks[0].run.workload.name}, add a run with another concurrency or other"
            " lengths."
        )
    return sound


def distinct_loads(benchmarks: Sequence[Benchmark]) -> int:
    return len(set(map(_load_key, benchmarks)))


def _load_key(benchmark: Benchmark) -> tuple[object, ...]:
    """A key that repeats of one benchmark share. A random dataset's mean lengths differ a little between runs."""
    load = benchmark.run.workload
    return load.concurrency, load.rate, *(round(4 * math.log2(mean)) for mean in (load.mean_input, load.mean_output))


def fit_overheads(benchmarks: Sequence[Benchmark]) -> Fit:
    """The fit of every cause or, if the runs are too few to bear that out, of the server's speed as a whole."""
    full = _cross_validated(benchmarks, FITTED)
    if full.generalises:
        return full
    simple = _cross_validated(benchmarks, _AS_A_WHOLE)
    return simple if simple.generalises else full


def _cross_validated(benchmarks: Sequence[Benchmark], free: Sequence[str]) -> Fit:
    """Each run is forecast by a fit that was made without it. For a run that is held out, that is the final fit."""
    problem, held_out = LeastSquares(benchmarks, free), np.array([each.run.is_held_out for each in benchmarks])
    solution = problem.solve(~held_out)
    fitted = problem.times(solution.values, problem.everything)
    loads = list(dict.fromkeys(map(_load_key, benchmarks)))  # repeats share a fold, or they would test each other
    folds = np.array([loads.index(_load_key(benchmark)) % _FOLDS for benchmark in benchmarks])
    left_out = fitted.copy()
    for own in ((folds == fold) & ~held_out for fold in set(folds[~held_out])):
        left_out[own] = problem.times(problem.refined(solution, ~own & ~held_out).values, own)[own]
    return Fit(
        overheads=problem.overheads(solution.values),
        shipped=benchmarks[0].deployment.engine.spec.overheads,
        error_shipped=_mean_error(problem.times(problem.start, problem.everything), problem.amplified),
        error_fitted=_mean_error(fitted[~held_out], problem.amplified[~held_out]),
        error_left_out=_mean_error(left_out, problem.amplified),
    )


def _mean_error(times: Array, amplified: Array) -> Means:
    """A run near saturation must not decide alone, so it weighs less, and counts as at most 100% wrong."""
    errors, weights = np.nan_to_num(abs(times ** [1, 1, -1] - 1)).clip(max=1), ~np.isnan(times) / amplified
    columns = zip(errors.T, weights.T, strict=True)
    return Means(*(float(np.average(each, weights=weight)) if weight.any() else None for each, weight in columns))
