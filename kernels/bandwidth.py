"""Kernels that only move memory, as in the STREAM benchmark. Every buffer is flat FP32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

READ_BLOCK, _READ_WARPS = 4096, 16
_BLOCK, _WARPS = 2048, 16


def read(source: Tensor) -> Tensor:
    """The sum of each READ_BLOCK elements: just enough output that the loads cannot be dropped."""
    sums = source.new_empty(triton.cdiv(len(source), READ_BLOCK))
    launch(_read, (len(sums),), source, sums, len(source), BLOCK=READ_BLOCK, num_warps=_READ_WARPS)
    return sums


def read_reference(source: Tensor) -> Tensor:
    whole = len(source) // READ_BLOCK * READ_BLOCK
    sums = source[:whole].view(-1, READ_BLOCK).sum(1)
    return sums if whole == len(source) else torch.cat([sums, source[whole:].sum(0, keepdim=True)])


def write(target: Tensor) -> Tensor:
    """Fill `target` with a ramp: a constant would leave the data lines idle."""
    launch(_write, (triton.cdiv(len(target), _BLOCK),), target, len(target), BLOCK=_BLOCK, num_warps=_WARPS)
    return target


def write_reference(target: Tensor) -> Tensor:
    return torch.arange(len(target), out=target)


def copy(target: Tensor, source: Tensor) -> Tensor:
    launch(_copy, (triton.cdiv(len(target), _BLOCK),), target, source, len(target), BLOCK=_BLOCK, num_warps=_WARPS)
    return target


def copy_reference(target: Tensor, source: Tensor) -> Tensor:
    return target.copy_(source)


def triad(target: Tensor, base: Tensor, step: Tensor, scale: float = 3.0) -> Tensor:
    """target = base + scale * step"""
    launch(
        _triad,
        (triton.cdiv(len(target), _BLOCK),),
        target,
        base,
        step,
        scale,
        len(target),
        BLOCK=_BLOCK,
        num_warps=_WARPS,
    )
    return target


def triad_reference(target: Tensor, base: Tensor, step: Tensor, scale: float = 3.0) -> Tensor:
    return torch.add(base, step, alpha=scale, out=target)


def touch(flag: Tensor) -> Tensor:
    """Set flag[0] to one: the least that a kernel can do and still be seen to have run."""
    launch(_touch, (1,), flag, num_warps=1)
    return flag


def touch_reference(flag: Tensor) -> Tensor:
    return flag.fill_(1)


@triton.jit
def _offsets(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _read(source: tl.tensor, sums: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    offsets = _offsets(BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + offsets, offsets < size, 0.0)))


@triton.jit
def _write(target: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    offsets = _offsets(BLOCK)
    tl.store(target + offsets, offsets.to(tl.float32), offsets < size)


@triton.jit
def _copy(target: tl.tensor, source: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    offsets = _offsets(BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < size), offsets < size)


@triton.jit
def _triad(target: tl.tensor, base: tl.tensor, step: tl.tensor, scale: float, size: int, BLOCK: tl.constexpr) -> None:
    offsets = _offsets(BLOCK)
    inside = offsets < size
    tl.store(target + offsets, tl.load(base + offsets, inside) + scale * tl.load(step + offsets, inside), inside)


@triton.jit
def _touch(flag: tl.tensor) -> None:
    tl.store(flag, 1.0)
