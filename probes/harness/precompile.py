"""Compiling takes longer than measuring, so every Triton kernel is compiled first, on all the host's cores."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import torch
import triton

from ...kernels.launch import rehearse
from ...kernels.providers import TRITON
from .bench import Bench
from .case import Case

_MOST_THREADS = 16


def precompile(cases: Iterable[Case], bench: Bench) -> None:
    """A kernel that fails here fails again when it is measured, and is recorded there."""
    if bench.device.type != "cuda":
        return
    ours = {case.op: case for case in cases if case.impl == TRITON and not case.unsupported}
    stand_in = replace(bench, device=torch.device("meta"))
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True), rehearse(bench.chip):
        for case in ours.values():
            with suppress(Exception):
                case.prepare(stand_in).calls[0]()
