"""16-bit activations times INT4 weights, dequantised in registers.

The product is computed transposed. With the weights on the left, even one token fills a tensor-core tile's long side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .int4 import GROUP, Int4Weights, load_int4_tile
from .launch import Chip, await_inputs, chip_of, launch_early
from .tiles import load_tile, locate_tile, tiled

_GROUP = tl.constexpr(GROUP)
_SUM_BLOCK = 512


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int
    splits: int = 1
    tma: bool = False
    prefetch: int = 0


def choose_config(m: int, n: int, k: int, chip: Chip) -> Config:
    block_m = min(max(triton.next_power_of_2(m), 16), 128 if chip.has_large_shared else 64)
    if block_m == 128:
        tiles = triton.cdiv(m, 128) * triton.cdiv(n, 256)
        return Config(128, 256, 8, 4, max(1, min(chip.sms // tiles, k // GROUP // 4)), True)
    tiles = triton.cdiv(m, block_m) * triton.cdiv(n, 128)
    return Config(block_m, 128, 4, 3, max(1, min(2 * chip.sms // tiles, k // GROUP // 2)))


def w4a16(x: Tensor, weights: Int4Weights, config: Config | None = None) -> Tensor:
    """x [m, k] times the transpose of weights [n, k]."""
    m, (n, k) = len(x), weights.shape
    chip = chip_of(x.device)
    config = config or choose_config(m, n, k, chip)
    out = x.new_empty(m, n)
    partials = out if config.splits == 1 else x.new_empty(config.splits, m, n, dtype=torch.float32)
    grid = (triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n), config.splits)
    launch_early(
        _w4a16, grid, chip, tiled(x, (config.block_m, GROUP), chip) if config.tma else x,
        weights.words, weights.scales, weights.zeros, partials, m, n, k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, STAGES=config.stages, num_warps=config.warps,
        PREFETCH=config.prefetch,
    )  # fmt: skip
    if config.splits > 1:
        grid = (triton.cdiv(m * n, _SUM_BLOCK), 1)
        launch_early(
            _sum_splits, grid, chip, partials, out, m * n, config.splits,
            SPLITS=triton.next_power_of_2(config.splits), BLOCK=_SUM_BLOCK,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["m"])
def _w4a16(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, m: int, n: int, k: int,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, ARCH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:  # fmt: skip
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N))
    split, splits = tl.program_id(1), tl.num_programs(1)
    tokens = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    groups = k // _GROUP
    first, last = groups * split // splits, groups * (split + 1) // splits
    if PREFETCH > 0:
        ahead = tl.minimum(first + tl.arange(0, PREFETCH), last - 1)
        lines = (ahead[:, None] * n + (tile_n * BLOCK_N + 2 * tl.arange(0, BLOCK_N // 2))[None, :] % n) * 32
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [words + lines], tl.int32, is_pure=False, pack=1
        )
    await_inputs(ARCH)

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for group in tl.range(first, last, num_stages=STAGES):
        inputs = load_tile(x, tile_m * BLOCK_M, group * _GROUP, m, k, BLOCK_M, _GROUP)
        product = tl.dot(
            load_int4_tile(words, scales, zeros, group, tile_n * BLOCK_N, n, BLOCK_N, ARCH), inputs.T, product
        )
    targets = out + (split * m + tokens[None, :]).to(tl.int64) * n + rows[:, None]
    tl.store(targets, product, (tokens[None, :] < m) & (rows[:, None] < n))


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partials: tl.tensor, out: tl.tensor, size: int, splits: int,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(ARCH)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * size + offsets, offsets < tl.where(split < splits, size, 0), 0.0)
    tl.store(out + offsets, total, offsets < size)
