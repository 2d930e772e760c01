"""Paged decode attention by batch and context, for several head layouts, with a sliding window, and for drafts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from ...catalog.dtypes import Dtype
from ...kernels.attention_providers import DECODERS, Attend
from ...kernels.formats import FP8
from ...kernels.paged_decode import PagedCache, paged_decode_reference
from ...kernels.providers import TRITON
from ...roofline.operations import DecodeAttention
from ..harness.awkward import suited, why_no_attention
from ..harness.bench import Bench, Scale
from ..harness.builds import Build
from ..harness.case import TORCH, Case, Trial
from ..harness.paging import pages_held, scattered_pages

PAGE = 16

# Query heads, KV heads and head size: Llama 3 8B, 70B split four ways, and 70B.
MAIN_LAYOUTS = ((32, 8, 128), (16, 2, 128), (64, 8, 128))
_OTHER_LAYOUTS = ((32, 32, 128), (8, 1, 128), (32, 8, 64), (16, 8, 256))
# Batch and context.
LOADS = tuple(load for load in product((1, 4, 16, 64, 256), (256, 1024, 4096, 32768)) if load != (256, 32768))
_FEW_LOADS = ((1, 1024), (1, 32768), (16, 256), (16, 4096), (64, 1024), (64, 4096), (256, 256), (256, 4096))
_CPU_LOADS = ((1, 256), (1, 2048), (8, 256), (8, 1024))
_WINDOWS = (128, 2048)
_QUERIES = (4, 8)  # three and seven drafted tokens
_DRAFTING_LOADS = ((1, 4096), (16, 1024), (16, 4096), (64, 4096))
_METERED = DecodeAttention("bf16", 64, 4096, *MAIN_LAYOUTS[0])
_DTYPES: tuple[Dtype, ...] = ("bf16", "fp8")
# Batch, context, query heads, KV heads, head size and window. FlashInfer builds for each layout, so it gets one.
_AWKWARD: tuple[list[tuple[int, int, int, int, int, int | None]], ...] = (
    [(3, 150, 5, 1, 128, None), (2, 97, 2, 2, 64, 50)],
    [(5, 9001, 28, 4, 128, None), (70, 1025, 16, 8, 256, None)],
)
_AWKWARD_FOR_ENGINES = (5, 4097, *MAIN_LAYOUTS[0], None)


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for op, impl in _grid(scale):
        unsupported = None if impl == TORCH else DECODERS[impl].why_unsupported(bench.chip.arch)
        case = Case(
            op,
            impl,
            partial(prepare, op, impl),
            unsupported=unsupported,
            too_large=why_too_large(op, bench),
            build=_build(op, impl),
        )
        yield case
        if (op, impl) == (_METERED, TRITON):
            yield replace(case, timing="sustained", metered=True)


def awkward_cases(bench: Bench) -> Iterator[Case]:
    for (impl, provider), dtype in product(DECODERS.items(), _DTYPES):
        for shape in [_AWKWARD_FOR_ENGINES] if provider.library else suited(bench, *_AWKWARD):
            op, unsupported = DecodeAttention(dtype, *shape), why_no_attention(provider, bench)
            yield Case(
                op, impl, partial(prepare, op, impl, ragged=True), unsupported=unsupported, build=_build(op, impl)
            )
    drafts, unsupported = (
        DecodeAttention("bf16", 3, 131, 6, 2, 64, queries=3),
        why_no_attention(DECODERS[TRITON], bench),
    )
    yield Case(drafts, TRITON, partial(prepare, drafts, TRITON), unsupported=unsupported)


def why_too_large(op: DecodeAttention, bench: Bench) -> str | None:
    """Counts every copy, at the 16 bits that FP8 values are first drawn in."""
    tokens = op.batch * PAGE * pages_held(op.context, PAGE, op.window)
    return bench.why_too_large(bench.copies(op.cold_bytes) * 4 * tokens * op.kv_heads * op.head_dim)


def _build(op: DecodeAttention, impl: str) -> Build | None:
    provider = DECODERS.get(impl)
    if not (provider and provider.library):
        return None
    group = op.q_heads // op.kv_heads if provider.builds_for_each_group else None
    return Build(provider.library, impl, (op.dtype, op.head_dim, group))


def _grid(scale: Scale) -> Iterator[tuple[DecodeAttention, str]]:
    if scale == "cpu":
        yield from ((DecodeAttention("bf16", *load, 16, 8, 128), TORCH) for load in _CPU_LOADS)
        yield DecodeAttention("bf16", *_CPU_LOADS[-1], 16, 8, 128, queries=_QUERIES[0]), TORCH
    elif scale == "quick":
        for dtype, layout, load in product(_DTYPES, MAIN_LAYOUTS[:2], _FEW_LOADS):
            yield DecodeAttention(dtype, *load, *layout), TRITON
    else:
        for impl, dtype, layout, load in product(DECODERS, _DTYPES, MAIN_LAYOUTS, LOADS):
            yield DecodeAttention(dtype, *load, *layout), impl
        for dtype, layout, load in product(_DTYPES, _OTHER_LAYOUTS, _FEW_LOADS[:-1]):
            yield DecodeAttention(dtype, *load, *layout), TRITON
        for dtype, window, batch in product(_DTYPES, _WINDOWS, (1, 16, 64)):
            yield DecodeAttention(dtype, batch, 4096, *MAIN_LAYOUTS[0], window), TRITON
        for dtype, queries, load in product(_DTYPES, _QUERIES, _DRAFTING_LOADS):
            yield DecodeAttention(dtype, *load, *MAIN_LAYOUTS[0], queries=queries), TRITON


def prepare(op: DecodeAttention, impl: str, bench: Bench, ragged: bool = False) -> Trial:
    tables, lengths = scattered_pages(bench, op.batch, op.context, PAGE, ragged, op.window)
    copies, is_fp8, provider = bench.copies(op.cold_bytes), op.dtype == "fp8", DECODERS.get(impl)
    pool_shape = (op.batch * pages_held(op.context, PAGE, op.window), op.kv_heads, PAGE, op.head_dim)
    keys, values = (bench.randn(copies, *pool_shape).to(FP8 if is_fp8 else bench.dtype) for _ in range(2))
    caches = [PagedCache(*pools, tables, lengths) for pools in zip(keys, values, strict=True)]
    q = bench.randn(op.batch, op.q_heads * op.queries, op.head_dim)
    if is_fp8 and provider and provider.fp8_queries:
        q = q.to(FP8)
    reference = partial(paged_decode_reference, window=op.window, queries=op.queries)
    attend: Attend = provider.plan(q, caches[0], op.window) if provider else reference
    if provider and op.queries > 1:  # only our own kernel is given drafts
        attend = partial(attend, queries=op.queries)  # type: ignore[call-arg]
    return Trial.against(
        partial(reference, q, caches[-1]),
        [partial(attend, q, cache) for cache in caches],
        tolerance=0.15 if is_fp8 and provider and provider.fp8_math else 0.02,
        lap_bytes=copies * op.cold_bytes,
    )
