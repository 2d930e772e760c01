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

from ..catalog.gpus import Gpu

# By architecture, from arch_traits.h in NVIDIA/cccl.
_SHARED_BYTES = {80: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
_SMALL_SHARED_BYTES = 101_376


@dataclass(frozen=True)
class Chip:
    """What a launcher needs to know to choose its tiles."""

    arch: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most that one program may use

    @classmethod
    def of(cls, gpu: Gpu) -> "Chip":
        """A card of the catalog, which need not be here."""
        assert gpu.compute_capability
        assert gpu.sm_count
        arch = 10 * gpu.compute_capability[0] + gpu.compute_capability[1]
        return cls(arch, gpu.sm_count, _SHARED_BYTES.get(arch, _SMALL_SHARED_BYTES))

    @property
    def has_tma(self) -> bool:
        """The tensor memory accelerator, which copies whole tiles."""
        return self.arch >= 90

    @property
    def has_large_shared(self) -> bool:
        """Hopper and data-centre Blackwell, as against Ampere, Ada and RTX Blackwell."""
        return self.shared_bytes >= 200_000


# Runs neither inline PTX nor dependent launches. A few SMs are enough to make small tests split their work.
INTERPRETER = Chip(arch=0, sms=4, shared_bytes=_SMALL_SHARED_BYTES)


@dataclass
class Rehearsal:
    chip: Chip
    compiles: bool = True
    kernels: list[Any] = field(default_factory=list)


_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearse(chip: Chip, compiles: bool = True) -> Iterator[Rehearsal]:
    """Inside, launchers compile what they would pick for `chip` and run nothing, so meta tensors will do."""
    rehearsal = Rehearsal(chip, compiles)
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
    if override := triton.knobs.runtime.override_arch:  # such as sm89, to run an older card's code paths on this one
        arch = int(override.removeprefix("sm"))
        return Chip(arch, card.multi_processor_count, min(shared_bytes, _SHARED_BYTES.get(arch, _SMALL_SHARED_BYTES)))
    return Chip(10 * card.major + card.minor, card.multi_processor_count, shared_bytes)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # no longer the default from Triton 3.10
    if (rehearsal := _rehearsal.get()) is None:
        kernel[grid](*args, **options)
    elif rehearsal.compiles:
        rehearsal.kernels.append(kernel.warmup(*args, grid=grid, **options))


def launch_early(kernel: Any, grid: tuple[int, ...], chip: Chip, *args: Any, **options: Any) -> None:
    """From Hopper on, start while the kernel before is draining. `kernel` takes ARCH, and calls `await_inputs`.

    Only for a kernel that follows another of the same operation, or whose peer in an engine starts early too.
    """
    launch(kernel, grid, *args, ARCH=chip.arch, launch_pdl=chip.arch >= 90, **options)


@triton.jit
def await_inputs(ARCH: tl.constexpr) -> None:
    """Wait until the kernel before has finished writing, and let the one after get ready."""
    if ARCH >= 90:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
