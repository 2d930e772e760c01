"""Every way to multiply activations by weights, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..catalog.dtypes import Dtype
from .block_fp8 import BLOCK, block_fp8_matmul
from .engines import cutlass_block_fp8, deepgemm_block_fp8, humming_matmul, quantize_for_humming
from .formats import Matrix, Scaled, quantize_scaled
from .fp4 import fp4_matmul, quantize_mxfp4, quantize_nvfp4
from .int4 import quantize_int4
from .matmul import matmul
from .support import Support
from .w4a16 import w4a16

TRITON = "triton"
CUBLAS = "torch.matmul"
FP8_TENSORWISE = "torch._scaled_mm tensorwise fast_accum"
FP8_ROWWISE = "torch._scaled_mm rowwise fast_accum"
HUMMING = "humming"

Encode = Callable[[Tensor], Matrix]


@dataclass(frozen=True)
class Provider(Support):
    dtype: Dtype
    impl: str
    multiply: Callable[[Any, Any], Tensor]  # encoded x [m, k] and weights [n, k] give [m, n]
    encode_inputs: Encode
    encode_weights: Encode
    least_m: int = 1
    m_step: int = 1
    k_step: int = 128

    def takes(self, m: int) -> bool:
        return m >= self.least_m and m % self.m_step == 0


def torch_matmul(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights.T


def _scaled_mm(x: Scaled, weights: Scaled, fast: bool = True) -> Tensor:
    operands = x.values, weights.values.T, x.scales, weights.scales.T
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _int_mm(x: Tensor, weights: Tensor) -> Tensor:
    return torch._int_mm(x, weights.T)


def _by_group(matrix: Tensor, rows: int = 1) -> Scaled:
    """Scales are stored group by group, as cuBLAS wants them."""
    scaled = quantize_scaled(matrix, rows=rows, columns=BLOCK)
    return Scaled(scaled.values, scaled.scales.T.contiguous().T)


def _unscaled_int8(matrix: Tensor) -> Tensor:
    return _int8(matrix).values


_bf16, _fp16 = Tensor.bfloat16, Tensor.half
_by_row = partial(quantize_scaled, rows=1)
_by_block = partial(quantize_scaled, rows=BLOCK, columns=BLOCK)
_int8 = partial(quantize_scaled, dtype=torch.int8)

PROVIDERS = (
    Provider("bf16", CUBLAS, torch_matmul, _bf16, _bf16),
    Provider("bf16", TRITON, matmul, _bf16, _bf16),
    Provider("fp16", CUBLAS, torch_matmul, _fp16, _fp16),
    Provider("fp16", TRITON, matmul, _fp16, _fp16),
    Provider("fp8", FP8_TENSORWISE, _scaled_mm, quantize_scaled, quantize_scaled, first_arch=89),
    Provider("fp8", FP8_ROWWISE, _scaled_mm, _by_row, _by_row, first_arch=89),
    Provider("fp8", TRITON, matmul, quantize_scaled, quantize_scaled, first_arch=89),
    Provider("int4", TRITON, w4a16, Tensor.contiguous, quantize_int4),
    Provider("int4", HUMMING, humming_matmul, Tensor.contiguous, quantize_for_humming, library="humming"),
    Provider("fp8-block", TRITON, block_fp8_matmul, _by_group, _by_block, first_arch=89),
    Provider(
        "fp8-block", "torch._scaled_mm blockwise", partial(_scaled_mm, fast=False), _by_group, _by_block,
        first_arch=90, last_arch=90, first_cuda=(12, 9),
        least_m=4, m_step=4, k_step=512,  # cuBLAS reads its scales four groups at a time
    ),
    Provider(
        "fp8-block", "flashinfer deepgemm", deepgemm_block_fp8, _by_group, _by_block,
        first_arch=90, last_arch=90, library="flashinfer", m_step=4,
    ),
    Provider(
        "fp8-block", "flashinfer cutlass", cutlass_block_fp8, _by_group, partial(_by_group, rows=BLOCK),
        first_arch=100, last_arch=121, library="flashinfer", m_step=4,
    ),
    Provider("int8", TRITON, matmul, _int8, _int8),
    Provider("int8", "torch._int_mm", _int_mm, _unscaled_int8, _unscaled_int8, least_m=17),
    Provider("nvfp4", "torch._scaled_mm", fp4_matmul, quantize_nvfp4, quantize_nvfp4, first_arch=100),
    Provider("mxfp4", "torch.scaled_mm", fp4_matmul, quantize_mxfp4, quantize_mxfp4, first_arch=100, last_arch=103),
)  # fmt: skip


def find_provider(dtype: Dtype, impl: str) -> Provider:
    return next(provider for provider in PROVIDERS if (provider.dtype, provider.impl) == (dtype, impl))
