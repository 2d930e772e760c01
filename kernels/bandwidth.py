"""Kernels that only move memory, as in the STREAM benchmark. Every buffer is flat FP32."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .settings import tuned


@dataclass(frozen=True)
class Config:
    block: int
    warps: int


READ_BLOCK = 4096

_READING, _WRITING = Config(READ_BLOCK, 16), Config(2048, 16)
_WARPS = (2, 4, 8, 16, 32)
_WRITING_LADDERS = {"block": (512, 1024, 2048, 4096, 8192), "warps": _WARPS}


def read(source: Tensor) -> Tensor:
    """The sum of each READ_BLOCK elements: just enough output that the loads cannot be dropped."""
    sums, config = source.new_empty(triton.cdiv(len(source), READ_BLOCK)), tuned("read", _READING, {"warps": _WARPS})
    launch(_read, (len(sums),), source, sums, len(source), BLOCK=config.block, num_warps=config.warps)
    return sums


def read_reference(source: Tensor) -> Tensor:
    whole = len(source) // READ_BLOCK * READ_BLOCK
    sums = source[:whole].view(-1, READ_BLOCK).sum(1)
    return sums if whole == len(source) else torch.cat([sums, source[whole:].sum(0, keepdim=True)])


def write(target: Tensor) -> Tensor:
    """Fill `target` with a ramp: a constant would leave the data lines idle."""
    return _fill("write", _write, target)


def write_reference(target: Tensor) -> Tensor:
    return torch.arange(len(target), out=target)


def copy(target: Tensor, source: Tensor) -> Tensor:
    return _fill("copy", _copy, target, source)


def copy_reference(target: Tensor, source: Tensor) -> Tensor:
    return target.copy_(source)


def triad(target: Tensor, base: Tensor, step: Tensor, scale: float = 3.0) -> Tensor:
    """target = base + scale * step"""
    return _fill("triad", _triad, target, base, step, scale)


def triad_reference(target: Tensor, base: Tensor, step: Tensor, scale: float = 3.0) -> Tensor:
    return torch.add(base, step, alpha=scale, out=target)


def touch(flag: Tensor) -> Tensor:
    """Set flag[0] to one: the least that a kernel can do and still be seen to have run."""
    launch(_touch, (1,), flag, num_warps=1)
    return flag


def touch_reference(flag: Tensor) -> Tensor:
    return flag.fill_(1)


def _fill(name: str, kernel: Any, target: Tensor, *inputs: Tensor | float) -> Tensor:
    config, size = tuned(name, _WRITING, _WRITING_LADDERS), len(target)
    launch(
        kernel, (triton.cdiv(size, config.block),), target, *inputs, size, BLOCK=config.block, num_warps=config.warps
    )
    return target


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
