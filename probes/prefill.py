"""Causal attention over a prompt. Each of torch's fused back ends is timed, and calibration takes the best."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..kernels.prefill import BACKENDS, prefill_attention, prefill_attention_reference
from ..roofline.operations import PrefillAttention
from .harness.bench import Bench, Scale
from .harness.case import Case, Trial, timings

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
_CHECKED_QUERIES = 16


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for impl in ["sdpa flash"] if scale == "cpu" else BACKENDS:
        for shape in SHAPES[scale]:
            op = PrefillAttention("bf16", *shape)
            for timing in timings(sustained=op.flops >= _SUSTAINED_FLOPS):
                yield Case(op, impl, partial(prepare, op, impl), timing)


def prepare(op: PrefillAttention, impl: str, bench: Bench) -> Trial:
    heads = [op.q_heads, op.kv_heads, op.kv_heads]
    # As a projection leaves them: a token's queries, keys and values side by side.
    projected = bench.randn(bench.copies(op.traffic), op.batch, op.tokens, sum(heads), op.head_dim)
    sets = [qkv.transpose(1, 2).split(heads, dim=1) for qkv in projected]

    def compare() -> tuple[Tensor, Tensor]:
        q, keys, values = sets[0]
        last = slice(-_CHECKED_QUERIES, None)
        return prefill_attention(impl, q, keys, values)[:, :, last], prefill_attention_reference(
            q[:, :, last], keys, values
        )

    return Trial([partial(prefill_attention, impl, *operands) for operands in sets], compare)
