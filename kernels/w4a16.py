"""16-bit activations times INT4 weights, dequantised in registers.

The product is computed transposed. With the weights on the left, even one token fills a tensor-core tile's long side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .int4 import GROUP, Int4Weights, load_int4_tile
from .launch import Chip, await_inputs, chip_of, launch, launch_early
from .settings import band, tuned
from .tiles import load_tile, locate_tile, tiled

_GROUP = tl.constexpr(GROUP)
_SUM_BLOCK = 512
_MOST_SPLITS = 16
_LARGE_WEIGHTS = 20_000_000


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int
    per_sm: int  # K is split until each SM has about this many programs
    tma: bool = False  # for the activations

    def tiles(self, m: int, n: int) -> int:
        return int(triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n))

    def splits(self, m: int, n: int, k: int, chip: Chip) -> int:
        return max(1, min(self.per_sm * chip.sms // self.tiles(m, n), k // GROUP // 2, _MOST_SPLITS))


# By the most tokens that each serves: for small weights, and for large ones.
_LARGE_SHARED_CONFIGS = {
    16: (Config(16, 64, 4, 4, 2), Config(16, 64, 4, 6, 3)),
    32: (Config(32, 64, 4, 4, 1), Config(32, 64, 4, 6, 3, tma=True)),
    64: (Config(64, 64, 4, 4, 1, tma=True), Config(64, 64, 4, 3, 3, tma=True)),
}
_SMALL_SHARED_CONFIGS = {
    16: (Config(16, 64, 4, 4, 2),) * 2,
    32: (Config(32, 64, 4, 4, 2),) * 2,
    128: (Config(64, 128, 4, 3, 1),) * 2,
    2**31: (Config(128, 128, 8, 3, 1),) * 2,
}
# For more tokens than its table serves: each tile with the rate of an SM that runs it, relative to the best.
_LARGE_SHARED_TILES = {
    Config(256, 128, 8, 3, 1, tma=True): 1.0,
    Config(128, 128, 4, 4, 2, tma=True): 0.91,
    Config(256, 64, 4, 3, 1, tma=True): 0.9,
    Config(128, 64, 4, 4, 1, tma=True): 0.79,
    Config(64, 64, 4, 4, 1, tma=True): 0.61,
}
_TILE_DEPTH = 256  # starting and storing a tile takes as long as this much more of K
_SPLIT_DEPTH = 512  # and so does summing its splits
_LADDERS = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5, 6),
    "per_sm": (1, 2, 3, 4),
}


def choose_config(m: int, n: int, k: int, chip: Chip) -> Config:
    configs = _LARGE_SHARED_CONFIGS if chip.has_large_shared else _SMALL_SHARED_CONFIGS
    if m <= max(configs):
        small, large = configs[min(most for most in configs if most >= m)]
        return large if n * k >= _LARGE_WEIGHTS else small

    def duration(config: Config) -> float:
        splits = config.splits(m, n, k, chip)
        waves = triton.cdiv(config.tiles(m, n) * splits, chip.sms)
        depth = k / splits + _TILE_DEPTH + _SPLIT_DEPTH * (splits > 1)
        return float(waves * config.block_m * config.block_n * depth / _LARGE_SHARED_TILES[config])

    return min(_LARGE_SHARED_TILES, key=duration)


def w4a16(x: Tensor, weights: Int4Weights, config: Config | None = None) -> Tensor:
    """x [m, k] times the transpose of weights [n, k]."""
    m, (n, k), chip = len(x), weights.shape, chip_of(x.device)
    problems = f"W4A16, M {band(m, (64, 512))}, {'large' if n * k >= _LARGE_WEIGHTS else 'small'} weights"
    ladders = {**_LADDERS, "tma": (0, 1) if chip.has_tma else ()}
    config = config or tuned(problems, choose_config(m, n, k, chip), ladders)
    splits, out = config.splits(m, n, k, chip), x.new_empty(m, n)
    partials = out if splits == 1 else x.new_empty(splits, m, n, dtype=torch.float32)
    inputs = tiled(x, (config.block_m, GROUP), chip) if config.tma else x
    launch(
        _w4a16, (config.tiles(m, n), splits),
        inputs, weights.words, weights.scales, weights.zeros, partials, m, n, k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, STAGES=config.stages, ARCH=chip.arch, num_warps=config.warps,
        launch_pdl=chip.arch >= 100,  # as Humming starts early on Blackwell, but not on Hopper
    )  # fmt: skip
    if splits > 1:
        launch_early(
            _sum_splits, (triton.cdiv(m * n, _SUM_BLOCK),), chip, partials, out, m * n, splits,
            SPLITS=triton.next_power_of_2(splits), BLOCK=_SUM_BLOCK,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["m"])
def _w4a16(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, m: int, n: int, k: int,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N))
    split, splits, groups = tl.program_id(1), tl.num_programs(1), k // _GROUP
    first, last = groups * split // splits, groups * (split + 1) // splits
    await_inputs(ARCH)  # which lets the sum of the splits get ready

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for group in tl.range(first, last, num_stages=STAGES):
        inputs = load_tile(x, tile_m * BLOCK_M, group * _GROUP, m, k, BLOCK_M, _GROUP)
        weights = load_int4_tile(words, scales, zeros, group, tile_n * BLOCK_N, n, BLOCK_N, ARCH)
        product = tl.dot(weights, inputs.T, product)
    tokens, rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tl.store(out + (split * m + tokens).to(tl.int64) * n + rows, product, (tokens < m) & (rows < n))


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
