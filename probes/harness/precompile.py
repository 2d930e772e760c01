"""Compiling takes longer than measuring, so Triton kernels are compiled ahead, on all the host's cores."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

import triton

from ...kernels.footprint import Footprint, footprint
from ...kernels.launch import rehearse
from ...kernels.providers import TRITON
from ...kernels.settings import Settings, using
from .bench import Bench
from .case import Case
from .measure import Rig
from .progress import Progress
from .worker import Worker, WorkerLostError

Job = tuple[Case, Settings]

_MOST_THREADS = 16
_CASES_A_THREAD = 8  # in one request to compile, which must end within the deadline


def compile_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def compile_ahead(worker: Worker, cases: Sequence[Case], settings: Settings) -> Iterator[Progress]:
    """Has the worker compile our own kernels for `cases`."""
    ours = {(case.op, case.impl): case for case in cases if case.impl.startswith(TRITON) and not case.foreseen_skip}
    jobs, batch = [(case, settings) for case in ours.values()], _CASES_A_THREAD * compile_threads()
    with suppress(WorkerLostError):  # the case at fault will show itself when it is measured
        for start in range(0, len(jobs), batch):
            yield Progress("compiling", 0)
            worker.ask(precompile, jobs[start : start + batch])


def precompile(rig: Rig, jobs: Sequence[Job]) -> None:
    """A kernel that fails here fails again when it is measured, and is recorded there."""
    stand_in = rig.bench.stand_in()
    with ThreadPoolExecutor(compile_threads()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for job in jobs:
            _kernels(job, stand_in)


def footprints(rig: Rig, cases: Sequence[Case], candidates: Sequence[Settings]) -> list[Footprint | None]:
    """For each candidate, the most that any case's kernels take of an SM. None where one does not compile."""
    precompile(rig, [(case, settings) for settings in candidates for case in cases])
    stand_in = rig.bench.stand_in()
    compiled = ([_kernels((case, settings), stand_in) for case in cases] for settings in candidates)
    return [footprint(chain(*kernels)) if all(kernels) else None for kernels in compiled]


def _kernels(job: Job, stand_in: Bench) -> list[Any]:
    case, settings = job
    with suppress(Exception), using(settings), rehearse(stand_in.chip) as rehearsal:
        case.prepare(stand_in).calls[0]()
        return rehearsal.kernels
    return []
