"""The small fused kernels between a layer's matrix products. Activations are [tokens, width]."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from .launch import launch

FP8_MAX = 448.0
NORM_EPSILON = 1e-6

_SILU_BLOCK = 1024


def _whole_rows(width: int) -> dict[str, int]:
    """Launch options for one program a token, with about 16 elements a thread."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 32)}


def add_rmsnorm(branch: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of branch + residual, and that sum, which is the next residual."""
    tokens, width = branch.shape
    normed, summed = torch.empty_like(branch), torch.empty_like(branch)
    launch(_add_rmsnorm, (tokens,), branch, residual, gain, normed, summed, width, NORM_EPSILON, **_whole_rows(width))
    return normed, summed


def add_rmsnorm_reference(branch: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    summed = branch + residual
    return functional.rms_norm(summed, gain.shape, gain, NORM_EPSILON), summed


def silu_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row holds gate, then up."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    launch(_silu_mul, (tokens, triton.cdiv(width, _SILU_BLOCK)), gate_up, out, width, BLOCK=_SILU_BLOCK)
    return out


def silu_mul_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values, and the FP32 scale [tokens, 1] that restores each row."""
    tokens, width = x.shape
    values, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(tokens, 1, dtype=torch.float32)
    launch(_quantize_fp8, (tokens,), x, values, scales, width, FP8_MAX, **_whole_rows(width))
    return values, scales


def quantize_fp8_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (x / scales).to(torch.float8_e4m3fn), scales


def rope_cache(qkv: Tensor, rotations: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Rotate queries and keys, write keys and values to their paged pools, and return the queries.

    qkv is [tokens, heads + 2 * kv_heads, head_dim]. `rotations` [tokens, head_dim] holds cosines, then sines.
    A token goes to place `slot % page size` of page `slot // page size`.
    """
    _, kv_heads, page, head_dim = keys.shape
    tokens, heads = len(qkv), qkv.shape[1] - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    launch(
        _rope_cache, (tokens,), qkv, rotations, slots, queries, keys, values, heads, kv_heads,
        HEADS=triton.next_power_of_2(heads), KV_HEADS=triton.next_power_of_2(kv_heads), DIM=head_dim, PAGE=page,
    )  # fmt: skip
    return queries


def rope_cache_reference(qkv: Tensor, rotations: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    _, kv_heads, page, _ = keys.shape
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
    keys[slots // page, :, slots % page] = rotated[:, -kv_heads:].to(keys.dtype)
    values[slots // page, :, slots % page] = qkv[:, -kv_heads:].to(values.dtype)
    return rotated[:, :-kv_heads]


@triton.jit
def _add_rmsnorm(
    branch: tl.tensor, residual: tl.tensor, gain: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    width: int, epsilon: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    total = tl.load(branch + offsets, inside, 0.0).to(tl.float32) + tl.load(residual + offsets, inside, 0.0)
    gains = tl.load(gain + columns, inside)
    tl.store(summed + offsets, total, inside)
    tl.store(normed + offsets, total * tl.rsqrt(tl.sum(total * total) / width + epsilon) * gains, inside)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row + columns, columns < width).to(tl.float32)
    up = tl.load(gate_up + 2 * row + width + columns, columns < width)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _quantize_fp8(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, width: int, largest: float, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-12) / largest
    tl.store(scales + tl.program_id(0), scale)
    tl.store(values + offsets, (row * (1 / scale)).to(tl.float8e4nv), inside)


@triton.jit
def _rope_cache(
    qkv: tl.tensor, rotations: tl.tensor, slots: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    heads: int, kv_heads: int, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    half, whole = tl.arange(0, DIM // 2)[None, :], tl.arange(0, DIM)[None, :]
    head, kv_head = tl.arange(0, HEADS)[:, None], tl.arange(0, KV_HEADS)[:, None]
    is_head, is_kv_head = head < heads, kv_head < kv_heads
    row = qkv + token * (heads + 2 * kv_heads) * DIM

    # Every load comes before the first store, so that their latencies overlap.
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = tl.load(rotations + token * DIM + half), tl.load(rotations + token * DIM + DIM // 2 + half)
    q_first, q_second = _rotate(row + head * DIM + half, is_head, cos, sin)
    k_first, k_second = _rotate(row + (heads + kv_head) * DIM + half, is_kv_head, cos, sin)
    value = tl.load(row + (heads + kv_heads + kv_head) * DIM + whole, is_kv_head)

    query = queries + (token * heads + head) * DIM + half
    tl.store(query, q_first, is_head)
    tl.store(query + DIM // 2, q_second, is_head)
    cached = ((slot // PAGE * kv_heads + kv_head) * PAGE + slot % PAGE) * DIM
    tl.store(keys + cached + half, k_first, is_kv_head)
    tl.store(keys + cached + DIM // 2 + half, k_second, is_kv_head)
    tl.store(values + cached + whole, value, is_kv_head)


@triton.jit
def _rotate(firsts: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second = tl.load(firsts, mask).to(tl.float32), tl.load(firsts + firsts.shape[1], mask).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin
