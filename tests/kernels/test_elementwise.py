import pytest
import torch

from hardware import DEVICE, HAS_GPU
from roofcast.kernels import elementwise
from tensors import FP8, HALF_DTYPES, assert_close, needs_fp8, randn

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
    values, scales = elementwise.quantize_fp8(x)
    torch.testing.assert_close(scales, elementwise.quantize_fp8_reference(x)[1])
    assert_close(values.float() * scales, x, 0.04 if HAS_GPU else 0.2)  # the interpreter rounds to FP8 crudely


@needs_fp8
def test_quantize_fp8_leaves_a_row_of_zeros_finite():
    values, scales = elementwise.quantize_fp8(torch.zeros(1, 64, dtype=torch.float16, device=DEVICE))
    assert (values.float() * scales).eq(0).all()


@pytest.mark.parametrize("pool_dtype", [torch.float16, pytest.param(FP8, marks=[pytest.mark.gpu, needs_fp8])])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 4, 64), (21, 3, 128)])
def test_rope_cache_rotates_and_writes_only_its_slots(heads, kv_heads, head_dim, pool_dtype):
    angles = randn(5, head_dim // 2, dtype=torch.float32)
    inputs = (
        randn(5, heads + 2 * kv_heads, head_dim),
        torch.cat([angles.cos(), angles.sin()], dim=1),
        torch.tensor([47, 0, 16, 17, 33], dtype=torch.int32, device=DEVICE),
    )
    pools = randn(2, 3, kv_heads, 16, head_dim, dtype=pool_dtype)
    expected_pools = pools.clone()
    assert_close(elementwise.rope_cache(*inputs, *pools), elementwise.rope_cache_reference(*inputs, *expected_pools))
    assert_close(pools, expected_pools, 0.04 if pool_dtype == FP8 else 0.01)
