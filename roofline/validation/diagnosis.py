"""Sets a measured server beside what its card should do, and finds its limit and the changes most worth making."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from ...catalog.overheads import Overheads
from ..engines.fits import NO_FIT
from ..forecast.replica import ReplicaModel
from ..schema.plan import Limit
from ..workload.workload import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, Workload
from .benchmark import Benchmark
from .faults import Evidence, Fault, Suspect
from .fit import distinct_loads
from .least_squares import LeastSquares

_MOST_RUNS = 16
_LOADS_TO_SEPARATE = 3
# A gain that is worth naming: of a setting, and of a measured cause, which must exceed a forecast's own error.
_WORTH_CHANGING, _BEYOND_ERROR = 1.1, 1.25
_WELL_SHORT_IN_SPEED, _WELL_SHORT_IN_CAPACITY = 1.5, 2.5
_TOO_FAST = 0.5  # of the time that a reply should take
_SHORT_CONTEXT = 128


class Cause(msgspec.Struct, frozen=True):
    """One part of a server's time: as the runs show it, and as it should be with the shipped overheads."""

    name: str
    case: str
    measured_ms: float
    expected_ms: float


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """The limit and the faults' gains are for requests of `input_len` and `output_len` tokens."""

    setup: str
    input_len: int
    output_len: int
    causes: list[Cause]  # none unless the runs differ enough to tell them apart
    limit: Limit  # on its throughput
    capacity: float  # requests a second
    faults: list[Fault]  # the most costly first
    is_short: bool  # whether it is well short of what the card should do
    is_too_fast: bool  # for the card that was named, so that something about the set-up must be wrong


class _Gain(NamedTuple):
    speed: float
    capacity: float

    @classmethod
    def of(cls, better: ReplicaModel, worse: ReplicaModel, workload: Workload) -> "_Gain":
        before, after = (each.estimate(workload).reply_seconds for each in (worse, better))
        return cls(before / after, better.speed_over(worse, workload))


def diagnose(
    benchmarks: Sequence[Benchmark], overheads: Overheads | None = None, workload: Workload | None = None
) -> Diagnosis:
    """The diagnosis of one deployment. `overheads` are those of a fit to these runs, if one has been made already."""
    last, runs = benchmarks[-1], _telling(benchmarks)
    deployment, calibration = last.deployment.with_settings(use_fit=NO_FIT), last.calibration
    shipped = deployment.engine.spec.overheads
    found = overheads or (_fitted(runs) if runs else shipped)
    workload = workload or _usual_requests(deployment.max_model_len if deployment.setup.stated_length else math.inf)
    deployment = replace(deployment, max_model_len=max(deployment.max_model_len, workload.longest))
    seen, separates = workload.observed, distinct_loads(runs) >= _LOADS_TO_SEPARATE
    preemptions = sum(each.run.preemptions for each in benchmarks)
    suspects = list(Evidence(deployment, found, separates, last.run.untuned, preemptions, seen).suspects())

    def mended(by: Sequence[Suspect]) -> ReplicaModel:
        settings = {name: value for each in by for name, value in each.settings.items()}
        constants = {name: getattr(shipped, name) for each in by for name in each.constants}
        return ReplicaModel(deployment.with_settings(**settings), calibration, replace(found, **constants))

    # One fault can hide another, so each is costed with all the others mended.
    actual, best = mended([]), mended(suspects)
    gains = [
        (one, _Gain.of(best, mended([each for each in suspects if each is not one]), workload)) for one in suspects
    ]
    faults = [_as_fault(*each) for each in sorted(gains, key=lambda each: -max(each[1])) if _is_real(*each)]
    expected = ReplicaModel(deployment, calibration, shipped)
    in_all, in_steps = _Gain.of(best, actual, workload), _Gain.of(expected, actual, workload)
    is_short = max(in_all.speed, *in_steps) >= _WELL_SHORT_IN_SPEED or in_all.capacity >= _WELL_SHORT_IN_CAPACITY
    is_queueing = bool(seen and seen.is_saturated)
    return Diagnosis(
        setup=f"{deployment.model.name} on {actual}, {deployment.engine.label}",
        input_len=round(workload.mean_input),
        output_len=round(workload.mean_output),
        causes=list(_causes(runs, actual, expected)) if separates else [],
        limit=actual.limit_on_the_batch(workload) if is_queueing else actual.limit_at_saturation(workload),
        capacity=actual.simulator.max_throughput_uncached(workload),
        faults=faults,
        is_short=is_short or is_queueing,
        is_too_fast=in_steps.speed < _TOO_FAST,
    )


def _telling(benchmarks: Sequence[Benchmark]) -> list[Benchmark]:
    """The runs that measure the server, thinned evenly if there are many."""
    sound = [each for each in benchmarks if not each.run.flaws and any(msgspec.structs.astuple(each.run.measured))]
    sound = [each for each in sound if not each.run.is_held_out] or sound
    return sound[:: math.ceil(len(sound) / _MOST_RUNS) or 1]


def _fitted(runs: Sequence[Benchmark]) -> Overheads:
    problem = LeastSquares(runs)
    return problem.overheads(problem.solve(problem.everything).values)


def _usual_requests(context: float) -> Workload:
    scale = min(1, context / (DEFAULT_INPUT_LEN + DEFAULT_OUTPUT_LEN))
    return Workload(
        input_len=max(1, int(scale * DEFAULT_INPUT_LEN)), output_len=max(1, int(scale * DEFAULT_OUTPUT_LEN))
    )


def _is_real(suspect: Suspect, gain: _Gain) -> bool:
    return suspect.is_proven or max(gain) >= (_WORTH_CHANGING if suspect.settings else _BEYOND_ERROR)


def _as_fault(suspect: Suspect, gain: _Gain) -> Fault:
    words = {name: getattr(suspect, name) for name in ("name", "evidence", "change", "flag")}
    return Fault(**words, speed_up=gain.speed, capacity_gain=gain.capacity)


def _causes(runs: Sequence[Benchmark], actual: ReplicaModel, expected: ReplicaModel) -> Iterator[Cause]:
    """Each cause at the hardest case that the runs held."""

    def step(name: str, case: str, batch: int, context: int, prompt: int = 0) -> Cause:
        chunks = [(prompt, 0)] if prompt else []
        return Cause(
            name, case, *(1e3 * each.step_model.seconds(batch, context, chunks) for each in (actual, expected))
        )

    loads = [each.run.workload for each in runs]
    batches = np.array([min(each.concurrency or 1, actual.most_running(each)) for each in loads])
    contexts = np.array([round(each.mean_input) for each in loads])
    yield step("weights", "a decode step for one user", 1, _SHORT_CONTEXT)
    if (most := int(batches.max())) > 1:
        yield step("batch", f"a decode step for {most:,} users", most, _SHORT_CONTEXT)
    batch, context = (
        int(each[np.argmax(batches * contexts * (contexts > _SHORT_CONTEXT))]) for each in (batches, contexts)
    )
    if context > _SHORT_CONTEXT:
        yield step("attention", f"a decode step for {batch:,} × {context:,} tokens of context", batch, context)
    prompt = min(int(contexts.max()), actual.memory.max_num_batched_tokens)
    yield step("prefill", f"a step with a prompt of {prompt:,} tokens", 0, 0, prompt)
    waits = (each.overheads.request_ms + each.overheads.delay_ms for each in (actual, expected))
    yield Cause("host", "taking in a request and passing it on", *waits)
