"""What it costs to run a kernel that does next to nothing."""

from collections.abc import Iterator
from functools import partial

import torch

from ...kernels.bandwidth import touch, touch_reference
from ...kernels.providers import TRITON
from ...roofline.operations import Launch
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Trial


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    eager, graph = Launch("fp32", "eager"), Launch("fp32", "graph")
    for op, impl in [(eager, TORCH)] if scale == "cpu" else [(graph, TRITON), (eager, TRITON), (eager, TORCH)]:
        yield Case(op, impl, partial(prepare, op, impl))


def awkward_cases(bench: Bench) -> Iterator[Case]:
    yield Case(Launch("fp32"), TRITON, partial(prepare, Launch("fp32"), TRITON))


def prepare(op: Launch, impl: str, bench: Bench) -> Trial:
    flag = torch.zeros(1, device=bench.device)
    call = partial(touch if impl == TRITON else touch_reference, flag)
    return Trial.against(lambda: torch.ones_like(flag), [call] * 256, eager=op.mode == "eager")
