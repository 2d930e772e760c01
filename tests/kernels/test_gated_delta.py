"""The gated delta rule, against its definition run one token and one head at a time in FP64."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hardware import DEVICE
from tensors import HALF_DTYPES, assert_close, small_bench

from roofcast.kernels import gated_delta
from roofcast.probes.suite.gated_delta import random_inputs
from roofcast.roofline.operations import GatedDeltaPrefill

DECODERS = [gated_delta.delta_decode, gated_delta.delta_decode_reference]
PREFILLERS = [gated_delta.delta_prefill, gated_delta.delta_prefill_reference]


def by_definition(inputs, state):
    q, k, v, gates, betas = (part.double().cpu() for part in vars(inputs).values())
    (batch, tokens, heads, dim), state, out = v.shape, state.double().cpu(), torch.empty_like(v)
    for sequence, head, token in product(range(batch), range(heads), range(tokens)):
        at, shared = (sequence, token, head), (sequence, token, head * k.shape[2] // heads)
        forget = gates[at].exp() * (torch.eye(dim) - betas[at] * torch.outer(k[shared], k[shared]))
        state[sequence, head] = state[sequence, head] @ forget + betas[at] * torch.outer(v[at], k[shared])
        out[at] = state[sequence, head] @ q[shared] / dim**0.5
    return out, state


def check(kernel, inputs):
    batch, _, heads, dim = inputs.v.shape
    state = torch.randn(batch, heads, dim, dim, device=DEVICE)
    expected, expected_state = by_definition(inputs, state)
    tolerance = 0.03 if inputs.v.dtype == torch.bfloat16 else 0.01
    assert_close(kernel(inputs, state, state).cpu(), expected, tolerance)
    assert_close(state.cpu(), expected_state, tolerance)


def drawn(*shape, dtype=torch.float16):
    return random_inputs(GatedDeltaPrefill("bf16", *shape), small_bench(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kernel", DECODERS + PREFILLERS)
def test_one_token(kernel, dtype):
    check(kernel, drawn(2, 1, 2, 6, 64, dtype=dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kernel", PREFILLERS)
@pytest.mark.parametrize("shape", [(2, 70, 2, 4, 64), (1, 64, 1, 1, 128), (1, 300, 1, 3, 64)])
def test_a_prompt(kernel, shape, dtype):
    check(kernel, drawn(*shape, dtype=dtype))


@pytest.mark.parametrize("kernel", PREFILLERS)
def test_keys_that_are_alike_do_not_overflow(kernel):
    inputs = drawn(1, 128, 1, 1, 64)
    alike = torch.nn.functional.normalize(inputs.k + 4 * inputs.k[:, :1], dim=-1)
    check(kernel, replace(inputs, k=alike, betas=torch.full_like(inputs.betas, 0.95)))


@pytest.mark.parametrize("kernel", PREFILLERS)
def test_gates_that_forget_nearly_everything(kernel):
    inputs = drawn(1, 100, 1, 2, 64)
    check(kernel, replace(inputs, q=inputs.k, gates=1000 * inputs.gates))
