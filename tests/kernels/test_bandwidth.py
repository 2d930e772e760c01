import pytest
import torch
from hardware import DEVICE
from tensors import randn

from roofcast.kernels import bandwidth

SIZES = [1000, 3 * bandwidth.READ_BLOCK + 17, pytest.param(2**28, marks=pytest.mark.gpu)]


def poisoned(size):
    return torch.full((size,), torch.nan, device=DEVICE)


@pytest.mark.parametrize("size", SIZES)
def test_read_sums_every_element(size):
    source = randn(size, dtype=torch.float32).abs()
    sums = bandwidth.read(source)
    torch.testing.assert_close(sums, bandwidth.read_reference(source), rtol=1e-4, atol=0)
    assert sums.double().sum().item() == pytest.approx(source.double().sum().item(), rel=1e-5)


@pytest.mark.parametrize("size", SIZES)
def test_write_copy_and_triad_fill_their_whole_target(size):
    a, b = randn(2, size, dtype=torch.float32).clone()
    torch.testing.assert_close(bandwidth.write(poisoned(size)), bandwidth.write_reference(poisoned(size)))
    assert torch.equal(bandwidth.copy(poisoned(size), a), a)
    torch.testing.assert_close(bandwidth.triad(poisoned(size), a, b), a + 3 * b)


def test_touch_sets_its_flag():
    assert bandwidth.touch(poisoned(1)).item() == 1
