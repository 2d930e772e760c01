"""Rotary position embedding and the write to the paged cache, fused or one at a time.

qkv is [tokens, heads + 2 * kv_heads, head_dim]: queries, keys, then values. It is rotated in place.
A token's slot is its page times the page size, plus its place in that page.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

_BASE = 10_000.0


def rotations_at(positions: Tensor, head_dim: int) -> Tensor:
    """[tokens, head_dim]: cosines, then sines."""
    angles = positions[:, None] * _BASE ** -(torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rope_cache(qkv: Tensor, rotations: Tensor | None, slots: Tensor | None, keys: Tensor, values: Tensor) -> None:
    """Rotate queries and keys, unless `rotations` is None. Write keys and values to their pools, unless `slots` is."""
    _, kv_heads, page, head_dim = keys.shape
    heads = qkv.shape[1] - 2 * kv_heads
    launch(
        _rope_cache, (len(qkv),), qkv, rotations, slots, keys, values, heads, kv_heads,
        HEADS=triton.next_power_of_2(heads), KV_HEADS=triton.next_power_of_2(kv_heads), DIM=head_dim, PAGE=page,
    )  # fmt: skip


def rope_cache_reference(
    qkv: Tensor, rotations: Tensor | None, slots: Tensor | None, keys: Tensor, values: Tensor
) -> None:
    _, kv_heads, page, _ = keys.shape
    if rotations is not None:
        cos, sin = rotations[:, None].chunk(2, dim=-1)
        first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
        qkv[:, :-kv_heads] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    if slots is not None:
        keys[slots // page, :, slots % page] = qkv[:, -2 * kv_heads : -kv_heads].to(keys.dtype)
        values[slots // page, :, slots % page] = qkv[:, -kv_heads:].to(values.dtype)


@triton.jit
def _rope_cache(
    qkv: tl.tensor, rotations: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor,
    heads: int, kv_heads: int, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, kv_head = tl.arange(0, HEADS)[:, None], tl.arange(0, KV_HEADS)[:, None]
    is_head, is_kv_head, half = head < heads, kv_head < kv_heads, tl.arange(0, DIM // 2)[None, :]
    row = qkv + token * (heads + 2 * kv_heads) * DIM + half
    query, key = row + head * DIM, row + (heads + kv_head) * DIM

    # Every load comes before the first store, so that their latencies overlap.
    key_first, key_second = _load_halves(key, is_kv_head)
    if slots is not None:
        slot = tl.load(slots + token).to(tl.int64)
        value_first, value_second = _load_halves(key + kv_heads * DIM, is_kv_head)
    if rotations is not None:
        cos, sin = _load_halves(rotations + token * DIM + half, None)
        first, second = _load_halves(query, is_head)
        _store_halves(query, first * cos - second * sin, second * cos + first * sin, is_head)
        key_first, key_second = key_first * cos - key_second * sin, key_second * cos + key_first * sin
        _store_halves(key, key_first, key_second, is_kv_head)
    if slots is not None:
        cached = ((slot // PAGE * kv_heads + kv_head) * PAGE + slot % PAGE) * DIM + half
        _store_halves(keys + cached, key_first, key_second, is_kv_head)
        _store_halves(values + cached, value_first, value_second, is_kv_head)


@triton.jit
def _load_halves(firsts: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(firsts, mask).to(tl.float32), tl.load(firsts + firsts.shape[1], mask).to(tl.float32)


@triton.jit
def _store_halves(firsts: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> None:
    tl.debug_barrier()  # threads that hold the same element must all have read it
    tl.store(firsts, first, mask)
    tl.store(firsts + firsts.shape[1], second, mask)
