"""Probing one device into one profile, which is saved as it grows so that nothing measured is ever lost."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch
from msgspec.structs import replace

from ..catalog.errors import InputError
from ..roofline.operations import AllReduce, HostToDevice
from ..roofline.profile import Device, Measurement, Profile, Run, Skip
from ..roofline.store import save_profile
from .all_reduce import Rank, measure_all_reduce
from .harness.bench import Scale
from .harness.case import Case
from .harness.measure import Rig
from .harness.precompile import precompile
from .suite import ALL_REDUCE, cases_of

_SAVE_EVERY_SECONDS = 2
_BURST_CASE_SECONDS = 0.05  # with its operands and its check


@dataclass(frozen=True)
class Progress:
    doing: str
    share_done: float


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


def run_probes(rig: Rig, profile: Profile, path: Path, rank: Rank | None = None) -> Generator[Progress, None, None]:
    """Measure whatever `profile` still lacks. However this ends, `path` holds what was measured."""
    run = profile.run
    assert run is not None
    scale: Scale = "cpu" if profile.device.kind == "cpu" else "quick" if run.quick else "full"
    started, saved = time.monotonic() - run.seconds, time.monotonic()

    def save() -> None:
        run.seconds = round(time.monotonic() - started, 1)
        save_profile(profile, path)

    try:
        save()
        if rank and rank.world > 1 and ALL_REDUCE in run.probes:  # first, while the ranks are still in step
            yield Progress(ALL_REDUCE, 0)
            _all_reduce_into(profile, rig, scale, rank)
        for progress in _measure_into(profile, rig, _missing(cases_of(run.probes, rig.bench, scale), profile)):
            yield progress
            if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                save()
                saved = time.monotonic()
        run.finished = True
    finally:
        save()
    rig.release()


def _measure_into(profile: Profile, rig: Rig, cases: Sequence[Case]) -> Iterator[Progress]:
    yield Progress("compiling", 0)
    precompile(cases, rig.bench)
    total, done = sum(map(_expected_seconds, cases)), 0.0
    for case in cases:
        yield Progress(f"{case.op.dtype} {case.op.name}, {case.timing}", done / total)
        result = rig.measure(case, profile.device.pin_bandwidth)
        _record(profile, result)
        done += _expected_seconds(case)
        if isinstance(result, Skip) and result.cause == "failed":
            _require_working(rig.bench.device, result)
        if isinstance(case.op, HostToDevice) and profile.device.kind == "cuda":  # an idle link reports a lower speed
            facts = rig.sensors.facts()
            profile.device = replace(
                profile.device, **{name: facts[name] for name in ("pcie_generation", "pcie_width")}
            )


def _all_reduce_into(profile: Profile, rig: Rig, scale: Scale, rank: Rank) -> None:
    """Always afresh, since resuming ranks may not agree on what is left."""
    profile.measurements = [row for row in profile.measurements if not isinstance(row.op, AllReduce)]
    profile.skips = [row for row in profile.skips if not isinstance(row.op, AllReduce)]
    for result in measure_all_reduce(rig, scale, rank):
        _record(profile, result)


def _record(profile: Profile, result: Measurement | Skip) -> None:
    if isinstance(result, Measurement):
        profile.measurements.append(result)
    else:
        profile.skips.append(result)


def _missing(cases: Sequence[Case], profile: Profile) -> list[Case]:
    measured = {(row.op, row.impl, row.timing) for row in profile.measurements}
    skipped = {(row.op, row.impl) for row in profile.skips}
    return [
        case
        for case in cases
        if (case.op, case.impl, case.timing) not in measured and (case.op, case.impl) not in skipped
    ]


def _expected_seconds(case: Case) -> float:
    return _BURST_CASE_SECONDS + (case.sustained_seconds if case.timing == "sustained" else 0)


def _require_working(device: torch.device, failure: Skip) -> None:
    """After a bad memory access CUDA refuses all further work, and only a new process can go on."""
    try:
        torch.randn(1, device=device).item()
    except RuntimeError as error:
        raise InputError(
            f"{failure.impl} left CUDA unusable on {failure.op.name}. Run the command again with --resume to go on."
        ) from error
