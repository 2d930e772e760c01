"""FP8 matmul with a scale for each 128 x 128 block of weights and each 128 activations, as in DeepSeek-V3."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import Scaled
from .launch import Chip, chip_of, launch
from .settings import band, tuned
from .tiles import locate_tile

BLOCK = 128

_BLOCK = tl.constexpr(BLOCK)
_LADDERS = {"block_m": (16, 32, 64, 128), "block_n": (32, 64, BLOCK), "warps": (4, 8), "stages": (2, 3, 4, 5, 6, 7)}


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int


def choose_config(m: int, n: int, chip: Chip) -> Config:
    block_m = min(max(triton.next_power_of_2(m), 16), 64)
    fills_the_card = triton.cdiv(m, block_m) * n // 128 >= chip.sms
    return Config(block_m, 128, 4, 4) if fills_the_card else Config(block_m, 64, 4, 6)


def block_fp8_matmul(x: Scaled, weights: Scaled) -> Tensor:
    """x [m, k] times the transpose of weights [n, k], in BF16. The scales of x are stored group by group."""
    (m, k), (n, _) = x.shape, weights.shape
    config = tuned(f"block FP8, M {band(m, (64,))}", choose_config(m, n, chip_of(x.values.device)), _LADDERS)
    out = x.values.new_empty(m, n, dtype=torch.bfloat16)
    launch(
        _block_fp8_matmul, (triton.cdiv(m, config.block_m) * n // config.block_n,),
        x.values, weights.values, x.scales, weights.scales, out, m, n, k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, STAGES=config.stages, num_warps=config.warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["m"])
def _block_fp8_matmul(
    x: tl.tensor, weights: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, out: tl.tensor,
    m: int, n: int, k: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Transposed, as in W4A16, so that a few tokens do not pad a whole tile."""
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(m, BLOCK_M), n // BLOCK_N)
    tokens, rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    steps, depth = k // _BLOCK, tl.arange(0, _BLOCK)[None, :]
    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        inputs = tl.load(x + tokens[:, None] * k + step * _BLOCK + depth, tokens[:, None] < m, 0.0)
        tile = tl.load(weights + rows[:, None] * k + step * _BLOCK + depth)
        scales = tl.load(x_scales + step * m + tokens, tokens < m, 0.0)
        scales *= tl.load(weight_scales + tile_n * BLOCK_N // _BLOCK * steps + step)
        product += tl.dot(tile, inputs.T) * scales[None, :]
    tl.store(out + tokens[None, :].to(tl.int64) * n + rows[:, None], product, tokens[None, :] < m)
