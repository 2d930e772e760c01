"""Probing one device into one profile, which is saved before each case so that nothing measured is ever lost."""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from ..kernels.providers import TRITON
from ..kernels.settings import Settings
from ..roofline.operations import HostToDevice, Joint, Operation
from ..roofline.profiles.profile import Attempt, Device, Measurement, Profile, Run, Skip, SkipCause
from ..roofline.profiles.store import save_profile
from .harness import joint
from .harness.bench import Scale
from .harness.case import Case
from .harness.measure import Rig
from .harness.precompile import compile_threads, precompile
from .harness.progress import Progress
from .harness.ranks import Meeting, Rank
from .harness.worker import Worker, WorkerLostError
from .suite import cases_of, joint_cases_of
from .tuning.run import choose_tuning

BURST_CASE_SECONDS = 0.05  # with its operands and its check

_LOSSES_IN_A_ROW = 2  # after which a kernel's other shapes are not tried
_CASES_A_THREAD = 8  # in one request to compile, which must end within the deadline
_INTERRUPTED = "the last run ended during this case"


def new_profile(device: Device, probes: Sequence[str], quick: bool) -> Profile:
    profile = Profile(created=datetime.now(UTC), device=device, run=Run(quick=quick, probes=list(probes)))
    if device.other_processes:
        profile.warnings.append(
            f"{device.other_processes} other process(es) were using the card, so its figures may be low. "
            "Stop them (nvidia-smi lists them) and probe again."
        )
    return profile


def is_same_device(a: Device, b: Device) -> bool:
    return (a.name, a.uuid) == (b.name, b.uuid)


def run_probes(
    worker: Worker, profile: Profile, path: Path, rank: Rank | None = None, may_tune: bool = True
) -> Generator[Progress, None, None]:
    """Measure whatever `profile` still lacks. However this ends, `path` holds what was measured."""
    log = _Log(profile, path)
    run, fatal = log.run, log.run.attempt  # only a run that was killed outright leaves an attempt behind
    scale: Scale = "cpu" if profile.device.kind == "cpu" else "quick" if run.quick else "full"
    if fatal and not isinstance(fatal.op, Joint):
        log.record(Skip(op=fatal.op, impl=fatal.impl, cause="interrupted", reason=_INTERRUPTED))
    cases, together = (
        _missing(cases_of(run.probes, worker.bench, scale), profile),
        joint_cases_of(run.probes, rank, scale),
    )
    meeting = (
        Meeting(rank, worker.deadline) if rank and together and not (fatal and isinstance(fatal.op, Joint)) else None
    )
    try:
        log.save()
        if scale != "cpu":
            run.tuning = run.tuning or (yield from choose_tuning(worker, cases, may_tune))
            yield from _compile(worker, cases, run.tuning.settings)
        yield from _measure_alone(worker, log, cases)
        if rank and meeting:  # last, because a hung collective can take the cards down with it
            yield from _measure_together(worker, log, together, rank, meeting)
        else:
            log.give_up(
                together, joint.backend(worker.bench.device), "interrupted", "the last run ended in a collective"
            )
        run.finished = True
    finally:
        log.save()


class _Log:
    """A profile, and the file that keeps up with it."""

    def __init__(self, profile: Profile, path: Path) -> None:
        assert profile.run is not None
        self.profile, self.run, self._path = profile, profile.run, path
        self._started = time.monotonic() - self.run.seconds

    def save(self, attempt: Attempt | None = None) -> None:
        self.run.attempt, self.run.seconds = attempt, round(time.monotonic() - self._started, 1)
        save_profile(self.profile, self._path)

    def record(self, result: Measurement | Skip) -> None:
        if isinstance(result, Measurement):
            self.profile.measurements.append(result)
            return
        self.profile.skips.append(result)
        if result.cause == "wrong result":  # a burst that came out right does not redeem it
            rows = self.profile.measurements
            self.profile.measurements = [row for row in rows if (row.op, row.impl) != (result.op, result.impl)]

    def give_up(self, cases: Sequence[joint.JointCase], impl: str, cause: SkipCause, reason: str) -> None:
        settled = {row.op for row in self.profile.measurements} | {skip.op for skip in self.profile.skips}
        self.profile.skips += [
            Skip(op=case.op, impl=impl, cause=cause, reason=reason) for case in cases if case.op not in settled
        ]


