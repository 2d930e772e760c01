"""Decode attention over a paged KV cache of 16-bit or FP8 (e4m3) values."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Chip, await_inputs, chip_of, launch_early
from .settings import band, tuned
from .split_kv import LOG2_E, Partials, count_splits, softmax_step, split_range, store_partial


@dataclass(frozen=True)
class PagedCache:
    keys: Tensor  # [pages, kv_heads, page size, head_dim]
    values: Tensor
    block_tables: Tensor  # int32 [batch, pages a sequence]
    lengths: Tensor  # int32 [batch]

    @property
    def capacity(self) -> int:
        """The longest sequence that the block tables can hold."""
        return self.block_tables.shape[1] * self.keys.shape[2]


@dataclass(frozen=True)
class Config:
    block: int  # tokens a step
    warps: int
    stages: int
    per_sm: int  # sequences are split until each SM has about this many programs
    shortest: int  # but no split is shorter than this


# By the most tokens, over all sequences and KV heads, that each serves: for a 16-bit cache, and for FP8.
_LARGE_SHARED_CONFIGS = {
    2**15: (Config(32, 2, 5, 2, 32), Config(64, 4, 5, 1, 64)),
    2**17: (Config(16, 1, 5, 4, 128), Config(128, 4, 5, 1, 128)),
    2**19: (Config(16, 1, 5, 4, 16), Config(64, 4, 5, 2, 64)),
    2**63: (Config(64, 2, 3, 4, 64), Config(128, 4, 7, 1, 128)),
}
_SMALL_SHARED_CONFIG = Config(64, 4, 3, 2, 64)
_WIDE_HEAD_CONFIG = Config(32, 4, 3, 2, 64)
_WIDE_HEAD_DIM = 256
_LADDERS = {"block": (16, 32, 64, 128), "warps": (1, 2, 4, 8), "stages": (2, 3, 5, 7), "per_sm": (1, 2, 4, 8)}


def choose_config(tokens: int, head_dim: int, fp8: bool, chip: Chip) -> Config:
    if head_dim >= _WIDE_HEAD_DIM:
        return _WIDE_HEAD_CONFIG
    if not chip.has_large_shared:
        return _SMALL_SHARED_CONFIG
    return _LARGE_SHARED_CONFIGS[min(most for most in _LARGE_SHARED_CONFIGS if most >= tokens)][fp8]


def paged_decode(
    q: Tensor, cache: PagedCache, window: int | None = None, config: Config | None = None, queries: int = 1
) -> Tensor:
    """Attention of q [batch, heads, head_dim] to each sequence's cache, or to its last `window` tokens.

    With several `queries`, each head has a row for each of the sequence's last tokens, and none sees a later one.
    """
    batch, heads, head_dim = q.shape
    _, kv_heads, page, _ = cache.keys.shape
    chip, fp8 = chip_of(q.device), cache.keys.dtype == torch.float8_e4m3fn
    tokens = min(cache.capacity, window or cache.capacity)
    load = batch * kv_heads * tokens
    problems = f"paged decode, {'FP8' if fp8 else '16-bit'}, head {head_dim}, tokens {band(load, (2**15, 2**19))}"
    config = config or tuned(problems, choose_config(load, head_dim, fp8, chip), _LADDERS)
    splits = count_splits(batch * kv_heads, tokens // max(config.block, config.shortest), config.per_sm, chip)
    keys, values = (pool.view(torch.int16) if fp8 else pool for pool in (cache.keys, cache.values))
    out = q.new_empty(q.shape)
    partials = Partials.of(out, splits)
    launch_early(
        _paged_decode, (kv_heads, splits, batch), chip,
        q, keys, values, cache.block_tables, cache.lengths, partials.outputs, partials.log_weights,
        q.stride(0), cache.block_tables.stride(0), heads // kv_heads, window or cache.capacity, LOG2_E * head_dim**-0.5,
        ROWS=max(triton.next_power_of_2(heads // kv_heads), 16), DIM=head_dim, PAGE=page, BLOCK=config.block,
        QUERIES=queries, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return partials.merge_into(out, chip)


def paged_decode_reference(q: Tensor, cache: PagedCache, window: int | None = None, queries: int = 1) -> Tensor:
    outputs = []
    for query, pages, length in zip(q.float(), cache.block_tables, cache.lengths.tolist(), strict=True):
        seen = slice(max(length - (window or length), 0), length)
        keys, values = (
            pool[pages].transpose(0, 1).flatten(1, 2)[:, seen].float() for pool in (cache.keys, cache.values)
        )
        scores = query.unflatten(0, (len(keys), -1)) @ keys.mT * q.shape[-1] ** -0.5
        unseen = queries - 1 - torch.arange(scores.shape[1], device=q.device) % queries
        scores.masked_fill_(torch.arange(keys.shape[1], device=q.device).flip(0) < unseen[:, None], -torch.inf)
        outputs.append((scores.softmax(-1) @ values).flatten(0, 1))
    return torch.stack(outputs)


@triton.jit(do_not_specialize=["table_stride", "group", "window"])
def _paged_decode(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, block_tables: tl.tensor, lengths: tl.tensor,
    outputs: tl.tensor, log_weights: tl.tensor, q_stride: int, table_stride: int, group: int, window: int, scale: float,
    ROWS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """One program serves the query heads of one KV head, padded to ROWS so that both products use tensor cores."""
    kv_head, kv_heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    heads, is_head = (sequence * kv_heads + kv_head) * group + tl.arange(0, ROWS), tl.arange(0, ROWS) < group
    FP8: tl.constexpr = keys.dtype.element_ty == tl.int16
    # A head is handled as two halves: its even and odd dimensions in FP8, otherwise its front and back.
    dims_a = tl.arange(0, DIM // 2) * (2 if FP8 else 1)
    dims_b = dims_a + (1 if FP8 else DIM // 2)
    dtype: tl.constexpr = tl.float16 if FP8 else q.dtype.element_ty  # FP8 widens to FP16 in one instruction
    await_inputs(ARCH)

    length = tl.load(lengths + sequence)
    queries = q + sequence * q_stride + (kv_head * group + tl.arange(0, ROWS))[:, None] * DIM
    query_a = tl.load(queries + dims_a[None, :], is_head[:, None], 0.0).to(dtype)
    query_b = tl.load(queries + dims_b[None, :], is_head[:, None], 0.0).to(dtype)
    first = tl.maximum(length - window, 0)
    start, stop = split_range(first, length, BLOCK)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sum_a, sum_b = tl.zeros((ROWS, DIM // 2), tl.float32), tl.zeros((ROWS, DIM // 2), tl.float32)
    for offset in range(start, stop, BLOCK):
        tokens = offset + tl.arange(0, BLOCK)
        # Positions outside the range read a real token again: the pool's unwritten slots may hold NaN.
        read = tl.minimum(tl.maximum(tokens, first), length - 1).to(tl.uint32)
        pages = tl.load(block_tables + sequence * table_stride + read // PAGE)
        slots = (pages * kv_heads + kv_head) * PAGE + read % PAGE
        key_a, key_b = _load_halves(keys, slots, DIM, ARCH)
        value_a, value_b = _load_halves(values, slots, DIM, ARCH)
        scores = tl.dot(query_a, key_a.T, tl.dot(query_b, key_b.T)) * scale
        if QUERIES > 1:  # finite, since a split may hold nothing that a row sees
            ends = length - (QUERIES - 1 - tl.arange(0, ROWS) % QUERIES)
            scores = tl.where(tokens[None, :] < ends[:, None], scores, -1e29)
        scores = tl.where(((tokens >= first) & (tokens < length))[None, :], scores, float("-inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        sum_a = tl.dot(weights.to(dtype), value_a, sum_a * decay[:, None])
        sum_b = tl.dot(weights.to(dtype), value_b, sum_b * decay[:, None])
    store_partial(outputs, log_weights, heads, is_head, dims_a, sum_a, peak, total, DIM)
    store_partial(outputs, None, heads, is_head, dims_b, sum_b, peak, total, DIM)


@triton.jit
def _load_halves(pool: tl.tensor, slots: tl.tensor, DIM: tl.constexpr, ARCH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Two 16-bit tiles [len(slots), DIM / 2]. FP8 comes as int16 pairs: shared memory cannot transpose bytes."""
    starts, half = slots.to(tl.int64)[:, None], tl.arange(0, DIM // 2)[None, :]
    if pool.dtype.element_ty == tl.int16:
        a, b = _widen_pairs(tl.load(pool + starts * (DIM // 2) + half), ARCH)
    else:
        a, b = tl.load(pool + starts * DIM + half), tl.load(pool + starts * DIM + DIM // 2 + half)
    return a, b


@triton.jit
def _widen_pairs(pairs: tl.tensor, ARCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high e4m3 byte of each int16, as FP16."""
    if ARCH >= 89:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 t; .reg .b16 low, high; prmt.b32 t, $2, 0, 0x3120; mov.b32 {low, high}, t;
                 cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }""",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:  # no FP8 hardware: move sign, exponent and mantissa into place, then correct the exponent's bias
        low = ((pairs << 8 >> 1) & -0x4080).to(tl.float16, bitcast=True) * 256.0
        high = ((pairs >> 1) & -0x4080).to(tl.float16, bitcast=True) * 256.0
    return low, high
