import pytest
import torch
from hardware import DEVICE
from tensors import assert_close, needs_fp8, randn

from roofcast.kernels.formats import FP8
from roofcast.kernels.rope import rope_cache, rope_cache_reference, rotations_at

SLOTS = [47, 0, 16, 17, 33]


@pytest.mark.parametrize("pool_dtype", [torch.float16, pytest.param(FP8, marks=[pytest.mark.gpu, needs_fp8])])
@pytest.mark.parametrize(("rotate", "write"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 4, 64), (21, 3, 128), (2, 1, 64)])
def test_rotates_in_place_and_writes_only_its_slots(heads, kv_heads, head_dim, rotate, write, pool_dtype):
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=DEVICE)
    options = rotations_at(slots, head_dim) if rotate else None, slots if write else None
    qkv, pools = randn(5, heads + 2 * kv_heads, head_dim), randn(2, 3, kv_heads, 16, head_dim, dtype=pool_dtype)
    expected_qkv, expected_pools = qkv.clone(), pools.clone()
    rope_cache(qkv, *options, *pools)
    rope_cache_reference(expected_qkv, *options, *expected_pools)
    assert_close(qkv, expected_qkv)
    assert_close(pools, expected_pools, 0.06 if pool_dtype == FP8 else 0.01)


def test_a_score_depends_only_on_the_distance_between_positions():
    def score(query_at, key_at):
        qkv = same.clone()
        rope_cache(qkv, rotations_at(torch.tensor([query_at, key_at], device=DEVICE), 64), None, *pools)
        return (qkv[0, 0] @ qkv[1, 1]).item()

    same, pools = randn(2, 3, 64, dtype=torch.float32), randn(2, 1, 1, 16, 64)
    assert score(9, 2) == pytest.approx(score(107, 100), abs=1e-3)
    assert score(9, 2) != pytest.approx(score(9, 3), abs=1e-2)
