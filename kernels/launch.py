"""How every Triton kernel here is launched, and how it can be compiled ahead of time without running."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@dataclass(frozen=True)
class Chip:
    """What a launcher needs to know to choose its tiles."""

    arch: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most that one program may use

    @property
    def has_tma(self) -> bool:
        """The tensor memory accelerator, which copies whole tiles."""
        return self.arch >= 90

    @property
    def has_large_shared(self) -> bool:
        """Hopper and data-centre Blackwell, as against Ampere, Ada and RTX Blackwell."""
        return self.shared_bytes >= 200_000


# Runs neither inline PTX nor dependent launches. A few SMs are enough to make small tests split their work.
INTERPRETER = Chip(arch=0, sms=4, shared_bytes=101_376)


@dataclass
class Rehearsal:
    chip: Chip
    kernels: list[Any] = field(default_factory=list)


_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearse(chip: Chip) -> Iterator[Rehearsal]:
    """Inside, launchers compile what they would pick for `chip` and run nothing, so meta tensors will do."""
    rehearsal = Rehearsal(chip)
    token = _rehearsal.set(rehearsal)
    try:
        yield rehearsal
    finally:
        _rehearsal.reset(token)


def chip_of(device: torch.device) -> Chip:
    if rehearsal := _rehearsal.get():
        return rehearsal.chip
    return _cuda_chip(device) if device.type == "cuda" else INTERPRETER


@cache
def _cuda_chip(device: torch.device) -> Chip:
    card = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Chip(10 * card.major + card.minor, card.multi_processor_count, shared_bytes)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # no longer the default from Triton 3.10
    if rehearsal := _rehearsal.get():
        rehearsal.kernels.append(kernel.warmup(*args, grid=grid, **options))
    else:
        kernel[grid](*args, **options)


def launch_early(kernel: Any, grid: tuple[int, ...], chip: Chip, *args: Any, **options: Any) -> None:
    """From Hopper on, start while the kernel before is draining. `kernel` takes ARCH, and calls `await_inputs`."""
    launch(kernel, grid, *args, ARCH=chip.arch, launch_pdl=chip.arch >= 90, **options)


@triton.jit
def await_inputs(ARCH: tl.constexpr) -> None:
    """Wait until the kernel before has finished writing, and let the one after get ready."""
    if ARCH >= 90:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
