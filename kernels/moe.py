"""A mixture-of-experts layer: route, two grouped matmuls around SiLU-mul, and the weighted sum.

A *pick* is one of a token's `top_k` choices, numbered token * top_k + rank. Nothing here waits for the host,
so the layer can be captured in a CUDA graph.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementwise import quantize_fp8, silu_mul, silu_mul_reference
from .formats import Scaled, exact
from .int4 import Int4Weights, load_int4_tile
from .launch import Chip, await_inputs, chip_of, launch, launch_early
from .settings import band, tuned

Weights = Tensor | Scaled | Int4Weights  # FP8 has a scale for each row

_SUM_BLOCK = 1024


@dataclass(frozen=True)
class Routing:
    weights: Tensor  # [tokens, top_k]: each pick's share of its token's output
    counts: Tensor  # [experts]
    picks: Tensor  # [experts, tokens]: the first counts[expert] of each row are that expert's picks


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


# By the most picks, for the average expert, that each serves: for 16-bit, FP8 and INT4 weights.
_LARGE_SHARED_CONFIGS = {
    1: (Config(16, 64, 128, 4, 4), Config(16, 64, 128, 4, 5), Config(16, 64, 128, 4, 5)),
    8: (Config(16, 64, 128, 4, 3), Config(16, 128, 128, 4, 3), Config(16, 128, 128, 4, 3)),
    64: (Config(64, 128, 128, 4, 3), Config(64, 128, 128, 4, 3), Config(64, 128, 128, 4, 3)),
    2**31: (Config(128, 256, 64, 8, 3), Config(128, 256, 128, 8, 3), Config(128, 256, 128, 8, 3)),
}
_SMALL_SHARED_CONFIGS = {
    8: (Config(16, 64, 128, 4, 3),) * 3,
    2**31: (Config(64, 128, 64, 4, 3), Config(64, 128, 128, 4, 3), Config(64, 128, 128, 4, 3)),
}
# Widths come in multiples of 128, and a step over INT4 weights is one group.
_INT4_LADDERS = {"block_m": (16, 32, 64, 128), "block_n": (64, 128, 256), "warps": (4, 8), "stages": (2, 3, 4, 5, 6)}
_LADDERS = {**_INT4_LADDERS, "block_n": (32, 64, 128, 256), "block_k": (32, 64, 128)}


def choose_config(picks_per_expert: float, weights: Weights, chip: Chip) -> Config:
    configs = _LARGE_SHARED_CONFIGS if chip.has_large_shared else _SMALL_SHARED_CONFIGS
    wide, fp8, int4 = configs[min(most for most in configs if most >= picks_per_expert)]
    return int4 if isinstance(weights, Int4Weights) else fp8 if isinstance(weights, Scaled) else wide


def _tuned_config(picks_per_expert: float, weights: Weights, chip: Chip) -> Config:
    kind = "INT4" if isinstance(weights, Int4Weights) else "FP8" if isinstance(weights, Scaled) else "16-bit"
    problems = f"MoE, {kind}, picks {band(picks_per_expert, (1, 8, 64))}"
    return tuned(
        problems, choose_config(picks_per_expert, weights, chip), _INT4_LADDERS if kind == "INT4" else _LADDERS
    )


def moe(x: Tensor, logits: Tensor, gate_up: Weights, down: Weights, top_k: int, config: Config | None = None) -> Tensor:
    """x [tokens, hidden] through the experts with its `top_k` highest logits [tokens, experts].

    gate_up is [experts, 2 * ffn, hidden] and down is [experts, hidden, ffn].
    """
    tokens, hidden = x.shape
    routing = route(logits, top_k)
    inner = silu_mul(_grouped_matmul(x, gate_up, routing, top_k, config))
    outputs = _grouped_matmul(inner, down, routing, 1, config)
    out = torch.empty_like(x)
    grid = (tokens, triton.cdiv(hidden, _SUM_BLOCK))
    launch(_weighted_sum, grid, outputs, routing.weights, out, hidden, TOP_K=top_k, BLOCK=_SUM_BLOCK)
    return out


def moe_reference(x: Tensor, logits: Tensor, gate_up: Weights, down: Weights, top_k: int) -> Tensor:
    best, experts = logits.float().topk(top_k)
    shares = best.softmax(-1)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(experts.flatten().tolist()):
        tokens, ranks = (experts == expert).nonzero(as_tuple=True)
        inner = silu_mul_reference(x[tokens].float() @ exact(gate_up[expert]).T)
        out[tokens] += inner @ exact(down[expert]).T * shares[tokens, ranks, None]
    return out


def route(logits: Tensor, top_k: int) -> Routing:
    tokens, experts = logits.shape
    routing = Routing(
        logits.new_empty(tokens, top_k, dtype=torch.float32),
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty(experts, tokens, dtype=torch.int32),
    )
    launch(
        _route, (tokens,), logits, routing.weights, routing.counts, routing.picks, experts,
        EXPERTS=triton.next_power_of_2(experts), TOP_K=top_k, RANKS=triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return routing


def _grouped_matmul(x: Tensor, weights: Weights, routing: Routing, picks_per_row: int, config: Config | None) -> Tensor:
    """Each pick's row of x times its expert's weights: [picks, n]."""
    (experts, n, k), (tokens, top_k) = weights.shape, routing.weights.shape
    picks, chip = tokens * top_k, chip_of(x.device)
    config = config or _tuned_config(picks / experts, weights, chip)
    out = x.new_empty(picks, n)
    operands: tuple[Tensor | None, ...]
    match weights:
        case Scaled(values, scales):
            narrow = quantize_fp8(x)
            operands = (narrow.values, narrow.scales, values, scales, None)
        case Int4Weights(words, scales, zeros):
            operands = (x, None, words, scales, zeros)
        case _:
            operands = (x, None, weights, None, None)
    # Enough row tiles for any routing: each expert in use has at most one that is not full.
    used = min(experts, picks)
    row_tiles = used + (picks - used) // config.block_m
    launch_early(
        _grouped, (row_tiles * triton.cdiv(n, config.block_n),), chip,
        *operands, routing.counts, routing.picks, out, tokens, experts, picks_per_row, n, k,
        EXPERTS=triton.next_power_of_2(experts), BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        BLOCK_K=config.block_k, STAGES=config.stages, num_warps=config.warps,
    )  # fmt: skip
    return out


@triton.jit
def _route(
    logits: tl.tensor, weights: tl.tensor, counts: tl.tensor, picks: tl.tensor, experts: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    token, candidates, ranks = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    scores = tl.load(logits + token * experts + candidates, candidates < experts, float("-inf")).to(tl.float32)
    chosen, chosen_scores = tl.zeros((RANKS,), tl.int32), tl.full((RANKS,), float("-inf"), tl.float32)
    for rank in tl.static_range(TOP_K):
        score, expert = tl.max(scores, 0, return_indices=True)
        chosen, chosen_scores = tl.where(ranks == rank, expert, chosen), tl.where(ranks == rank, score, chosen_scores)
        scores = tl.where(candidates == expert, float("-inf"), scores)
    shares = tl.exp(chosen_scores - tl.max(chosen_scores))
    tl.store(weights + token * TOP_K + ranks, shares / tl.sum(shares), ranks < TOP_K)
    places = tl.atomic_add(counts + chosen, 1, ranks < TOP_K, sem="relaxed")
    tl.store(picks + chosen * tl.num_programs(0) + places, token * TOP_K + ranks, ranks < TOP_K)


@triton.jit(do_not_specialize=["tokens", "experts", "picks_per_row"])
def _grouped(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    counts: tl.tensor, all_picks: tl.tensor, out: tl.tensor, tokens: int, experts: int, picks_per_row: int,
    n: int, k: int, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Transposed, as in W4A16: an expert often has only a token or two."""
    await_inputs(ARCH)
    expert, count, tile_m, tile_n = _find_tile(counts, experts, tl.cdiv(n, BLOCK_N), EXPERTS, BLOCK_M)
    if expert >= experts:
        return
    places, rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    is_pick, depth = places < count, tl.arange(0, BLOCK_K)[None, :]
    picks = tl.load(all_picks + expert * tokens + places, is_pick, 0)
    inputs = x + (picks // picks_per_row).to(tl.int64)[:, None] * k + depth
    INT4: tl.constexpr = weights.dtype.element_ty == tl.int16
    weights += expert.to(tl.int64) * n * (k // 4 if INT4 else k)
    if INT4:
        scales += expert * n * (k // BLOCK_K)
        if zeros is not None:
            zeros += expert * n * (k // BLOCK_K)

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(k // BLOCK_K, num_stages=STAGES):
        if INT4:
            tile = load_int4_tile(weights, scales, zeros, step, tile_n * BLOCK_N, n, BLOCK_N, ARCH)
        else:
            tile = tl.load(weights + (rows % n)[:, None] * k + step * BLOCK_K + depth)
        product = tl.dot(tile, tl.load(inputs + step * BLOCK_K, is_pick[:, None], 0.0).T, product)
    if x_scales is not None:
        product *= (
            tl.load(scales + expert * n + rows % n)[:, None] * tl.load(x_scales + picks // picks_per_row)[None, :]
        )
    tl.store(out + picks.to(tl.int64)[None, :] * n + rows[:, None], product, is_pick[None, :] & (rows[:, None] < n))


@triton.jit
def _find_tile(
    counts: tl.tensor, experts: int, tiles_n: int, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert, that expert's count, and the tile. Neighbouring programs share their weights."""
    candidates = tl.arange(0, EXPERTS)
    all_counts = tl.load(counts + candidates, candidates < experts, 0)
    tiles = tl.cdiv(all_counts, BLOCK_M) * tiles_n
    is_earlier = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    count = tl.sum(tl.where(candidates == expert, all_counts, 0))
    tile, tiles_m = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0)), tl.maximum(tl.cdiv(count, BLOCK_M), 1)
    return expert, count, tile % tiles_m, tile // tiles_m


@triton.jit
def _weighted_sum(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, hidden: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pick = token * TOP_K + rank
        total += tl.load(weights + pick) * tl.load(outputs + pick * hidden + columns, columns < hidden)
    tl.store(out + token * hidden + columns, total, columns < hidden)
