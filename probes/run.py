"""Probing one device into one profile, which is saved before each case so that nothing measured is ever lost."""

import time
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from ..roofline.operations import HostToDevice, Joint, Operation
from ..roofline.profiles.profile import FAILURES, Attempt, Device, Measurement, Profile, Run, Skip, SkipCause
from ..roofline.profiles.store import save_profile
from .harness import joint
from .harness.bench import Scale
from .harness.builds import BuildNotices
from .harness.case import Case
from .harness.measure import Rig
from .harness.precompile import compile_ahead
from .harness.progress import Progress
from .harness.ranks import Meeting, Rank
from .harness.worker import Worker, WorkerLostError
from .suite import cases_of, joint_cases_of
from .tuning.run import choose_tuning

BURST_CASE_SECONDS = 0.05  # with its operands and its check

_MOST_FAILURES_IN_A_ROW = 2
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
    draft = _Draft(profile, path)
    run, fatal = draft.run, draft.run.attempt  # only a run that was killed outright leaves an attempt behind
    scale: Scale = "cpu" if profile.device.kind == "cpu" else "quick" if run.quick else "full"
    if fatal and not isinstance(fatal.op, Joint):
        draft.record(Skip(op=fatal.op, impl=fatal.impl, cause="interrupted", reason=_INTERRUPTED))
    cases, together = (
        _missing(cases_of(run.probes, worker.bench, scale), profile),
        joint_cases_of(run.probes, rank, scale),
    )
    meeting = (
        Meeting(rank, worker.deadline) if rank and together and not (fatal and isinstance(fatal.op, Joint)) else None
    )
    try:
        draft.save()
        if scale != "cpu":
            run.tuning = run.tuning or (yield from choose_tuning(worker, cases, may_tune))
            yield from compile_ahead(worker, cases, run.tuning.settings)
        yield from _measure_alone(worker, draft, cases)
        if rank and meeting:  # last, because a hung collective can take the cards down with it
            yield from _measure_together(worker, draft, together, rank, meeting)
        else:
            draft.give_up(
                together, joint.backend(worker.bench.device), "interrupted", "the last run ended in a collective"
            )
        run.finished = True
    finally:
        draft.save()


class _Draft:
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


def _measure_alone(worker: Worker, draft: _Draft, cases: Sequence[Case]) -> Iterator[Progress]:
    total, done = sum(map(_expected_seconds, cases)), 0.0
    failures, notices = _FailuresInARow(), BuildNotices(case.build for case in cases if not case.foreseen_skip)
    skipped: set[tuple[Operation, str]] = set()
    yield Progress("measuring", 0, notices.overview())
    for case in cases:
        share, done = done / total, done + _expected_seconds(case)
        if (case.op, case.impl) in skipped:  # its burst was
            continue
        result: Measurement | Skip | None = case.foreseen_skip or failures.reason_to_give_up(case)
        if result is None:
            yield Progress(f"{case.op.dtype} {case.op.name}, {case.timing}", share, notices.before(case.build))
            try:
                result = _measure(worker, draft, case)
            except WorkerLostError as lost:
                result = case.skip(lost.cause, lost.reason)
                worker.log.write(f"{case.label} {lost.cause} at {case.op}: {lost.reason}")
            failures.count(case, result)
        draft.record(result)
        if isinstance(result, Skip):
            skipped.add((case.op, case.impl))


class _FailuresInARow:
    """Gives up on a kernel that keeps losing its worker, and on a library's provider that keeps failing in any way.

    One of our own kernels fails in a moment, and often only at some shapes. A library would repeat a long build.
    """

    def __init__(self) -> None:
        self._skips: dict[Hashable, list[Skip]] = defaultdict(list)

    def count(self, case: Case, result: Measurement | Skip) -> None:
        if isinstance(result, Skip) and result.cause in (FAILURES if case.build else ("crashed", "hung")):
            self._of(case).append(result)
        else:
            self._of(case).clear()

    def reason_to_give_up(self, case: Case) -> Skip | None:
        if len(skips := self._of(case)) < _MOST_FAILURES_IN_A_ROW:
            return None
        return case.skip(skips[-1].cause, f"not tried after it {skips[-1].cause} at other shapes ({skips[-1].reason})")

    def _of(self, case: Case) -> list[Skip]:
        return self._skips[case.impl if case.build else case.kernel]


def _measure(worker: Worker, draft: _Draft, case: Case) -> Measurement | Skip:
    profile = draft.profile
    draft.save(Attempt(case.op, case.impl))
    result = worker.ask(Rig.measure, case, profile.device.pin_bandwidth, profile.tuned_settings)
    if isinstance(case.op, HostToDevice):  # an idle link reports a lower speed
        profile.device = replace(profile.device, **worker.ask(Rig.link_facts))
    return result


def _measure_together(
    worker: Worker, draft: _Draft, cases: Sequence[joint.JointCase], rank: Rank, meeting: Meeting
) -> Iterator[Progress]:
    """Always afresh, since resuming ranks may not agree on what is left. If one is lost, the rest are skips."""
    profile, impl = draft.profile, joint.backend(worker.bench.device)
    profile.measurements = [row for row in profile.measurements if not isinstance(row.op, Joint)]
    profile.skips = [row for row in profile.skips if not isinstance(row.op, Joint)]
    draft.save()
    yield Progress("waiting for the other ranks", 0)
    if absence := meeting.wait():
        draft.give_up(cases, impl, "failed", f"lost touch with the other ranks ({absence})")
        return
    try:
        draft.save(Attempt(cases[0].op, impl))
        worker.ask(joint.join, rank, worker.deadline)
        for index, case in enumerate(cases):
            yield Progress(case.op.name, index / len(cases))
            draft.record(worker.ask(joint.measure_jointly, case))
            draft.save(Attempt(case.op, impl))
        worker.ask(joint.leave)
    except WorkerLostError as lost:
        draft.give_up(cases, impl, lost.cause, f"lost touch with the other ranks ({lost.reason})")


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
