"""NVFP4 and MXFP4: two e2m1 values to a byte, with an 8-bit scale for every 16 or 32. Blackwell multiplies them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .formats import FP8

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Fp4:
    pairs: Tensor  # uint8 [n, k / 2], with the earlier value in the low nibble
    scales: Tensor  # [n, k / block]
    tiled_scales: Tensor  # the same, in the order that cuBLAS reads

    def clone(self) -> "Fp4":
        return Fp4(self.pairs.clone(), self.scales, self.tiled_scales.clone())

    def dequantize(self) -> Tensor:
        magnitudes = self.pairs.new_tensor(_MAGNITUDES, dtype=torch.float32)
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], dim=-1).int()
        values = torch.cat([magnitudes, -magnitudes])[codes].view(*self.scales.shape, -1)
        return (values * self.scales.float()[..., None]).flatten(1)


def quantize_nvfp4(matrix: Tensor) -> Fp4:
    blocks = torch.unflatten(matrix, 1, (-1, 16))
    return _encode(blocks, (blocks.abs().amax(-1).float() / 6).clamp(min=2**-9).to(FP8))


def quantize_mxfp4(matrix: Tensor) -> Fp4:
    blocks = torch.unflatten(matrix, 1, (-1, 32))
    exponents = (blocks.abs().amax(-1).float() / 6).clamp(min=2**-100).log2().ceil()
    return _encode(blocks, exponents.exp2().to(torch.float8_e8m0fnu))


def fp4_matmul(x: Fp4, weights: Fp4) -> Tensor:
    left, right = (operand.pairs.view(torch.float4_e2m1fn_x2) for operand in (x, weights))
    if x.scales.dtype == FP8:
        return torch._scaled_mm(left, right.T, x.tiled_scales, weights.tiled_scales, out_dtype=torch.bfloat16)
    # torch._scaled_mm has no recipe for MXFP4.
    recipe, swizzle = functional.ScalingType.BlockWise1x32, functional.SwizzleType.SWIZZLE_32_4_4
    return functional.scaled_mm(left, right.T, x.tiled_scales, recipe, weights.tiled_scales, recipe, swizzle, swizzle)


def _encode(blocks: Tensor, scales: Tensor) -> Fp4:
    levels = blocks.new_tensor(_MAGNITUDES, dtype=torch.float32)
    nearest = torch.bucketize(blocks.abs() / scales.float()[..., None], (levels[1:] + levels[:-1]) / 2, out_int32=True)
    codes = (nearest.to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3).flatten(1)
    return Fp4(codes[:, 0::2] | codes[:, 1::2] << 4, scales, _tile(scales))


def _tile(scales: Tensor) -> Tensor:
    """Tiles of 128 rows by 4 scales, in which rows r, r + 32, r + 64 and r + 96 are neighbours."""
    rows, columns = scales.shape
    padded = functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)
