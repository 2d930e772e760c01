"""The gated delta rule, the recurrence of Qwen3-Next's and Qwen3.5's linear attention (Yang et al., arXiv:2412.06464).

For each token, a head's state S [value, key] decays, is corrected towards the token's value, and answers its query:

    S = exp(gate) S;    S += beta (v - S k) k';    out = S q / sqrt(head_dim)
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Chip, await_inputs, chip_of, launch, launch_early
from .settings import band, tuned

CHUNK = 64

_CHUNK, _DOUBLINGS = tl.constexpr(CHUNK), tl.constexpr(CHUNK.bit_length() - 1)
_DECODE_LADDERS = {"rows": (8, 16, 32, 64), "warps": (1, 2, 4, 8)}
_PREFILL_LADDERS = {"rows": (16, 32, 64), "warps": (4, 8), "stages": (1, 2, 3)}


@dataclass(frozen=True)
class DeltaInputs:
    """A batch of equally long runs of tokens. Each tensor is contiguous."""

    q: Tensor  # [batch, tokens, key heads, head_dim], each of length 1
    k: Tensor
    v: Tensor  # [batch, tokens, value heads, head_dim]
    gates: Tensor  # FP32 [batch, tokens, value heads]: the logarithm of the decay
    betas: Tensor  # the same shape, from 0 to 1


@dataclass(frozen=True)
class Config:
    rows: int  # of a head's state, for each program
    warps: int
    stages: int = 1


def choose_prefill_config(heads: int, head_dim: int, chip: Chip) -> Config:
    """Chunks follow one another, so a few heads are cut into thinner slices to keep the SMs busy."""
    rows = next((rows for rows in (64, 32) if 4 * heads * head_dim // rows >= 3 * chip.sms), 16)
    return Config(rows, 4, 3 if chip.has_large_shared else 2)


def delta_decode(inputs: DeltaInputs, state: Tensor, new_state: Tensor) -> Tensor:
    """One token of each sequence. The FP32 states are [batch, value heads, head_dim, head_dim], and may be the same."""
    batch, _, heads, head_dim = inputs.v.shape
    config = tuned("gated delta decode", Config(32, 4), _DECODE_LADDERS)
    out = torch.empty_like(inputs.v)
    launch(
        _delta_decode, (batch * heads * head_dim // config.rows,),
        inputs.q, inputs.k, inputs.v, inputs.gates, inputs.betas, state, new_state, out, heads // inputs.k.shape[2],
        DIM=head_dim, ROWS=config.rows, num_warps=config.warps,
    )  # fmt: skip
    return out


def delta_decode_reference(inputs: DeltaInputs, state: Tensor, new_state: Tensor) -> Tensor:
    q, k, v, gates, betas = _by_value_head(inputs)
    state = state * gates.exp()[..., None]
    state += (betas[..., None] * (v - k @ state.mT)).mT @ k
    new_state.copy_(state)
    return (q @ state.mT).transpose(1, 2)


def delta_prefill(inputs: DeltaInputs, state: Tensor, new_state: Tensor) -> Tensor:
    """Any number of tokens, in chunks of 64.

    The first kernel works out, for all chunks at once, how a chunk's tokens act on each other. The second carries the
    state through the chunks in registers, so no state but the last is written to memory.
    """
    batch, tokens, heads, head_dim = inputs.v.shape
    chip, chunks, group = chip_of(inputs.v.device), triton.cdiv(tokens, CHUNK), heads // inputs.k.shape[2]
    problems = f"gated delta prefill, heads {band(batch * heads, (16, 64))}"
    config = tuned(problems, choose_prefill_config(batch * heads, head_dim, chip), _PREFILL_LADDERS)
    solves, scores = inputs.v.new_empty(2, batch * heads, chunks, CHUNK, CHUNK)
    decays, out = inputs.gates.new_empty(batch * heads, chunks, CHUNK), torch.empty_like(inputs.v)
    launch(
        _within_chunks, (batch * heads * chunks,),
        inputs.q, inputs.k, inputs.gates, inputs.betas, solves, scores, decays, tokens, heads, group,
        DIM=head_dim, ARCH=chip.arch, num_warps=4,
    )  # fmt: skip
    launch_early(
        _across_chunks, (batch * heads * head_dim // config.rows,), chip,
        inputs.q, inputs.k, inputs.v, solves, scores, decays, state, new_state, out, tokens, heads, group,
        DIM=head_dim, ROWS=config.rows, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return out


def delta_prefill_reference(inputs: DeltaInputs, state: Tensor, new_state: Tensor) -> Tensor:
    """In chunks too, since a step for each token would take longer than the rest of a probe."""
    outputs = []
    for q, k, v, gates, betas in zip(
        *(torch.split(part, 4 * CHUNK, dim=2) for part in _by_value_head(inputs)), strict=True
    ):
        logs, betas = gates.cumsum(-1)[..., None], betas[..., None]
        between = (logs - logs.mT).clamp(max=0).exp().tril()
        errors = betas * (v - logs.exp() * k @ state.mT)
        updates = torch.linalg.solve_triangular(betas * between * (k @ k.mT), errors, upper=False, unitriangular=True)
        outputs.append(logs.exp() * q @ state.mT + between * (q @ k.mT) @ updates)
        state = logs[:, :, -1:].exp() * state + ((logs[:, :, -1:] - logs).exp() * updates).mT @ k
    new_state.copy_(state)
    return torch.cat(outputs, dim=2).transpose(1, 2)


def _by_value_head(inputs: DeltaInputs) -> list[Tensor]:
    """Each input in FP32 as [batch, value heads, tokens, ...], with the queries scaled."""
    group = inputs.v.shape[2] // inputs.k.shape[2]
    q, k = (part.float().repeat_interleave(group, dim=2) for part in (inputs.q, inputs.k))
    return [part.transpose(1, 2) for part in (q * q.shape[-1] ** -0.5, k, inputs.v.float(), inputs.gates, inputs.betas)]


@triton.jit(do_not_specialize=["group"])
def _delta_decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, gates: tl.tensor, betas: tl.tensor,
    state: tl.tensor, new_state: tl.tensor, out: tl.tensor, group: int, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The rows of a state are independent of each other. They and the heads count across the batch."""
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)
    head = tl.program_id(0) * ROWS // DIM
    cells = rows.to(tl.int64)[:, None] * DIM + dims[None, :]
    key = tl.load(k + head // group * DIM + dims).to(tl.float32)[None, :]
    query = tl.load(q + head // group * DIM + dims).to(tl.float32)[None, :]
    tile = tl.load(state + cells) * tl.exp(tl.load(gates + head))
    update = tl.load(betas + head) * (tl.load(v + rows) - tl.sum(tile * key, 1))
    tile += update[:, None] * key
    tl.store(new_state + cells, tile)
    tl.store(out + rows, tl.sum(tile * query, 1) * DIM**-0.5)


@triton.jit(do_not_specialize=["tokens", "heads", "group"])
def _within_chunks(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, betas: tl.tensor,
    solves: tl.tensor, scores: tl.tensor, decays: tl.tensor, tokens: int, heads: int, group: int,
    DIM: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk of one head, stores three things that do not depend on the state.

    `decays` is the running sum of the gates, `scores` the decayed causal products of queries and keys, and `solves` the
    matrix that turns each token's error against the chunk's first state into its update.
    """
    head, chunks = tl.program_id(0) % heads, tl.cdiv(tokens, _CHUNK)  # heads that share keys run side by side
    sequence, chunk = tl.program_id(0) // heads // chunks, tl.program_id(0) // heads % chunks
    steps = tl.arange(0, _CHUNK)
    is_token = chunk * _CHUNK + steps < tokens
    slots = (sequence * tokens + chunk * _CHUNK + steps).to(tl.int64)
    await_inputs(ARCH)  # which lets the second kernel get ready

    key_cells = (slots * (heads // group) + head // group)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    keys, queries = tl.load(k + key_cells, is_token[:, None], 0.0), tl.load(q + key_cells, is_token[:, None], 0.0)
    logs = tl.cumsum(tl.load(gates + slots * heads + head, is_token, 0.0), 0)
    beta = tl.load(betas + slots * heads + head, is_token, 0.0)
    between = tl.exp(tl.where(steps[:, None] >= steps[None, :], logs[:, None] - logs[None, :], float("-inf")))

    rows = ((sequence * heads + head) * chunks + chunk).to(tl.int64) * _CHUNK + steps
    tl.store(decays + rows, logs)
    tl.store(scores + rows[:, None] * _CHUNK + steps[None, :], between * tl.dot(queries, keys.T))
    inverse = _invert_unit_lower(beta[:, None] * between * tl.dot(keys, keys.T))
    tl.store(solves + rows[:, None] * _CHUNK + steps[None, :], inverse * beta[None, :])


@triton.jit
def _invert_unit_lower(lower: tl.tensor) -> tl.tensor:
    """The inverse of `lower` with ones on its diagonal, by doubling the inverted blocks along the diagonal.

    With A and D inverted, the corner C of [[A, 0], [C, D]] becomes -D C A. Every entry is then one of the answer's, so
    FP16 holds it. A power series would overflow where keys are alike.
    """
    down, across = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(down == across, 1.0, tl.where(down ^ across == 1, -lower, 0.0))
    for level in tl.static_range(1, _DOUBLINGS):
        corners, blocks = tl.where((down ^ across) >> level == 1, lower, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@triton.jit(do_not_specialize=["tokens", "heads", "group"])
def _across_chunks(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, solves: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    state: tl.tensor, new_state: tl.tensor, out: tl.tensor, tokens: int, heads: int, group: int,
    DIM: tl.constexpr, ROWS: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some rows of one head's state, transposed, from the first chunk to the last."""
    stream, chunks = tl.program_id(0) * ROWS // DIM, tl.cdiv(tokens, _CHUNK)
    sequence, head = stream // heads, stream % heads
    steps, dims = tl.arange(0, _CHUNK), tl.arange(0, DIM)
    rows = tl.program_id(0) % (DIM // ROWS) * ROWS + tl.arange(0, ROWS)
    state_cells = (stream.to(tl.int64) * DIM + rows)[None, :] * DIM + dims[:, None]
    dtype: tl.constexpr = v.dtype.element_ty
    await_inputs(ARCH)

    tile = tl.load(state + state_cells)
    for chunk in range(chunks):
        positions = steps[:, None] + chunk * _CHUNK
        is_token, slots = positions < tokens, (sequence * tokens + positions).to(tl.int64)
        key_cells = (slots * (heads // group) + head // group) * DIM + dims[None, :]
        value_cells = (slots * heads + head) * DIM + rows[None, :]
        first = (stream * chunks + chunk).to(tl.int64) * _CHUNK
        square = (first + steps[:, None]) * _CHUNK + steps[None, :]
        logs, last_log = tl.load(decays + first + steps)[:, None], tl.load(decays + first + _CHUNK - 1)

        keys, rounded = tl.load(k + key_cells, is_token, 0.0), tile.to(dtype)
        errors = tl.load(v + value_cells, is_token, 0.0) - tl.exp(logs) * tl.dot(keys, rounded)
        updates = tl.dot(tl.load(solves + square), errors.to(dtype))
        recalled = tl.exp(logs) * tl.dot(tl.load(q + key_cells, is_token, 0.0), rounded)
        tl.store(out + value_cells, tl.dot(tl.load(scores + square), updates.to(dtype), recalled) * DIM**-0.5, is_token)
        tile = tl.dot(keys.T, (tl.exp(last_log - logs) * updates).to(dtype), tile * tl.exp(last_log))
    tl.store(new_state + state_cells, tile)
