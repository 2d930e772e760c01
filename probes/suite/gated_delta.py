"""The gated delta rule of a recurrent layer: decode by batch, and prefill by prompt length."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...kernels import gated_delta as kernels
from ...kernels.providers import TRITON
from ...roofline.operations import GatedDeltaDecode, GatedDeltaPrefill
from ..harness.awkward import suited
from ..harness.bench import Bench, Scale
from ..harness.case import TORCH, Case, Trial

Delta = GatedDeltaDecode | GatedDeltaPrefill
Kernel = Callable[[kernels.DeltaInputs, Tensor, Tensor], Tensor]
Peer = Callable[[kernels.DeltaInputs, Tensor], tuple[Tensor, Tensor]]  # it gives the output and the new state

# Key heads, value heads and head size: Qwen3.5-35B-A3B, Qwen3.5-122B-A10B, and the first split four ways.
_LAYOUTS = ((16, 32, 128), (16, 64, 128), (4, 8, 128))
# Layouts, the batches of decode, and the batch and tokens of prefill.
_GRIDS: dict[Scale, tuple[tuple[tuple[int, int, int], ...], tuple[int, ...], tuple[tuple[int, int], ...]]] = {
    "full": (_LAYOUTS, (1, 4, 16, 64, 256), ((1, 64), (1, 256), (1, 1024), (1, 4096), (1, 8192), (8, 256), (8, 1024))),
    "quick": (_LAYOUTS[:1], (1, 16, 256), ((1, 256), (1, 1024), (1, 8192))),
    "cpu": (((2, 4, 128),), (1, 8), ((1, 64), (1, 256))),
}
_KERNELS: dict[type[Delta], tuple[Kernel, Kernel]] = {
    GatedDeltaDecode: (kernels.delta_decode, kernels.delta_decode_reference),
    GatedDeltaPrefill: (kernels.delta_prefill, kernels.delta_prefill_reference),
}
_CHECKING_COPIES = 6  # the check holds inputs, answers and states in FP32, some of them twice


def operations(scale: Scale) -> Iterator[Delta]:
    layouts, batches, prompts = _GRIDS[scale]
    yield from (GatedDeltaDecode("bf16", batch, 1, *layout) for layout, batch in product(layouts, batches))
    yield from (GatedDeltaPrefill("bf16", *prompt, *layout) for layout, prompt in product(layouts, prompts))


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    impl = TORCH if scale == "cpu" else TRITON
    for op in operations(scale):
        too_large = bench.why_too_large(_CHECKING_COPIES * op.traffic / 2)
        yield Case(op, impl, partial(prepare, op, impl=impl), too_large=too_large)


def awkward_cases(bench: Bench) -> Iterator[Case]:
    for batch, tokens, *layout in suited(bench, [(2, 70, 1, 3, 64)], [(3, 1031, 16, 48, 128)]):
        for op in GatedDeltaDecode("bf16", batch, 1, *layout), GatedDeltaPrefill("bf16", batch, tokens, *layout):
            yield Case(op, TRITON, partial(prepare, op))


def prepare(op: Delta, bench: Bench, impl: str = TRITON, peer: Peer | None = None) -> Trial:
    """States are cold and inputs are warm, as for a matmul's weights and activations.

    Each call writes its state beside the one that it read, so that every timed call has the same answer.
    """
    ours, reference = _KERNELS[type(op)]
    inputs, warm_bytes = random_inputs(op, bench), op.traffic - op.cold_bytes
    copies = max(math.ceil((bench.cold_bytes - warm_bytes) / op.cold_bytes), 2)
    states = bench.randn(copies, 2, op.batch, op.value_heads, op.head_dim, op.head_dim, dtype=torch.float32)

    def call(function: Kernel, state: Tensor, new_state: Tensor) -> tuple[Tensor, Tensor]:
        return function(inputs, state, new_state), new_state

    def as_rows(output: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([part.float().reshape(-1, op.head_dim) for part in output])

    if peer:
        calls = [partial(peer, inputs, state) for state in states.flatten(0, 1)]
    else:
        calls = [partial(call, ours if impl == TRITON else reference, old, new) for new, old in states]
    return Trial.against(
        lambda: as_rows(call(reference, states[-1, 1], torch.empty_like(states[-1, 1]))),
        calls,
        as_rows,
        tolerance=0.03,  # a chunk rounds its state, its errors and its updates to 16 bits in turn
        lap_bytes=copies * op.cold_bytes + warm_bytes,
    )


def random_inputs(op: Delta, bench: Bench) -> kernels.DeltaInputs:
    """Gates are mild, so that a state still matters many chunks later."""
    shape = op.batch, op.tokens
    q, k = (normalize(bench.randn(*shape, op.key_heads, op.head_dim), dim=-1) for _ in range(2))
    gates, betas = (bench.randn(*shape, op.value_heads, dtype=torch.float32).sigmoid() for _ in range(2))
    return kernels.DeltaInputs(q, k, bench.randn(*shape, op.value_heads, op.head_dim), -gates / 100, betas)
