"""Copying from pinned host memory to the card, which is how a narrow or old PCIe link shows."""

from collections.abc import Iterator
from functools import partial

import torch

from ..catalog.files import MIB
from ..roofline.operations import HostToDevice
from .harness.bench import Bench, Scale
from .harness.case import TORCH, Case, Trial

SIZES: dict[Scale, tuple[int, ...]] = {"full": (MIB, 16 * MIB, 256 * MIB), "quick": (256 * MIB,), "cpu": (MIB,)}


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for size in SIZES[scale]:
        op = HostToDevice("fp32", size)
        yield Case(op, TORCH, partial(prepare, op), unsupported="needs a GPU" if scale == "cpu" else None)


def prepare(op: HostToDevice, bench: Bench) -> Trial:
    original = bench.randn(op.bytes // 4, dtype=torch.float32)
    source = torch.empty(len(original), pin_memory=True).copy_(original)
    call = partial(torch.zeros_like(original).copy_, source, non_blocking=True)
    return Trial([call], lambda: (call(), original), tolerance=0, eager=True)
