import inspect

import pytest
import torch
from hardware import DEVICE, HAS_GPU
from tensors import HALF_DTYPES, assert_close, needs_fp8, randn
from torch.nn import functional

from roofcast.kernels import matmul as triton_matmul
from roofcast.kernels.formats import FP8, exact, matmul_reference, quantize_scaled
from roofcast.kernels.fp4 import fp4_matmul, quantize_mxfp4, quantize_nvfp4
from roofcast.kernels.launch import Chip, chip_of
from roofcast.kernels.providers import PROVIDERS, TRITON, find_provider

RAGGED = [(1, 48, 320), (70, 272, 144), (260, 144, 64)]


def multiply(provider, m, n, k):
    x = provider.encode_inputs(randn(m, k, dtype=torch.bfloat16))
    weights = provider.encode_weights(randn(n, k, dtype=torch.bfloat16)).clone()
    return provider.multiply(x, weights), matmul_reference(x, weights)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("m", "n", "k"), RAGGED)
def test_sixteen_bits_with_ragged_edges(m, n, k, dtype):
    x, weights = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype)
    assert_close(triton_matmul.matmul(x, weights), x.float() @ weights.float().T)


@pytest.mark.skipif(HAS_GPU, reason="a card takes the path that its own architecture needs")
@pytest.mark.parametrize(("m", "n", "k"), RAGGED)
def test_the_path_through_descriptors(m, n, k, monkeypatch):
    monkeypatch.setattr(Chip, "has_tma", True)
    monkeypatch.setattr(Chip, "has_large_shared", True)
    x, weights = randn(m, k), randn(n, k)
    assert_close(triton_matmul.matmul(x, weights), x.float() @ weights.float().T)


@pytest.mark.parametrize("dtype", [pytest.param("fp8", marks=needs_fp8), "int8"])
@pytest.mark.parametrize(("m", "n", "k"), RAGGED[:2])
def test_eight_bits(m, n, k, dtype):
    assert_close(*multiply(find_provider(dtype, TRITON), m, n, k))


@needs_fp8
@pytest.mark.parametrize("m", [1, 70])
def test_block_scaled_fp8(m):
    provider = find_provider("fp8-block", TRITON)
    x = provider.encode_inputs(randn(m, 384) * torch.logspace(-1, 1, 384, device=DEVICE))
    weights = provider.encode_weights(randn(256, 384) * torch.logspace(-1, 1, 256, device=DEVICE)[:, None])
    assert_close(provider.multiply(x, weights), matmul_reference(x, weights))


@pytest.mark.parametrize(("dtype", "error"), [(FP8, 0.04), (torch.int8, 0.015)])
@pytest.mark.parametrize(("rows", "columns", "scales"), [(None, None, (1, 1)), (1, None, (8, 1)), (4, 128, (2, 3))])
def test_scaled_formats_restore_their_matrix(rows, columns, scales, dtype, error):
    matrix = randn(8, 384)
    scaled = quantize_scaled(matrix, dtype, rows, columns)
    assert scaled.scales.shape == scales
    assert_close(exact(scaled), matrix, error)


@pytest.mark.parametrize("quantize", [quantize_nvfp4, quantize_mxfp4])
def test_fp4_holds_its_sixteen_values_exactly(quantize):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    matrix = torch.cat([values, -values]).repeat(3, 4) * torch.tensor([[1], [4], [0.25]], device=DEVICE)
    packed = quantize(matrix)
    assert packed.pairs[0, :4].tolist() == [0x10, 0x32, 0x54, 0x76]
    assert torch.equal(exact(packed), matrix)


def test_fp4_scales_lie_where_the_cublas_manual_puts_them():
    packed = quantize_nvfp4(randn(200, 128) * torch.rand(200, 128, device=DEVICE) ** 8)
    for row, column in [(0, 0), (33, 2), (127, 7), (199, 5)]:
        tile = row // 128 * 2 + column // 4
        offset = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
        assert packed.tiled_scales.float()[offset] == packed.scales.float()[row, column]


def test_torch_accepts_the_shapes_of_nvfp4_operands():
    x, weights = (quantize_nvfp4(torch.empty(rows, 256, device="meta")) for rows in (16, 384))
    assert fp4_matmul(x, weights).shape == (16, 384)


def test_mxfp4_is_handed_over_as_torchs_cuda_recipe_asks(monkeypatch):
    """Against the rule in ScaledBlas.cpp. torch's meta kernel forgets that a byte holds two values."""
    signature, seen = inspect.signature(functional.scaled_mm), {}
    monkeypatch.setattr(functional, "scaled_mm", lambda *operands: seen.update(signature.bind(*operands).arguments))
    fp4_matmul(*(quantize_mxfp4(torch.empty(rows, 256, device="meta")) for rows in (16, 384)))
    assert (seen["mat_a"].shape, seen["mat_b"].shape, seen["mat_b"].stride()) == ((16, 128), (128, 384), (1, 128))
    for side, padded_rows in (("a", 128), ("b", 384)):
        assert (seen[f"scale_{side}"].numel(), seen[f"scale_{side}"].dtype) == (padded_rows * 8, torch.float8_e8m0fnu)
        assert (seen[f"scale_recipe_{side}"].name, seen[f"swizzle_{side}"].name) == ("BlockWise1x32", "SWIZZLE_32_4_4")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [32, 260, 2048])
@pytest.mark.parametrize("provider", PROVIDERS, ids=lambda provider: f"{provider.dtype} {provider.impl}")
def test_every_provider_at_full_size(provider, m):
    if reason := provider.why_unsupported(chip_of(torch.device("cuda", 0)).arch):
        pytest.skip(reason)
    assert_close(*multiply(provider, m, 4096, 4096), tolerance=0.02)
