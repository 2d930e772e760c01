import pytest
import torch
from hardware import DEVICE, HAS_GPU
from tensors import HALF_DTYPES, assert_close, needs_fp8, randn

from roofcast.kernels import elementwise

FP8_ROUNDING = 0.04 if HAS_GPU else 0.2  # the interpreter rounds crudely
SHAPES = [(3, 200), (1, 1536), pytest.param(4096, 14336, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rmsnorm(tokens, width, dtype):
    operands = randn(tokens, width, dtype=dtype), randn(tokens, width, dtype=dtype), randn(width, dtype=dtype)
    expected = elementwise.add_rmsnorm_reference(*operands)
    for actual, wanted in zip(elementwise.add_rmsnorm(*operands), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_silu_mul(tokens, width, dtype):
    gate_up = randn(tokens, 2 * width, dtype=dtype)
    assert_close(elementwise.silu_mul(gate_up), elementwise.silu_mul_reference(gate_up.float()))


@needs_fp8
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_quantize_fp8_restores_each_row_whatever_its_magnitude(tokens, width):
    x = randn(tokens, width) * torch.logspace(-2, 2, tokens, device=DEVICE).half()[:, None]
    scaled = elementwise.quantize_fp8(x)
    torch.testing.assert_close(scaled.scales, elementwise.quantize_fp8_reference(x).scales)
    assert_close(scaled.dequantize(), x, FP8_ROUNDING)


@needs_fp8
def test_quantize_fp8_keeps_a_fixed_scale():
    x, scale = randn(3, 200), torch.full((1, 1), 0.02, device=DEVICE)
    scaled = elementwise.quantize_fp8(x, scale)
    assert scaled.scales.item() == pytest.approx(0.02)
    assert_close(scaled.dequantize(), x, FP8_ROUNDING)


@needs_fp8
def test_quantize_fp8_leaves_a_row_of_zeros_finite():
    assert elementwise.quantize_fp8(randn(1, 64) * 0).dequantize().eq(0).all()


def test_norm_heads_changes_only_its_slice():
    projection, gain = randn(3, 9, 64), randn(64)
    expected = projection.clone()
    elementwise.norm_heads(projection[:, 2:7], gain)
    elementwise.norm_heads_reference(expected[:, 2:7], gain)
    assert_close(projection, expected)
