"""A persistent tiled matmul for BF16, FP16, FP8 (e4m3) and INT8."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import Scaled
from .launch import Chip, chip_of, launch
from .settings import tuned
from .tiles import load_tile, locate_tile, store_tile, tiled


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int
    per_sm: int = 1  # programs that stay on each SM, and share out the tiles


# Each tile with the rate of an SM that runs it, relative to the best.
_HOPPER_TILES = {Config(128, 256, 128, 8, 4): 1.0, Config(128, 128, 128, 4, 5): 0.9, Config(64, 128, 256, 4, 4): 0.69}
_BLACKWELL_TILES = {
    Config(128, 256, 128, 8, 3): 1.0,
    Config(128, 128, 128, 4, 5): 0.85,
    Config(64, 128, 128, 4, 6): 0.5,
}
_SMALL_SHARED_TILES = {Config(128, 128, 64, 4, 4, per_sm=2): 1.0, Config(64, 64, 128, 4, 4, per_sm=2): 0.6}
# Storing by TMA takes a staging buffer, so two programs share an SM only with a stage fewer.
_RTX_BLACKWELL_TILES = {replace(config, stages=3): rate for config, rate in _SMALL_SHARED_TILES.items()}
_THIN, _SMALL_SHARED_THIN = Config(16, 32, 512, 2, 4, per_sm=2), Config(16, 32, 256, 2, 4, per_sm=2)
_THIN_ROWS = 32
_LADDERS = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k_bytes": (64, 128, 256, 512),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5, 6),
    "per_sm": (1, 2, 3, 4),
}


def choose_config(m: int, n: int, chip: Chip) -> Config:
    """The tile whose waves over the SMs finish first."""
    if m <= _THIN_ROWS:
        return _THIN if chip.has_large_shared else _SMALL_SHARED_THIN
    if chip.has_large_shared:
        rates = _HOPPER_TILES if chip.arch == 90 else _BLACKWELL_TILES
    else:
        rates = _RTX_BLACKWELL_TILES if chip.has_tma else _SMALL_SHARED_TILES

    def duration(config: Config) -> float:
        waves = triton.cdiv(triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n), chip.sms)
        return float(waves * config.block_m * config.block_n / rates[config])

    return min(rates, key=duration)


def matmul(x: Tensor | Scaled, weights: Tensor | Scaled, config: Config | None = None) -> Tensor:
    """x [m, k] times the transpose of weights [n, k]. 8-bit operands have one scale each, and give BF16."""
    x, x_scale = _parts(x)
    weights, weight_scale = _parts(weights)
    (m, k), n, chip = x.shape, len(weights), chip_of(x.device)
    config = config or tuned(f"matmul, {8 * x.itemsize}-bit", choose_config(m, n, chip), _LADDERS)
    block_k = config.block_k_bytes // x.itemsize
    out = x.new_empty(m, n, dtype=x.dtype if x.itemsize == 2 else torch.bfloat16)
    tiles = triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n)
    blocks = (
        (config.block_m, block_k),
        (config.block_n, block_k),
        (config.block_m, config.block_n // 2),
    )
    launch(
        _matmul, (min(tiles, config.per_sm * chip.sms),),
        *(tiled(matrix, block, chip) for matrix, block in zip((x, weights, out), blocks, strict=True)),
        x_scale, weight_scale, m, n, k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=block_k,
        SUM=tl.int32 if x.dtype == torch.int8 else tl.float32,
        FLATTEN=chip.has_tma,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return out


def _parts(matrix: Tensor | Scaled) -> tuple[Tensor, Tensor | None]:
    return (matrix.values, matrix.scales) if isinstance(matrix, Scaled) else (matrix, None)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, x_scale: tl.tensor, weight_scale: tl.tensor,
    m: int, n: int, k: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUM: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    if x_scale is not None:
        scale = tl.load(x_scale) * tl.load(weight_scale)
    # The epilogue counts tiles for itself, so that it can overlap the loads of the next tile.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n)
        product = tl.zeros((BLOCK_M, BLOCK_N), SUM)
        for step in range(tl.cdiv(k, BLOCK_K)):
            left = load_tile(x, tile_m * BLOCK_M, step * BLOCK_K, m, k, BLOCK_M, BLOCK_K)
            right = load_tile(weights, tile_n * BLOCK_N, step * BLOCK_K, n, k, BLOCK_N, BLOCK_K)
            product = tl.dot(left, right.T, product, out_dtype=SUM)

        finished += tl.num_programs(0)
        tile_m, tile_n = locate_tile(finished, tiles_m, tiles_n)
        result = product if x_scale is None else product * scale
        # Storing in halves needs half the staging buffer, which leaves room for another stage of operands.
        first, second = result.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        store_tile(out, tile_m * BLOCK_M, tile_n * BLOCK_N, m, n, first)
        store_tile(out, tile_m * BLOCK_M, tile_n * BLOCK_N + BLOCK_N // 2, m, n, second)
