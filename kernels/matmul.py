"""A persistent tiled matmul for BF16, FP16 and FP8 (e4m3), fed by the tensor memory accelerator where there is one."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .formats import Scaled
from .launch import Chip, await_inputs, chip_of, launch_early
from .tiles import locate_tile


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int
    persistent: int = 1
    flatten: bool = True
    subtile: bool = False


def choose_config(m: int, n: int, chip: Chip) -> Config:
    return Config(128, 128, 128, 4, 3)


def matmul(x: Tensor | Scaled, weights: Tensor | Scaled, config: Config | None = None) -> Tensor:
    """x [m, k] times the transpose of weights [n, k]. 8-bit operands have one scale each, and give BF16."""
    x, x_scale = _parts(x)
    weights, weight_scale = _parts(weights)
    (m, k), n, chip = x.shape, len(weights), chip_of(x.device)
    config = config or choose_config(m, n, chip)
    block_k = config.block_k_bytes // x.itemsize
    out = x.new_empty(m, n, dtype=x.dtype if x.itemsize == 2 else torch.bfloat16)
    tiles = triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n)
    launch_early(
        _matmul, (min(tiles, config.persistent * chip.sms or tiles),), chip,
        TensorDescriptor.from_tensor(x, [config.block_m, block_k]),
        TensorDescriptor.from_tensor(weights, [config.block_n, block_k]),
        TensorDescriptor.from_tensor(out, [config.block_m, config.block_n // (2 if config.subtile else 1)]),
        x_scale, weight_scale, m, n, k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=block_k,
        FLATTEN=config.flatten, SUBTILE=config.subtile,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return out


def _parts(matrix: Tensor | Scaled) -> tuple[Tensor, Tensor | None]:
    return (matrix.values, matrix.scales) if isinstance(matrix, Scaled) else (matrix, None)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor_descriptor, weights: tl.tensor_descriptor, out: tl.tensor_descriptor,
    x_scales: tl.tensor, weight_scales: tl.tensor, m: int, n: int, k: int,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ARCH: tl.constexpr,
    FLATTEN: tl.constexpr, SUBTILE: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    await_inputs(ARCH)
    # The epilogue counts tiles for itself, so that it can overlap the loads of the next tile.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n)
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            inputs = x.load([tile_m * BLOCK_M, step * BLOCK_K])
            product = tl.dot(inputs, weights.load([tile_n * BLOCK_N, step * BLOCK_K]).T, product)

        if FLATTEN:
            finished += tl.num_programs(0)
            tile_m, tile_n = locate_tile(finished, tiles_m, tiles_n)
        if x_scales is not None:
            product *= tl.load(x_scales) * tl.load(weight_scales)
        if SUBTILE:
            left, right = product.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            out.store([tile_m * BLOCK_M, tile_n * BLOCK_N], left.to(out.dtype))
            out.store([tile_m * BLOCK_M, tile_n * BLOCK_N + BLOCK_N // 2], right.to(out.dtype))
        else:
            out.store([tile_m * BLOCK_M, tile_n * BLOCK_N], product.to(out.dtype))
