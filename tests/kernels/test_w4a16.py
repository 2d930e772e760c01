import pytest
import torch
from hardware import DEVICE, HAS_GPU
from tensors import HALF_DTYPES, assert_close, randn

from roofcast.kernels.formats import matmul_reference
from roofcast.kernels.int4 import GROUP, quantize_int4
from roofcast.kernels.launch import Chip
from roofcast.kernels.w4a16 import Config, w4a16


def test_a_weight_takes_four_bits_and_a_share_of_its_scale():
    weights = quantize_int4(randn(32, 4 * GROUP))
    assert weights.words.nbytes + weights.scales.nbytes == 32 * 4 * (GROUP // 2 + 2)
    assert weights.shape == (32, 4 * GROUP)


@pytest.mark.parametrize("zero_points", [False, True])
def test_every_weight_comes_back_within_half_a_level(zero_points):
    magnitudes = torch.logspace(-2, 1, 48 * 3, device=DEVICE).view(48, 3, 1)
    groups = (randn(48, 3, GROUP, dtype=torch.float32) + 1) * magnitudes
    restored = quantize_int4(groups.flatten(1), zero_points=zero_points).dequantize().view_as(groups)
    span = groups.amax(-1) - groups.amin(-1) if zero_points else 2 * groups.abs().amax(-1)
    assert ((restored - groups).abs().amax(-1) <= 0.501 * span / 15).all()


def test_a_shape_that_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="k=100"):
        quantize_int4(randn(16, 100))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 1024), (19, 144, 384), (130, 32, 256)])
def test_matches_the_reference(m, n, k, zero_points, dtype):
    x, weights = randn(m, k, dtype=dtype), quantize_int4(randn(n, k, dtype=dtype) + 0.5, zero_points=zero_points)
    assert_close(w4a16(x, weights), matmul_reference(x, weights))


@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize("splits", [1, 2, 3, 5])
def test_splits_need_not_divide_the_groups(splits, tma, monkeypatch):
    monkeypatch.setattr(Config, "splits", lambda *shape: splits)
    if not HAS_GPU:
        monkeypatch.setattr(Chip, "has_tma", True)
    x, weights = randn(5, 5 * GROUP), quantize_int4(randn(80, 5 * GROUP))
    config = Config(block_m=16, block_n=64, warps=4, stages=3, per_sm=1, tma=tma)
    assert_close(w4a16(x, weights, config), matmul_reference(x, weights))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 33, 64, 128, 257, 1024, 8192])
@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (28672, 4096), (4096, 14336)])
def test_full_size(m, n, k):
    x, weights = randn(m, k, dtype=torch.bfloat16), quantize_int4(randn(n, k, dtype=torch.bfloat16))
    assert_close(w4a16(x, weights), matmul_reference(x, weights))
