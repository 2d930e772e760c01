"""Compiling takes longer than measuring, so Triton kernels are compiled ahead, on all the host's cores."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import triton

from ...kernels.footprint import Footprint, footprint
from ...kernels.launch import rehearse
from ...kernels.settings import Settings, using
from .bench import Bench
from .case import Case
from .measure import Rig

Job = tuple[Case, Settings]

_MOST_THREADS = 16


def compile_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def precompile(rig: Rig, jobs: Sequence[Job]) -> None:
    """A kernel that fails here fails again when it is measured, and is recorded there."""
    stand_in = rig.bench.stand_in()
    with ThreadPoolExecutor(compile_threads()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for job in jobs:
            _kernels(job, stand_in)


def footprints(rig: Rig, jobs: Sequence[Job]) -> list[Footprint | None]:
    """What each job's kernels take of an SM. None where they do not compile."""
    precompile(rig, jobs)
    stand_in = rig.bench.stand_in()
    return [footprint(kernels) if (kernels := _kernels(job, stand_in)) else None for job in jobs]


def _kernels(job: Job, stand_in: Bench) -> list[Any]:
    case, settings = job
    with suppress(Exception), using(settings), rehearse(stand_in.chip) as rehearsal:
        case.prepare(stand_in).calls[0]()
        return rehearsal.kernels
    return []
