"""Decode with latent attention, in DeepSeek-V3's shape: all its heads on one card, and an eighth of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from torch import Tensor

from ..kernels.mla_decode import LatentCache, mla_decode, mla_decode_reference
from ..kernels.providers import TRITON
from ..roofline.operations import MlaDecode
from .harness.bench import Bench, Scale
from .harness.case import TORCH, Case, Trial, spread_over
from .paging import scattered_pages

_PAGE = 64
_LATENT_DIM, _ROPE_DIM = 512, 64
# Batches, contexts and query heads.
GRIDS: dict[Scale, tuple[tuple[int, ...], ...]] = {
    "full": ((1, 16, 128), (1024, 4096, 16384), (16, 128)),
    "quick": ((1, 128), (1024, 4096), (16,)),
    "cpu": ((1, 4), (256, 1024), (16,)),
}
_CHECKED_SEQUENCES = 3


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    for batch, context, heads in product(*GRIDS[scale]):
        op = MlaDecode("bf16", batch, context, heads, _LATENT_DIM, _ROPE_DIM)
        if bench.holds(op.traffic):
            yield Case(op, impl, partial(prepare, op, impl))


def prepare(op: MlaDecode, impl: str, bench: Bench) -> Trial:
    width = op.latent_dim + op.rope_dim
    tables, lengths = scattered_pages(bench, op.batch, op.context, _PAGE)
    pools = bench.randn(bench.copies(op.traffic), tables.numel(), _PAGE, width)
    caches = [LatentCache(pool, tables, lengths, op.latent_dim) for pool in pools]
    q, scale = bench.randn(op.batch, op.q_heads, width), width**-0.5
    attend = mla_decode if impl == TRITON else mla_decode_reference

    def compare() -> tuple[Tensor, Tensor]:
        some = spread_over(op.batch, _CHECKED_SEQUENCES)
        their_cache = replace(caches[0], block_tables=tables[some], lengths=lengths[some])
        return attend(q, caches[0], scale)[some], mla_decode_reference(q[some], their_cache, scale)

    return Trial([partial(attend, q, cache, scale) for cache in caches], compare)
