"""Decode with multi-head latent attention: every head reads the same cached vector, as key and as value."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor, stack

from .launch import Chip, await_inputs, chip_of, launch
from .settings import band, tuned
from .split_kv import LOG2_E, Partials, count_splits, softmax_step, split_range, store_partial


@dataclass(frozen=True)
class LatentCache:
    pool: Tensor  # [pages, page size, latent_dim + rope_dim]
    block_tables: Tensor  # int32 [batch, pages a sequence]
    lengths: Tensor  # int32 [batch]
    latent_dim: int


@dataclass(frozen=True)
class Config:
    heads: int  # a program
    block: int  # tokens a step
    warps: int
    stages: int
    per_sm: int  # sequences are split until each SM has about this many programs


# For a few heads, and for many.
_HOPPER_CONFIGS = (Config(16, 64, 8, 5, 1), Config(64, 64, 8, 3, 1))
_BLACKWELL_CONFIGS = (Config(16, 64, 8, 5, 1), Config(64, 32, 8, 3, 1))  # Triton 3.6 cannot fit 64 x 64 there
_SMALL_SHARED_CONFIG = Config(16, 32, 4, 3, 1)
_MANY_HEADS = 64
_SHORTEST_SPLIT = 128
_LADDERS = {
    "heads": (16, 32, 64),
    "block": (16, 32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5, 6),
    "per_sm": (1, 2, 3, 4),
}


def choose_config(heads: int, chip: Chip) -> Config:
    if not chip.has_large_shared:
        return _SMALL_SHARED_CONFIG
    return (_HOPPER_CONFIGS if chip.arch == 90 else _BLACKWELL_CONFIGS)[heads >= _MANY_HEADS]


def mla_decode(q: Tensor, cache: LatentCache, scale: float, config: Config | None = None) -> Tensor:
    """q [batch, heads, latent_dim + rope_dim], with the key projection absorbed, gives [batch, heads, latent_dim]."""
    batch, heads, width = q.shape
    page, chip = cache.pool.shape[1], chip_of(q.device)
    problems = f"MLA decode, heads {band(heads, (_MANY_HEADS - 1,))}"
    config = config or tuned(problems, choose_config(heads, chip), _LADDERS)
    head_groups, capacity = triton.cdiv(heads, config.heads), cache.block_tables.shape[1] * page
    splits = count_splits(batch * head_groups, capacity // _SHORTEST_SPLIT, config.per_sm, chip)
    out = q.new_empty(batch, heads, cache.latent_dim)
    partials = Partials.of(out, splits)
    launch(
        _mla_decode, (head_groups, splits, batch),
        q, cache.pool, cache.block_tables, cache.lengths, partials.outputs, partials.log_weights,
        cache.block_tables.stride(0), heads, LOG2_E * scale,
        ROWS=config.heads, LATENT=cache.latent_dim, ROPE=width - cache.latent_dim, PAGE=page, BLOCK=config.block,
        ARCH=chip.arch, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return partials.merge_into(out, chip)


def mla_decode_reference(q: Tensor, cache: LatentCache, scale: float) -> Tensor:
    outputs = []
    for query, pages, length in zip(q.float(), cache.block_tables, cache.lengths.tolist(), strict=True):
        cached = cache.pool[pages].flatten(0, 1)[:length].float()
        outputs.append((query @ cached.T * scale).softmax(-1) @ cached[:, : cache.latent_dim])
    return stack(outputs)


@triton.jit(do_not_specialize=["table_stride", "head_count"])
def _mla_decode(
    q: tl.tensor, pool: tl.tensor, block_tables: tl.tensor, lengths: tl.tensor,
    outputs: tl.tensor, log_weights: tl.tensor, table_stride: int, head_count: int, scale: float,
    ROWS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(2)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    heads, is_head = sequence * head_count + rows, rows < head_count
    latent_dims, rope_dims = tl.arange(0, LATENT), LATENT + tl.arange(0, ROPE)
    await_inputs(ARCH)  # which lets the merge get ready

    length = tl.load(lengths + sequence)
    queries = q + heads[:, None] * (LATENT + ROPE)
    q_latent = tl.load(queries + latent_dims[None, :], is_head[:, None], 0.0)
    q_rope = tl.load(queries + rope_dims[None, :], is_head[:, None], 0.0)
    start, stop = split_range(0, length, BLOCK)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, LATENT), tl.float32)
    for offset in range(start, stop, BLOCK):
        tokens = offset + tl.arange(0, BLOCK)
        read = tl.minimum(tokens, length - 1).to(tl.uint32)  # the pool's unwritten slots may hold NaN
        pages = tl.load(block_tables + sequence * table_stride + read // PAGE)
        cached = pool + (pages * PAGE + read % PAGE).to(tl.int64)[:, None] * (LATENT + ROPE)
        latent = tl.load(cached + latent_dims[None, :])
        scores = tl.dot(q_latent, latent.T, tl.dot(q_rope, tl.load(cached + rope_dims[None, :]).T)) * scale
        weights, decay, peak, total = softmax_step(
            tl.where(tokens[None, :] < length, scores, float("-inf")), peak, total
        )
        weighted = tl.dot(weights.to(latent.dtype), latent, weighted * decay[:, None])
    store_partial(outputs, log_weights, heads, is_head, latent_dims, weighted, peak, total, LATENT)
