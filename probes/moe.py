"""A layer of routed experts by token count, with mildly skewed routing."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..catalog.dtypes import Dtype
from ..kernels.formats import quantize_scaled
from ..kernels.int4 import quantize_int4
from ..kernels.moe import Weights, moe, moe_reference
from ..kernels.providers import TRITON
from ..roofline.operations import Moe
from .harness.bench import Bench, Scale
from .harness.case import TORCH, Case, Trial, spread_over, timings

# Hidden size, an expert's width, experts, and how many a token picks:
# Qwen3-30B-A3B, Qwen3-235B-A22B whole and split four ways, Qwen3.5-35B-A3B, and Mixtral 8x7B.
_LAYERS = ((2048, 768, 128, 8), (4096, 1536, 128, 8), (4096, 384, 128, 8), (2048, 512, 256, 8), (4096, 14336, 8, 2))
GRIDS: dict[Scale, tuple[tuple[Dtype, ...], tuple[tuple[int, int, int, int], ...], tuple[int, ...]]] = {
    "full": (("bf16", "fp8", "int4"), _LAYERS, (1, 4, 16, 64, 256, 1024, 8192)),
    "quick": (("bf16", "fp8", "int4"), _LAYERS[:1], (1, 16, 256, 8192)),
    "cpu": (("bf16",), ((512, 256, 16, 2),), (1, 8, 64)),
}
_SUSTAINED_TOKENS = 1024
_FIRST_FP8_ARCH = 89
_QUANTIZING_BYTES = 8  # a weight takes this many while it is quantised
_ROUTING_DRAWS = 32
_CHECKED_TOKENS = 3


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    for dtype, layer, tokens in product(*GRIDS[scale]):
        op = Moe(dtype, tokens, *layer)
        no_fp8 = (
            "needs compute capability 8.9 or later" if dtype == "fp8" and bench.chip.arch < _FIRST_FP8_ARCH else None
        )
        if bench.holds(op.experts * op.params_per_expert * _QUANTIZING_BYTES):
            for timing in timings(sustained=tokens >= _SUSTAINED_TOKENS):
                yield Case(op, impl, partial(prepare, op, impl), timing, unsupported=no_fp8)


def prepare(op: Moe, impl: str, bench: Bench) -> Trial:
    """One set of weights will do: each call sends its tokens to other experts, whose weights are cold."""
    layer = op.dtype, op.hidden, op.expert_ffn, op.experts
    gate_up, down = bench.keep(layer, lambda: random_experts(op, bench))
    x, logits, copies = bench.randn(op.tokens, op.hidden), typical_logits(op).to(bench.device), bench.copies(op.traffic)
    routings = [logits.roll(copy * op.experts // copies, dims=1) for copy in range(copies)]
    run = moe if impl == TRITON else moe_reference

    def compare() -> tuple[Tensor, Tensor]:
        some = spread_over(op.tokens, _CHECKED_TOKENS)
        return run(x, logits, gate_up, down, op.top_k)[some], moe_reference(
            x[some], logits[some], gate_up, down, op.top_k
        )

    # In FP8, activations are rounded to three bits of mantissa twice over.
    tolerance = 0.1 if op.dtype == "fp8" else 0.02
    return Trial([partial(run, x, routing, gate_up, down, op.top_k) for routing in routings], compare, tolerance)


def random_experts(op: Moe, bench: Bench) -> tuple[Weights, Weights]:
    def stack(n: int, k: int) -> Weights:
        weights = bench.random_weights(op.experts, n, k)
        if op.dtype == "fp8":
            return quantize_scaled(weights, rows=1)
        return quantize_int4(weights) if op.dtype == "int4" else weights

    return stack(2 * op.expert_ffn, op.hidden), stack(op.hidden, op.expert_ffn)


@lru_cache(maxsize=1)  # a model's layers ask in turn
def typical_logits(op: Moe) -> Tensor:
    """Router logits [tokens, experts] with Zipf popularity, drawn until they touch as many experts as expected."""
    rng = np.random.default_rng(0)
    popularity = -op.skew * np.log(np.arange(1, op.experts + 1))

    def surprise(logits: Tensor) -> float:
        return abs(len(np.unique(logits.topk(op.top_k).indices.numpy())) - op.experts_touched)

    draws = _ROUTING_DRAWS if op.experts_touched < op.experts - 0.5 else 1
    noise = rng.gumbel(size=(draws, op.tokens, op.experts))
    candidates: list[Tensor] = list(torch.from_numpy(popularity + noise).float())
    return min(candidates, key=surprise)
