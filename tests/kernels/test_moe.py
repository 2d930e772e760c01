import pytest
import torch
from hardware import HAS_GPU
from tensors import HALF_DTYPES, assert_close, needs_fp8, randn

from roofcast.kernels.elementwise import quantize_fp8_reference
from roofcast.kernels.int4 import quantize_int4
from roofcast.kernels.moe import moe, moe_reference, route

FORMATS = [
    pytest.param(lambda weights: weights, 0.02, id="16-bit"),
    pytest.param(quantize_int4, 0.02, id="int4"),
    pytest.param(lambda weights: quantize_int4(weights, zero_points=True), 0.02, id="int4 with zero points"),
    # Activations are rounded to FP8 twice, and the interpreter rounds crudely.
    pytest.param(quantize_fp8_reference, 0.1 if HAS_GPU else 0.3, id="fp8", marks=needs_fp8),
]


def test_routing_lists_each_pick_under_its_expert():
    logits = randn(9, 6, dtype=torch.float32)
    best, experts = logits.topk(3)
    routing = route(logits, 3)
    torch.testing.assert_close(routing.weights, best.softmax(-1))
    for expert, count in enumerate(routing.counts.tolist()):
        assert sorted(routing.picks[expert, :count].tolist()) == (experts.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("quantize", "tolerance"), FORMATS)
@pytest.mark.parametrize(
    ("tokens", "hidden", "ffn", "experts", "top_k"),
    [(1, 256, 128, 6, 3), (20, 128, 128, 12, 2), pytest.param(2000, 2048, 768, 128, 8, marks=pytest.mark.gpu)],
)
def test_matches_the_reference(tokens, hidden, ffn, experts, top_k, quantize, tolerance, dtype):
    logits = randn(tokens, experts, dtype=torch.float32)
    logits[:, 1] += 9  # one expert overflows a tile
    logits[:, 2] -= 9  # and one has no tokens
    gate_up = quantize(randn(experts, 2 * ffn, hidden, dtype=dtype) * hidden**-0.5)
    down = quantize(randn(experts, hidden, ffn, dtype=dtype) * ffn**-0.5)
    operands = randn(tokens, hidden, dtype=dtype), logits, gate_up, down, top_k
    assert_close(moe(*operands), moe_reference(*operands), tolerance)
