"""Causal attention over a prompt. Each of torch's fused back ends is timed, and calibration takes the best."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...kernels.prefill import BACKENDS, prefill_attention, prefill_attention_reference
from ...roofline.operations import PrefillAttention
from ..harness.awkward import NO_GPU, suited
from ..harness.bench import Bench, Scale
from ..harness.case import Case, Trial, timings

# Batch, tokens, query heads, KV heads and head size.
SHAPES: dict[Scale, list[tuple[int, int, int, int, int]]] = {
    "full": [
        *((1, tokens, 32, 8, 128) for tokens in (256, 512, 1024, 2048, 4096, 8192, 32768)),
        *((1, tokens, *layout) for layout in ((8, 1, 128), (32, 8, 64), (16, 8, 256)) for tokens in (512, 4096)),
        (8, 256, 32, 8, 128),
        (8, 1024, 32, 8, 128),
    ],
    "quick": [(1, tokens, 32, 8, 128) for tokens in (256, 1024, 8192)],
    "cpu": [(1, tokens, 16, 8, 128) for tokens in (64, 128, 256)],
}
_SUSTAINED_FLOPS = 3e10  # enough to reach the power limit
_SCORES_AT_ONCE = 2**27


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for impl in ["sdpa flash"] if scale == "cpu" else BACKENDS:
        for shape in SHAPES[scale]:
            op = PrefillAttention("bf16", *shape)
            for timing in timings(sustained=op.flops >= _SUSTAINED_FLOPS):
                yield Case(op, impl, partial(prepare, op, impl), timing)


def awkward_cases(bench: Bench) -> Iterator[Case]:
    for impl in BACKENDS:
        unsupported = NO_GPU if bench.is_cpu and impl != "sdpa flash" else None
        for shape in suited(bench, [(2, 37, 6, 2, 64)], [(3, 1031, 28, 4, 128)]):
            op = PrefillAttention("bf16", *shape)
            yield Case(op, impl, partial(prepare, op, impl), unsupported=unsupported)


def prepare(op: PrefillAttention, impl: str, bench: Bench) -> Trial:
    heads = [op.q_heads, op.kv_heads, op.kv_heads]
    # As a projection leaves them: a token's queries, keys and values side by side.
    shape = op.batch, op.tokens, sum(heads), op.head_dim
    projected = bench.randn(bench.copies(2 * math.prod(shape)), *shape)
    sets = [qkv.transpose(1, 2).split(heads, dim=1) for qkv in projected]

    calls = [partial(prefill_attention, impl, *operands) for operands in sets]
    return Trial.against(partial(_reference, *sets[-1]), calls, lap_bytes=projected.nbytes)


def _reference(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A few queries at a time, against the keys that they can see."""
    batch, heads, tokens, _ = q.shape
    step = max(_SCORES_AT_ONCE // (batch * heads * tokens), 1)
    pieces = [
        prefill_attention_reference(q[:, :, end - step : end], keys[:, :, :end], values[:, :, :end])
        for end in range(step, tokens + step, step)
    ]
    return torch.cat(pieces, dim=2)
