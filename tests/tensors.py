"""What kernel tests share."""

import pytest
import torch
from hardware import DEVICE, HAS_GPU

from roofcast.kernels.launch import chip_of
from roofcast.probes.harness.bench import Bench

# The interpreter's BF16 arithmetic is wrong, so BF16 runs only on a card.
HALF_DTYPES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu)]

needs_fp8 = pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8 hardware")


def small_bench(dtype=torch.float16):
    """A device with so little cache that operands take few copies."""
    device = torch.device(DEVICE, 0) if HAS_GPU else torch.device(DEVICE)
    return Bench(device, chip_of(device), cache_bytes=2**14, free_bytes=2**30, dtype=dtype)


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_close(actual, expected, tolerance=0.01):
    """Row by row, so that one wrong row among thousands does not hide."""
    assert actual.shape == expected.shape
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    assert errors.max() <= tolerance
