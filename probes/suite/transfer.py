"""Copying between pinned host memory and the card, which is how a narrow or old PCIe link shows."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from ...catalog.files import MIB
from ...roofline.operations import DeviceToHost, HostToDevice
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Trial

SIZES: dict[Scale, tuple[int, ...]] = {"full": (MIB, 16 * MIB, 256 * MIB), "quick": (256 * MIB,), "cpu": (MIB,)}
_DIRECTIONS: tuple[type[HostToDevice | DeviceToHost], ...] = HostToDevice, DeviceToHost


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for kind, size in product(_DIRECTIONS, SIZES[scale]):
        op = kind("fp32", size)
        yield Case(op, TORCH, partial(prepare, op), unsupported="needs a GPU" if scale == "cpu" else None)


def prepare(op: HostToDevice | DeviceToHost, bench: Bench) -> Trial:
    original = bench.randn(op.bytes // 4, dtype=torch.float32)
    on_host = torch.empty(len(original), pin_memory=True) if original.is_cuda else torch.empty_like(original)
    if isinstance(op, HostToDevice):
        target, source = torch.zeros_like(original), on_host.copy_(original)
    else:
        target, source = on_host.zero_(), original
    call = partial(target.copy_, source, non_blocking=True)
    return Trial.against(lambda: original, [call], lambda copy: copy.to(bench.device), tolerance=0, eager=True)
