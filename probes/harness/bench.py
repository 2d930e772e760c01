"""The device under test, as a probe sees it: what it holds, and where its operands come from."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from ...kernels.launch import Chip

Scale = Literal["full", "quick", "cpu"]  # which of its grids a probe runs
Operands = TypeVar("Operands")

_CACHES_TO_ROTATE = 4


@dataclass
class Bench:
    device: torch.device
    chip: Chip
    cache_bytes: int  # the last level
    free_bytes: int
    dtype: torch.dtype = torch.bfloat16
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Operands are random because a chip that multiplies zeros draws less power, and so keeps a higher clock."""
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def random_weights(self, *shape: int) -> Tensor:
        """Scaled so that a product is as large as its input."""
        return self.randn(*shape).mul_(shape[-1] ** -0.5)

    def copies(self, size: float) -> int:
        """How many operands of `size` bytes must take turns, for each to have left the cache before its next."""
        return 1 if self.device.type == "meta" else max(1, math.ceil(_CACHES_TO_ROTATE * self.cache_bytes / size))

    def holds(self, size: float) -> bool:
        """Whether operands of `size` bytes leave room for outputs and the check."""
        return size <= self.free_bytes / 2

    def keep(self, key: Hashable, build: Callable[[], Operands]) -> Operands:
        """Operands that consecutive cases share. Only the latest are kept."""
        if key not in self._kept:
            self.clear()
            self._kept[key] = build()
        operands: Operands = self._kept[key]
        return operands

    def clear(self) -> None:
        self._kept.clear()
