"""A layer of routed experts by token count, with mildly skewed routing."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor

from ...catalog.dtypes import BYTES_PER_ELEMENT, Dtype
from ...kernels.formats import quantize_scaled
from ...kernels.int4 import quantize_int4
from ...kernels.moe import Weights, moe, moe_reference
from ...kernels.providers import TRITON
from ...kernels.support import why_no_fp8
from ...roofline.operations import Moe
from ..harness.awkward import suited, why_no_rounding_to_fp8
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Trial, timings

# Hidden size, an expert's width, experts, and how many a token picks:
# Qwen3-30B-A3B, Qwen3-235B-A22B whole and split four ways, Qwen3.5-35B-A3B, and Mixtral 8x7B.
_LAYERS = ((2048, 768, 128, 8), (4096, 1536, 128, 8), (4096, 384, 128, 8), (2048, 512, 256, 8), (4096, 14336, 8, 2))
GRIDS: dict[Scale, tuple[tuple[Dtype, ...], tuple[tuple[int, int, int, int], ...], tuple[int, ...]]] = {
    "full": (("bf16", "fp8", "int4"), _LAYERS, (1, 4, 16, 64, 256, 1024, 8192)),
    "quick": (("bf16", "fp8", "int4"), _LAYERS[:1], (1, 16, 256, 8192)),
    "cpu": (("bf16",), ((512, 256, 16, 2),), (1, 8, 64)),
}
_SUSTAINED_TOKENS = 1024
_QUANTIZING_BYTES = 8  # a weight takes this many while it is quantised
_ROUTING_DRAWS = 32


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    for dtype, layer, tokens in product(*GRIDS[scale]):
        op = Moe(dtype, tokens, *layer)
        no_fp8 = why_no_fp8(bench.chip.arch) if dtype == "fp8" else None
        too_large = bench.why_too_large(
            op.experts * op.params_per_expert * (2 if dtype == "bf16" else _QUANTIZING_BYTES)
        )
        for timing in timings(sustained=tokens >= _SUSTAINED_TOKENS):
            # The first method let calls share experts, which a large cache then served.
            yield Case(op, impl, partial(prepare, op, impl), timing, unsupported=no_fp8, too_large=too_large, method=2)


def awkward_cases(bench: Bench) -> Iterator[Case]:
    large = (17, 2048, 384, 60, 4), (300, 1152, 640, 24, 3), (2049, 1152, 640, 10, 3)
    for dtype, shape in product(GRIDS["full"][0], suited(bench, [(3, 128, 128, 6, 2)], large)):
        op, unsupported = Moe(dtype, *shape), why_no_rounding_to_fp8(bench) if dtype == "fp8" else None
        yield Case(op, TRITON, partial(prepare, op, TRITON), unsupported=unsupported)


def prepare(op: Moe, impl: str, bench: Bench, peer: Callable[..., Tensor] = moe_reference) -> Trial:
    """No two calls share an expert: they take turns within a layer, and then move on to a copy of it."""
    expert_bytes = op.params_per_expert * BYTES_PER_ELEMENT[op.dtype]

    def build_layers() -> list[tuple[Weights, Weights]]:
        gate_up, down = random_experts(op, bench)
        copies = bench.copies(op.experts * expert_bytes / 2)  # the turns use at least half of each
        return [(gate_up, down), *((gate_up.clone(), down.clone()) for _ in range(copies - 1))]

    layers = bench.keep((op.dtype, op.hidden, op.expert_ffn, op.experts), build_layers)
    x, (logits, touched) = bench.randn(op.tokens, op.hidden), _touching_the_first(typical_logits(op), op.top_k)
    turns = list(islice(product(layers, range(op.experts // touched)), bench.copies(touched * expert_bytes)))
    operands = [(x, logits.roll(turn * touched, dims=1).to(bench.device), *layer, op.top_k) for layer, turn in turns]
    return Trial.against(
        partial(moe_reference, *operands[-1]),
        [partial(moe if impl == TRITON else peer, *each) for each in operands],
        tolerance=0.1 if op.dtype == "fp8" else 0.02,  # in FP8, activations are rounded to three bits twice over
        lap_bytes=len(turns) * touched * expert_bytes,
    )


def _touching_the_first(logits: Tensor, top_k: int) -> tuple[Tensor, int]:
    """The same routing with the experts in use renumbered from 0, and how many they are."""
    is_picked = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.topk(top_k).indices, True)
    in_use = is_picked.any(dim=0)
    # The others are lowered, because a kernel and its reference might settle a tie differently.
    return logits.where(is_picked, logits - 1)[:, in_use.argsort(descending=True, stable=True)], int(in_use.sum())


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
