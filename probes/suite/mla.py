"""Decode with latent attention, in DeepSeek-V3's shape: all its heads on one card, and an eighth of them."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from ...kernels.attention_providers import MLA_DECODERS, Attend
from ...kernels.mla_decode import LatentCache, mla_decode_reference
from ...kernels.providers import TRITON
from ...roofline.operations import MlaDecode
from ..harness.awkward import suited, why_no_attention
from ..harness.bench import Bench, Scale
from ..harness.builds import Build
from ..harness.case import TORCH, Case, Trial
from ..harness.paging import scattered_pages

_PAGE = 64
_LATENT_DIM, _ROPE_DIM = 512, 64
# Batches, contexts and query heads.
GRIDS: dict[Scale, tuple[tuple[int, ...], ...]] = {
    "full": ((1, 16, 128), (1024, 4096, 16384), (16, 128)),
    "quick": ((1, 128), (1024, 4096), (16,)),
    "cpu": ((1, 4), (256, 1024), (16,)),
}


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impls = {"cpu": [TORCH], "quick": [TRITON], "full": list(MLA_DECODERS)}[scale]
    for impl, (batch, context, heads) in product(impls, product(*GRIDS[scale])):
        op = MlaDecode("bf16", batch, context, heads, _LATENT_DIM, _ROPE_DIM)
        yield Case(
            op,
            impl,
            partial(prepare, op, impl),
            unsupported=None if impl == TORCH else MLA_DECODERS[impl].why_unsupported(bench.chip.arch),
            too_large=bench.why_too_large(op.traffic),
            method=2 if impl == TRITON else 1,  # the first let each call start before the last had ended
            build=_build(impl),
        )


def awkward_cases(bench: Bench) -> Iterator[Case]:
    loads = suited(bench, [(3, 70, 20)], [(5, 4097, 16), (33, 700, 128)])
    for (impl, provider), load in product(MLA_DECODERS.items(), loads):
        op = MlaDecode("bf16", *load, _LATENT_DIM, _ROPE_DIM)
        unsupported = why_no_attention(provider, bench)
        yield Case(op, impl, partial(prepare, op, impl, ragged=True), unsupported=unsupported, build=_build(impl))


def _build(impl: str) -> Build | None:
    provider = MLA_DECODERS.get(impl)
    return Build(provider.library, impl) if provider and provider.library else None


def prepare(op: MlaDecode, impl: str, bench: Bench, ragged: bool = False) -> Trial:
    width = op.latent_dim + op.rope_dim
    tables, lengths = scattered_pages(bench, op.batch, op.context, _PAGE, ragged)
    pools = bench.randn(bench.copies(2 * op.batch * op.context * width), tables.numel(), _PAGE, width)
    caches = [LatentCache(pool, tables, lengths, op.latent_dim) for pool in pools]
    q, scale = bench.randn(op.batch, op.q_heads, width), width**-0.5
    reference = partial(mla_decode_reference, scale=scale)
    attend: Attend = reference if impl == TORCH else MLA_DECODERS[impl].plan(q, caches[0], scale)
    calls = [partial(attend, q, cache) for cache in caches]
    return Trial.against(partial(reference, q, caches[-1]), calls, lap_bytes=pools.nbytes)
