"""Paged decode attention by batch and context, for several head layouts, with and without a sliding window."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from torch import Tensor

from ..catalog.dtypes import Dtype
from ..kernels.engines import plan_flashinfer_decode, why_missing
from ..kernels.formats import FP8
from ..kernels.paged_decode import PagedCache, paged_decode, paged_decode_reference
from ..kernels.providers import TRITON
from ..roofline.operations import DecodeAttention
from .harness.bench import Bench, Scale
from .harness.case import TORCH, Case, Trial, spread_over
from .paging import scattered_pages

FLASHINFER = "flashinfer fa2 paged"
PAGE = 16

# Query heads, KV heads and head size: Llama 3 8B, 70B split four ways, and 70B.
MAIN_LAYOUTS = ((32, 8, 128), (16, 2, 128), (64, 8, 128))
_OTHER_LAYOUTS = ((32, 32, 128), (8, 1, 128), (32, 8, 64), (16, 8, 256))
# Batch and context.
LOADS = tuple(load for load in product((1, 4, 16, 64, 256), (256, 1024, 4096, 32768)) if load != (256, 32768))
_FEW_LOADS = ((1, 1024), (1, 32768), (16, 256), (16, 4096), (64, 1024), (64, 4096), (256, 256), (256, 4096))
_CPU_LOADS = ((1, 256), (1, 2048), (8, 256), (8, 1024))
_WINDOWS = (128, 2048)
_METERED = DecodeAttention("bf16", 64, 4096, *MAIN_LAYOUTS[0])
_DTYPES: tuple[Dtype, ...] = ("bf16", "fp8")
_CHECKED_SEQUENCES = 3


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for op, impl in _grid(scale):
        if fits(op, bench):
            missing = why_missing("flashinfer") if impl == FLASHINFER else None
            yield Case(op, impl, partial(prepare, op, impl), unsupported=missing)
            if (op, impl) == (_METERED, TRITON):
                yield Case(op, impl, partial(prepare, op, impl), "sustained", metered=True)


def fits(op: DecodeAttention, bench: Bench) -> bool:
    """Every copy, with what lies outside the window, and at the 16 bits that FP8 values are first drawn in."""
    return bench.holds(bench.copies(op.traffic) * 4 * op.batch * op.context * op.kv_heads * op.head_dim)


def _grid(scale: Scale) -> Iterator[tuple[DecodeAttention, str]]:
    if scale == "cpu":
        yield from ((DecodeAttention("bf16", *load, 16, 8, 128), TORCH) for load in _CPU_LOADS)
    elif scale == "quick":
        for dtype, layout, load in product(_DTYPES, MAIN_LAYOUTS[:2], _FEW_LOADS):
            yield DecodeAttention(dtype, *load, *layout), TRITON
    else:
        for impl, dtype, layout, load in product((TRITON, FLASHINFER), _DTYPES, MAIN_LAYOUTS, LOADS):
            yield DecodeAttention(dtype, *load, *layout), impl
        for dtype, layout, load in product(_DTYPES, _OTHER_LAYOUTS, _FEW_LOADS[:-1]):
            yield DecodeAttention(dtype, *load, *layout), TRITON
        for dtype, window, batch in product(_DTYPES, _WINDOWS, (1, 16, 64)):
            yield DecodeAttention(dtype, batch, 4096, *MAIN_LAYOUTS[0], window), TRITON


def prepare(op: DecodeAttention, impl: str, bench: Bench) -> Trial:
    tables, lengths = scattered_pages(bench, op.batch, op.context, PAGE)
    copies = bench.copies(op.traffic)
    pool_shape = (tables.numel(), op.kv_heads, PAGE, op.head_dim)
    keys, values = (bench.randn(copies, *pool_shape).to(FP8 if op.dtype == "fp8" else bench.dtype) for _ in range(2))
    caches = [PagedCache(*pools, tables, lengths) for pools in zip(keys, values, strict=True)]
    q = bench.randn(op.batch, op.q_heads, op.head_dim)
    attend: Callable[[Tensor, PagedCache], Tensor]
    if impl == FLASHINFER:
        attend = plan_flashinfer_decode(q, caches[0], op.window)
    else:
        attend = partial(paged_decode if impl == TRITON else paged_decode_reference, window=op.window)

    def compare() -> tuple[Tensor, Tensor]:
        some = spread_over(op.batch, _CHECKED_SEQUENCES)
        their_cache = replace(caches[0], block_tables=tables[some], lengths=lengths[some])
        return attend(q, caches[0])[some], paged_decode_reference(q[some], their_cache, op.window)

    return Trial([partial(attend, q, cache) for cache in caches], compare)
