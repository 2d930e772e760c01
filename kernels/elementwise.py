"""The small fused kernels between a layer's matrix products. Activations are [tokens, width]."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from .formats import FP8, FP8_MAX, Scaled
from .launch import launch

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


def norm_heads(x: Tensor, gain: Tensor) -> None:
    """RMS-normalise each head of x [tokens, heads, head_dim] in place. x may be a slice of a wider projection."""
    tokens, heads, head_dim = x.shape
    launch(
        _norm_heads,
        (tokens,),
        x,
        gain,
        x.stride(0),
        heads,
        NORM_EPSILON,
        HEADS=triton.next_power_of_2(heads),
        DIM=head_dim,
    )


def norm_heads_reference(x: Tensor, gain: Tensor) -> None:
    x.copy_(functional.rms_norm(x, gain.shape, gain, NORM_EPSILON))


def silu_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row holds gate, then up."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    launch(_silu_mul, (tokens, triton.cdiv(width, _SILU_BLOCK)), gate_up, out, width, BLOCK=_SILU_BLOCK)
    return out


def silu_mul_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def quantize_fp8(x: Tensor, scale: Tensor | None = None) -> Scaled:
    """Each row is scaled to fill FP8's range, unless one fixed `scale` [1, 1] is given for all."""
    tokens, width = x.shape
    out = Scaled(
        torch.empty_like(x, dtype=FP8), x.new_empty(tokens, 1, dtype=torch.float32) if scale is None else scale
    )
    launch(
        _quantize_fp8,
        (tokens,),
        x,
        out.values,
        out.scales,
        width,
        FP8_MAX,
        FIXED=scale is not None,
        **_whole_rows(width),
    )
    return out


def quantize_fp8_reference(x: Tensor, scale: Tensor | None = None) -> Scaled:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX if scale is None else scale
    return Scaled((x / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales)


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
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    width: int,
    largest: float,
    FIXED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if FIXED:
        scale = tl.load(scales)
    else:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-12) / largest
        tl.store(scales + tl.program_id(0), scale)
    tl.store(values + offsets, (row * (1 / scale)).to(tl.float8e4nv), inside)


@triton.jit
def _norm_heads(
    x: tl.tensor, gain: tl.tensor, stride: int, heads: int, epsilon: float, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    head, dims = tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    elements = x + tl.program_id(0).to(tl.int64) * stride + head * DIM + dims
    rows, gains = tl.load(elements, head < heads, 0.0).to(tl.float32), tl.load(gain + dims)
    tl.store(elements, rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) / DIM + epsilon) * gains, head < heads)
