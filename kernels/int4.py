"""The INT4 weight format: quantising and packing on the host, and unpacking inside a kernel.

A group's 128 weights fill 32 int16 words, in the order in which tensor cores want them: each thread fetches 16
contiguous bytes, and unpacks them straight into its fragment of the matrix with no exchange between threads.
Weight k = 32 * nibble + 8 * word + 2 * thread + half lies in that nibble of int16 number 8 * thread + 2 * word + half.
A thread holds rows r and r + 8 of every 16, so the scales of those two rows are stored side by side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 128
MIDPOINT = 8  # the zero point of symmetric weights

_GROUP = tl.constexpr(GROUP)
_MIDPOINT = tl.constexpr(MIDPOINT)


@dataclass(frozen=True)
class Int4Weights:
    """A matrix [n, k], or a stack of them, whose weights are (code - zero) * scale."""

    words: Tensor  # int16 [..., k / 128, n, 32]
    scales: Tensor  # [..., k / 128, n], in the activations' dtype
    zeros: Tensor | None = None  # like `scales`; None for symmetric weights

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, groups, n = self.scales.shape
        return (*stack, n, groups * GROUP)

    def __getitem__(self, index: int) -> "Int4Weights":
        return Int4Weights(self.words[index], self.scales[index], None if self.zeros is None else self.zeros[index])

    def clone(self) -> "Int4Weights":
        return Int4Weights(self.words.clone(), self.scales.clone(), None if self.zeros is None else self.zeros.clone())

    def codes(self) -> Tensor:
        """[..., n, k], from 0 to 15."""
        words = torch.unflatten(self.words, -1, (4, 4, 2)).transpose(-2, -3)
        groups = torch.stack([words >> shift & 15 for shift in (0, 4, 8, 12)], dim=-4).flatten(-4)
        return groups.transpose(-2, -3).flatten(-2)

    def row_scales(self) -> Tensor:
        """[..., n, k / 128]"""
        return _unpair(self.scales)

    def dequantize(self) -> Tensor:
        zeros = MIDPOINT if self.zeros is None else _unpair(self.zeros)[..., None]
        levels = torch.unflatten(self.codes(), -1, (-1, GROUP)).float().sub_(zeros)
        return levels.mul_(self.row_scales()[..., None]).flatten(-2)


def quantize_int4(weights: Tensor, *, zero_points: bool = False) -> Int4Weights:
    """Round `weights` [..., n, k] to the nearest of 16 levels in each group."""
    n, k = weights.shape[-2:]
    if k % GROUP or n % 16:
        raise ValueError(f"INT4 needs n in multiples of 16, and k of {GROUP}; got n={n}, k={k}")
    groups = torch.unflatten(weights, -1, (-1, GROUP)).transpose(-2, -3).float()
    if zero_points:
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    else:
        high = groups.abs().amax(-1)
        low = -high
    scales = ((high - low) / 15).clamp(min=1e-6).to(weights.dtype)
    zeros = (-low / scales).round().clamp(0, 15).to(weights.dtype) if zero_points else None
    codes = (groups / scales[..., None]).round_().add_(MIDPOINT if zeros is None else zeros[..., None]).clamp_(0, 15)
    return Int4Weights(_pack(codes.to(torch.int16)), _pair(scales), None if zeros is None else _pair(zeros))


def _pack(codes: Tensor) -> Tensor:
    nibbles = torch.unflatten(codes, -1, (4, 4, 4, 2)).unbind(-4)
    words = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    return words.transpose(-2, -3).flatten(-3).contiguous()


def _pair(by_row: Tensor) -> Tensor:
    return torch.unflatten(by_row, -1, (-1, 2, 8)).mT.flatten(-3).contiguous()


def _unpair(paired: Tensor) -> Tensor:
    return torch.unflatten(paired, -1, (-1, 8, 2)).mT.flatten(-3).mT


@triton.jit
def load_int4_tile(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, group: tl.tensor, first_row: tl.tensor, n: int,
    ROWS: tl.constexpr, ARCH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One group's weights [ROWS, 128]. Rows past the last wrap around.

    Triton keeps the tile in registers only while nothing but loads and constants goes into it.
    """
    dtype: tl.constexpr = scales.dtype.element_ty
    rows = group * n + (first_row + tl.arange(0, ROWS)) % n
    pairs = group * (n // 2) + (first_row // 2 + tl.arange(0, ROWS // 2)) % (n // 2)
    packed = tl.load(words + rows[:, None] * 32 + tl.arange(0, 32)[None, :])
    if ARCH == 90:
        packed = _after_products(packed)
    even = tl.join(_carry(packed, 0, dtype, ARCH), _carry(packed, 8, dtype, ARCH))
    odd = tl.join(_carry(packed, 4, dtype, ARCH), _carry(packed, 12, dtype, ARCH))
    carried = tl.join(even, odd).reshape(ROWS, 4, 4, 2, 4).permute(0, 4, 2, 1, 3).reshape(ROWS, _GROUP)
    carrier: tl.constexpr = 128.0 if dtype == tl.bfloat16 else 1024.0
    if zeros is None:
        codes = carried - tl.full((1, 1), carrier + _MIDPOINT, dtype)
    else:
        codes = carried - (_load_paired(zeros, pairs) + carrier)[:, None]
    return codes * _load_paired(scales, pairs)[:, None]


@triton.jit
def _after_products(packed: tl.tensor) -> tl.tensor:
    """`packed`, once Hopper's tensor cores are done with the tile before, whose registers this one takes over.

    Triton 3.6 does not wait for long enough, and the product is then wrong whenever the tensor cores fall behind.
    """
    return tl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $4; mov.b32 $1, $5; mov.b32 $2, $6; mov.b32 $3, $7;",
        "=r,=r,=r,=r,r,r,r,r", [packed], tl.int16, is_pure=True, pack=8,
    )  # fmt: skip


@triton.jit
def _carry(packed: tl.tensor, SHIFT: tl.constexpr, dtype: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The nibble at bit SHIFT, plus 128 in BF16 or 1,024 in FP16: setting mantissa bits is cheaper than converting."""
    bits: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    if ARCH == 0:
        carried = ((packed >> SHIFT) & 15 | bits).to(dtype, bitcast=True)
    else:  # the same, on two words at once
        carried = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.u32 t, $1, {SHIFT}; lop3.b32 $0, t, 0x000f000f, {bits * 0x10001}, 0xea; }}",
            "=r,r", [packed], dtype.value, is_pure=True, pack=2,
        )  # fmt: skip
    return carried


@triton.jit
def _load_paired(values: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """A value for each row. They are fetched in pairs, because Triton prefetches no load of under 4 bytes."""
    both = tl.load(values.to(tl.pointer_type(tl.int32)) + pairs)
    halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(values.dtype.element_ty, bitcast=True)
    return halves.reshape(pairs.shape[0] // 8, 8, 2).permute(0, 2, 1).reshape(2 * pairs.shape[0])
