"""A layer's small kernels, at the widths of Llama 3 8B.

Their operands are not rotated: in a model, each reads what the kernel before it has just written.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...kernels import elementwise as kernels, rope
from ...kernels.formats import Scaled
from ...kernels.providers import TRITON
from ...kernels.support import why_no_fp8
from ...roofline import operations
from ..harness.awkward import suited, why_no_rounding_to_fp8
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Pair, Trial

HIDDEN, FFN, HEADS, KV_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128
TOKENS: dict[Scale, tuple[int, ...]] = {
    "full": (1, 4, 16, 64, 256, 512, 1024, 2048, 4096, 8192),
    "quick": (1, 64, 1024, 8192),
    "cpu": (1, 16, 128),
}
_PAGE = 16


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    no_fp8 = why_no_fp8(bench.chip.arch) if impl == TRITON else None
    for tokens in TOKENS[scale]:
        yield from _cases_at(tokens, impl, no_fp8)


def awkward_cases(bench: Bench) -> Iterator[Case]:
    for tokens in suited(bench, [3], [1031]):
        yield from _cases_at(tokens, TRITON, why_no_rounding_to_fp8(bench))
        head_norm = operations.Elementwise("bf16", 5 * 4 * tokens * HEAD_DIM, tokens=tokens)
        yield Case(head_norm, "triton head norm", partial(_prepare_head_norm, tokens))


def _cases_at(tokens: int, impl: str, no_fp8: str | None) -> Iterator[Case]:
    yield Case(operations.add_rmsnorm(tokens, HIDDEN), impl, partial(prepare_norm, tokens, impl))
    yield Case(operations.rope_cache(tokens, HEADS, KV_HEADS, HEAD_DIM), impl, partial(prepare_rope, tokens, impl))
    yield Case(operations.silu_mul(tokens, FFN), impl, partial(prepare_silu, tokens, impl))
    yield Case(operations.quantize_fp8(tokens, HIDDEN), impl, partial(prepare_fp8, tokens, impl), unsupported=no_fp8)


def prepare_norm(tokens: int, impl: str, bench: Bench) -> Trial:
    operands = bench.randn(tokens, HIDDEN), bench.randn(tokens, HIDDEN), bench.randn(HIDDEN)
    call = partial(kernels.add_rmsnorm if impl == TRITON else kernels.add_rmsnorm_reference, *operands)
    return Trial.against(lambda: torch.cat(kernels.add_rmsnorm_reference(*operands)), [call], torch.cat)


def prepare_silu(tokens: int, impl: str, bench: Bench) -> Trial:
    gate_up = bench.randn(tokens, 2 * FFN)
    call = partial(kernels.silu_mul if impl == TRITON else kernels.silu_mul_reference, gate_up)
    return Trial.against(lambda: kernels.silu_mul_reference(gate_up.float()), [call])


def prepare_fp8(tokens: int, impl: str, bench: Bench) -> Trial:
    x = bench.randn(tokens, HIDDEN)
    call = partial(kernels.quantize_fp8 if impl == TRITON else kernels.quantize_fp8_reference, x)
    return Trial.against(lambda: x, [call], Scaled.dequantize, tolerance=0.04)  # three bits of mantissa


def prepare_rope(tokens: int, impl: str, bench: Bench) -> Trial:
    positions = torch.arange(tokens, device=bench.device, dtype=torch.int32)
    rotations = rope.rotations_at(positions, HEAD_DIM)
    qkv = bench.randn(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM)
    keys, values = bench.randn(2, tokens // _PAGE + 1, KV_HEADS, _PAGE, HEAD_DIM)
    run = rope.rope_cache if impl == TRITON else rope.rope_cache_reference

    def written_by(function: Callable[..., None]) -> Tensor:
        own_qkv, own_keys, own_values = qkv.clone(), keys.clone(), values.clone()
        function(own_qkv, rotations, positions, own_keys, own_values)
        return torch.cat([tensor.view(-1, HEAD_DIM) for tensor in (own_qkv, own_keys, own_values)])

    def call() -> tuple[Tensor, Tensor]:
        run(qkv, rotations, positions, keys, values)
        return keys, values

    def judge(pools: tuple[Tensor, Tensor]) -> Pair:
        """Timed calls rotate in place over and over, so the cache must hold whatever the last one left."""
        return torch.cat([pool[positions // _PAGE, :, positions % _PAGE] for pool in pools], dim=1), qkv[:, HEADS:]

    return Trial([call], lambda: (written_by(run), written_by(rope.rope_cache_reference)), judge=judge)


def _prepare_head_norm(tokens: int, bench: Bench) -> Trial:
    """On five of a projection's seven heads. The other two must be left alone."""
    heads, gain = bench.randn(tokens, 7, HEAD_DIM), bench.randn(HEAD_DIM)

    def normed(norm: Callable[[Tensor, Tensor], None]) -> Tensor:
        own = heads.clone()
        norm(own[:, :5], gain)
        return own

    return Trial.against(partial(normed, kernels.norm_heads_reference), [partial(normed, kernels.norm_heads)])
