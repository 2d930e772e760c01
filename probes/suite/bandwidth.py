"""Memory bandwidth by size, and the bandwidth of the L2 cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...catalog.files import GIB, MIB
from ...kernels import bandwidth as kernels
from ...kernels.providers import TRITON
from ...roofline.operations import Copy, L2Read, Read, Triad, Write
from ..harness.awkward import suited
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Trial

Stream = Read | Write | Copy | Triad
Kernel = Callable[..., Tensor]

BUFFER_BYTES: dict[Scale, tuple[int, ...]] = {
    "full": (MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, GIB, 4 * GIB),
    "quick": (MIB, 16 * MIB, 256 * MIB, GIB, 4 * GIB),
    "cpu": (MIB, 8 * MIB, 64 * MIB),
}
_METERED_BYTES = GIB
_L2_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8)  # some cards keep a copy of each line in both halves of the cache
# How many buffers each operation takes, its kernel, and its reference.
_STREAMS: dict[type[Stream], tuple[int, Kernel, Kernel]] = {
    Read: (1, kernels.read, kernels.read_reference),
    Write: (1, kernels.write, kernels.write_reference),
    Copy: (2, kernels.copy, kernels.copy_reference),
    Triad: (3, kernels.triad, kernels.triad_reference),
}


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    for kind, (buffers, _, _) in _STREAMS.items():
        for size in BUFFER_BYTES[scale]:
            op = kind("fp32", buffers * size)
            case = Case(op, impl, partial(prepare, op, impl), too_large=bench.why_too_large(op.bytes + size))
            yield case
            if kind is Read and size == _METERED_BYTES:
                yield replace(case, timing="sustained", metered=True)
    if scale != "cpu":
        grain = MIB if bench.cache_bytes >= 16 * MIB else MIB // 16
        for share in _L2_SHARES:
            cached = L2Read("fp32", int(share * bench.cache_bytes) // grain * grain)
            yield Case(cached, TRITON, partial(prepare_l2, cached))


def awkward_cases(bench: Bench) -> Iterator[Case]:
    for kind, (buffers, _, _) in _STREAMS.items():
        for op in (kind("fp32", 4 * buffers * elements) for elements in suited(bench, [5003], [2**22 + 5])):
            yield Case(op, TRITON, partial(prepare, op, TRITON))


def prepare(op: Stream, impl: str, bench: Bench) -> Trial:
    buffers, kernel, reference = _STREAMS[type(op)]
    sets = bench.randn(bench.copies(op.bytes), buffers, op.bytes // buffers // 4, dtype=torch.float32)
    first, *others = sets[-1]
    return Trial.against(
        lambda: reference(first if type(op) is Read else torch.empty_like(first), *others),
        [partial(kernel if impl == TRITON else reference, *operands) for operands in sets],
        tolerance=1e-4,
        lap_bytes=sets.nbytes,
    )


def prepare_l2(op: L2Read, bench: Bench) -> Trial:
    source = bench.randn(op.bytes // 4, dtype=torch.float32)
    return Trial.against(partial(kernels.read_reference, source), [partial(kernels.read, source)], tolerance=1e-4)
