"""Matrices as kernels store them. Every format can be cloned, and turned back into the FP32 values it stands for."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Quantized(Protocol):
    def clone(self) -> Self: ...

    def dequantize(self) -> Tensor: ...


Matrix = Tensor | Quantized


def exact(matrix: Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def matmul_reference(x: Matrix, weights: Matrix) -> Tensor:
    """What every matmul here computes, whatever the format: x [m, k] times the transpose of weights [n, k]."""
    return exact(x) @ exact(weights).T


@dataclass(frozen=True)
class Scaled:
    """FP8 or INT8 values [..., n, k], with an FP32 scale for each block of them: [..., blocks down, blocks across]."""

    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: int) -> "Scaled":
        return Scaled(self.values[index], self.scales[index])

    def clone(self) -> "Scaled":
        return Scaled(self.values.clone(), self.scales.clone())

    def dequantize(self) -> Tensor:
        blocks = _blocks(self.values.float(), *self.scales.shape[-2:])
        return (blocks * self.scales[..., :, None, :, None]).reshape(self.shape)


def quantize_scaled(
    matrix: Tensor, dtype: torch.dtype = FP8, rows: int | None = None, columns: int | None = None
) -> Scaled:
    """A scale for each `rows` x `columns` of the matrix. None takes in all of them."""
    n, k = matrix.shape[-2:]
    blocks = _blocks(matrix, n // (rows or n), k // (columns or k))
    largest = blocks.abs().amax((-3, -1), keepdim=True).float().clamp(min=1e-12)
    scales = largest / (FP8_MAX if dtype == FP8 else 127)
    values = blocks / scales if dtype == FP8 else (blocks / scales).round()
    return Scaled(values.to(dtype).reshape(matrix.shape), scales[..., 0, :, 0].contiguous())


def _blocks(matrix: Tensor, down: int, across: int) -> Tensor:
    return torch.unflatten(torch.unflatten(matrix, -1, (across, -1)), -3, (down, -1))
