"""The kernels that a replayed model runs on: those that the probes time on a card, or their torch references."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...kernels import elementwise, moe, paged_decode, rope
from ...kernels.formats import matmul_reference
from ...kernels.prefill import prefill_attention
from .weights import MULTIPLIERS, Projection

# A fixed scale, as per-tensor FP8 checkpoints have. It suits activations up to 28, and a norm leaves them near 1.
_ACTIVATION_SCALE = 1 / 16


@dataclass(frozen=True)
class KernelSet:
    project: Callable[[Tensor, Projection], Tensor]
    add_rmsnorm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    norm_heads: Callable[[Tensor, Tensor], None]
    rope_cache: Callable[[Tensor, Tensor | None, Tensor | None, Tensor, Tensor], None]
    decode: Callable[[Tensor, paged_decode.PagedCache, int | None], Tensor]
    prefill: Callable[[Tensor, Tensor, Tensor], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    moe: Callable[[Tensor, Tensor, moe.Weights, moe.Weights, int], Tensor]


def card_kernels(device: torch.device, prefill_impl: str) -> KernelSet:
    scale = torch.full((1, 1), _ACTIVATION_SCALE, device=device)

    def project(x: Tensor, projection: Projection) -> Tensor:
        inputs = elementwise.quantize_fp8(x, scale) if projection.dtype == "fp8" else x
        return MULTIPLIERS[projection.dtype].multiply(inputs, projection.weights)

    return KernelSet(
        project=project,
        add_rmsnorm=elementwise.add_rmsnorm,
        norm_heads=elementwise.norm_heads,
        rope_cache=rope.rope_cache,
        decode=paged_decode.paged_decode,
        prefill=partial(prefill_attention, prefill_impl),
        silu_mul=elementwise.silu_mul,
        moe=moe.moe,
    )


def cpu_kernels() -> KernelSet:
    def project(x: Tensor, projection: Projection) -> Tensor:
        weights = projection.weights
        return x @ weights.T if isinstance(weights, Tensor) else matmul_reference(x, weights).to(x.dtype)

    return KernelSet(
        project=project,
        add_rmsnorm=elementwise.add_rmsnorm_reference,
        norm_heads=elementwise.norm_heads_reference,
        rope_cache=rope.rope_cache_reference,
        decode=lambda q, cache, window: paged_decode.paged_decode_reference(q, cache, window).to(q.dtype),
        prefill=partial(prefill_attention, "sdpa flash"),
        silu_mul=elementwise.silu_mul_reference,
        moe=lambda x, *operands: moe.moe_reference(x, *operands).to(x.dtype),
    )