def _compile(worker: Worker, cases: Sequence[Case], settings: Settings) -> Iterator[Progress]:
    ours = {case.op: case for case in cases if case.impl == TRITON and not case.foreseen_skip}
    jobs, batch = [(case, settings) for case in ours.values()], _CASES_A_THREAD * compile_threads()
    with suppress(WorkerLostError):  # the case at fault will show itself when it is measured
        for start in range(0, len(jobs), batch):
            yield Progress("compiling", 0)
            worker.ask(precompile, jobs[start : start + batch])


def _measure_alone(worker: Worker, log: _Log, cases: Sequence[Case]) -> Iterator[Progress]:
    total, done = sum(map(_expected_seconds, cases)), 0.0
    losses: Counter[tuple[str, ...]] = Counter()
    skips: dict[tuple[Operation, str], Skip] = {}
    last_loss: dict[tuple[str, ...], Skip] = {}
    for case in cases:
        yield Progress(f"{case.op.dtype} {case.op.name}, {case.timing}", done / total)
        done += _expected_seconds(case)
        if (case.op, case.impl) in skips:  # its burst was skipped
            continue
        result: Measurement | Skip
        if case.foreseen_skip:
            result = case.foreseen_skip
        elif losses[case.kernel] >= _LOSSES_IN_A_ROW:
            cause = last_loss[case.kernel].cause
            result = case.skip(cause, f"not tried after it {cause} at other shapes ({last_loss[case.kernel].reason})")
        else:
            try:
                result, losses[case.kernel] = _measure(worker, log, case), 0
            except WorkerLostError as lost:
                result = last_loss[case.kernel] = case.skip(lost.cause, lost.reason)
                losses[case.kernel] += 1
        log.record(result)
        if isinstance(result, Skip):
            skips[case.op, case.impl] = result


def _measure(worker: Worker, log: _Log, case: Case) -> Measurement | Skip:
    profile = log.profile
    log.save(Attempt(case.op, case.impl))
    result = worker.ask(Rig.measure, case, profile.device.pin_bandwidth, profile.tuned_settings)
    if isinstance(case.op, HostToDevice):  # an idle link reports a lower speed
        profile.device = replace(profile.device, **worker.ask(Rig.link_facts))
    return result


def _measure_together(
    worker: Worker, log: _Log, cases: Sequence[joint.JointCase], rank: Rank, meeting: Meeting
) -> Iterator[Progress]:
    """Always afresh, since resuming ranks may not agree on what is left. If one is lost, the rest are skips."""
    profile, impl = log.profile, joint.backend(worker.bench.device)
    profile.measurements = [row for row in profile.measurements if not isinstance(row.op, Joint)]
    profile.skips = [row for row in profile.skips if not isinstance(row.op, Joint)]
    log.save()
    yield Progress("waiting for the other ranks", 0)
    if absence := meeting.wait():
        log.give_up(cases, impl, "failed", f"lost touch with the other ranks ({absence})")
        return
    try:
        log.save(Attempt(cases[0].op, impl))
        worker.ask(joint.join, rank, worker.deadline)
        for index, case in enumerate(cases):
            yield Progress(case.op.name, index / len(cases))
            log.record(worker.ask(joint.measure_jointly, case))
            log.save(Attempt(case.op, impl))
        worker.ask(joint.leave)
    except WorkerLostError as lost:
        log.give_up(cases, impl, lost.cause, f"lost touch with the other ranks ({lost.reason})")


def _missing(cases: Sequence[Case], profile: Profile) -> list[Case]:
    measured = {(row.op, row.impl, row.timing) for row in profile.measurements}
    skipped = {(row.op, row.impl) for row in profile.skips}
    return [
        case
        for case in cases
        if (case.op, case.impl, case.timing) not in measured and (case.op, case.impl) not in skipped
    ]


def _expected_seconds(case: Case) -> float:
    return BURST_CASE_SECONDS + (case.sustained_seconds if case.timing == "sustained" else 0)
