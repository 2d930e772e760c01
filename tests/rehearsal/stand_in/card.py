"""The state of the stand-in card: its memory, its clock, and whether it is capturing a graph or timing a case."""

import weakref
from contextlib import contextmanager

import torch

from roofcast.kernels.launch import Chip

CONTEXT_BYTES = 600 * 2**20
LAUNCH_SECONDS = 2e-6
SHARE_OF_PINS = 0.8


class Card:
    def __init__(self, gpu, driver, cuda):
        self.gpu, self.chip, self.driver, self.cuda = gpu, Chip.of(gpu), driver, cuda
        self.free_bytes = gpu.memory_bytes - CONTEXT_BYTES
        self.graph = None  # the one being captured
        self._is_measuring = False
        self._clock = 0.0
        self._storages = weakref.WeakSet()

    def now(self):
        return self._clock

    def spend(self, seconds):
        if self.graph:
            self.graph.seconds += seconds
        else:
            self._clock += seconds

    def run_kernel(self, tensors):
        """A kernel lasts as long as its operands take to cross the pins, which is enough to steer the timer."""
        moved = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        self.spend(LAUNCH_SECONDS + moved / (SHARE_OF_PINS * self.gpu.bandwidth))

    def allocate(self, storage):
        if storage in self._storages:
            return
        if (size := storage.nbytes()) > self.free_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size:,} bytes wanted, {self.free_bytes:,} free")
        self.free_bytes -= size
        self._storages.add(storage)
        weakref.finalize(storage, self._free, size)

    def wait_for_host(self, what):
        if self.graph:
            raise RuntimeError(f"CUDA error: {what} is not permitted while a stream is capturing")

    def compile(self, kernel):
        if self._is_measuring or self.graph:
            raise RuntimeError(f"{kernel} was compiled while it was being timed, and not ahead")

    @contextmanager
    def measuring(self):
        self._is_measuring = True
        try:
            yield
        finally:
            self._is_measuring = False

    def _free(self, size):
        self.free_bytes += size
