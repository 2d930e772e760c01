"""Does roofcast work on this device? Each kernel's answer, a tiny probe and a tiny replay, as one report."""

import platform
from collections.abc import Generator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import distributions
from typing import Literal

import msgspec
import torch

from ..catalog.models import load_model
from ..kernels.settings import Settings, using
from ..roofline.operations import Operation
from ..roofline.profiles.profile import FAILURES, Device, Measurement, Skip, SkipCause
from . import suite
from .harness.bench import Bench
from .harness.builds import BuildNotices
from .harness.case import Case, Trial
from .harness.measure import Rig, wrong_result
from .harness.precompile import compile_ahead
from .harness.progress import Progress
from .harness.worker import Worker, WorkerLostError
from .replay.run import tiny_replay
from .tuning.cache import load_cache

# Without a card, Triton's kernels run in its interpreter.
CPU_ENVIRONMENT = {"TRITON_INTERPRET": "1"}

_REPLAYED = ("Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B")  # the shapes of their layers, shrunk: dense, and with experts
_LIBRARIES = ("flashinfer-python", "humming-kernels", "numpy", "nvidia-ml-py", "torch", "triton")


class Check(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    stage: Literal["kernel", "probe", "replay"]
    subject: str
    outcome: Literal["right"] | SkipCause
    op: Operation | None = None
    error: float | None = None  # from the reference
    seconds: float | None = None
    reason: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong result", *FAILURES)


class SelftestReport(msgspec.Struct, frozen=True, kw_only=True):
    """It holds no host name or UUID, so it can be attached to a public bug report."""

    passed: bool
    created: datetime
    device: Device
    software: dict[str, str]
    settings: Settings  # tuned ones, which are what a probe would launch
    checks: list[Check]


def selftest(worker: Worker) -> Generator[Progress, None, SelftestReport]:
    cache = load_cache(worker.device)
    settings = cache.tuning.settings if cache else {}
    awkward, tiny = suite.awkward_cases(worker.bench), _tiny_probe(worker.bench)
    if not worker.bench.is_cpu:
        yield from compile_ahead(worker, [*awkward, *tiny], settings)
    steps = [(partial(_check_kernel, case), None if case.foreseen_skip else case.build) for case in awkward]
    steps += [(partial(_check_probe, case), None) for case in tiny]
    steps += [(partial(_check_replay, name), None) for name in _REPLAYED]
    checks, notices = [], BuildNotices(build for _, build in steps)
    yield Progress("checking", 0, notices.overview())
    for done, (step, build) in enumerate(steps):
        yield Progress("checking", done / len(steps), notices.before(build))
        checks.append(step(worker, settings))
    installed = {package.name.casefold().replace("_", "-"): package.version for package in distributions()}
    return SelftestReport(
        passed=not any(check.is_fault for check in checks),
        created=datetime.now(UTC),
        device=msgspec.structs.replace(worker.device, host=None, uuid=None),
        software={
            "python": platform.python_version(),
            "system": platform.platform(),
            **{name: installed[name] for name in _LIBRARIES if name in installed},
        },
        settings=settings,
        checks=checks,
    )


def _tiny_probe(bench: Bench) -> list[Case]:
    """Each operation's smallest case, through the timer."""
    cases = suite.cases_of(suite.NAMES, bench, "cpu" if bench.device.type == "cpu" else "quick")
    runnable = sorted((case for case in cases if not case.foreseen_skip), key=lambda case: -case.op.traffic)
    return list({case.op.name: case for case in runnable if case.timing == "burst"}.values())


def _check_kernel(case: Case, worker: Worker, settings: Settings) -> Check:
    try:
        result = case.foreseen_skip or worker.ask(error_of_kernel, case, settings)
    except WorkerLostError as lost:
        result = case.skip(lost.cause, lost.reason)
    if isinstance(result, Skip):
        return Check(stage="kernel", subject=case.label, op=case.op, outcome=result.cause, reason=result.reason)
    return Check(stage="kernel", subject=case.label, op=case.op, outcome="right", error=round(result, 5))


def _check_probe(case: Case, worker: Worker, settings: Settings) -> Check:
    try:
        result = worker.ask(Rig.measure, case, worker.device.pin_bandwidth, settings)
    except WorkerLostError as lost:
        result = case.skip(lost.cause, lost.reason)
    if isinstance(result, Measurement):
        return Check(stage="probe", subject=case.label, op=case.op, outcome="right", seconds=result.seconds)
    return Check(stage="probe", subject=case.label, op=case.op, outcome=result.cause, reason=result.reason)


def _check_replay(name: str, worker: Worker, settings: Settings) -> Check:
    subject = f"a tiny {name}"
    try:
        error, seconds = worker.ask(_replay, name, settings)
    except WorkerLostError as lost:
        return Check(stage="replay", subject=subject, outcome=lost.cause, reason=lost.reason)
    if seconds is None:
        return Check(stage="replay", subject=subject, outcome="wrong result", reason=f"logits are off by {error:.1%}")
    return Check(stage="replay", subject=subject, outcome="right", error=round(error, 5), seconds=seconds)


def error_of_kernel(rig: Rig, case: Case, settings: Settings) -> float | Skip:
    def check(trial: Trial) -> float | Skip:
        error = trial.error()
        return wrong_result(case, error, trial.tolerance) or error

    dtype = torch.float16 if rig.bench.device.type == "cpu" else rig.bench.dtype  # the interpreter has no BF16
    with using(settings):
        return replace(rig, bench=replace(rig.bench, cache_bytes=0, dtype=dtype)).attempt(case, check)


def _replay(rig: Rig, name: str, settings: Settings) -> tuple[float, float | None]:
    rig.release()
    with using(settings):
        return tiny_replay(load_model(name), rig)
