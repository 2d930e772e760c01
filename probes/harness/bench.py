"""The device under test, as a probe sees it: what it holds, and where its operands come from."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from ...catalog.files import GIB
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

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Operands are random because a chip that multiplies zeros draws less power, and so keeps a higher clock."""
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def random_weights(self, *shape: int) -> Tensor:
        """Scaled so that a product is as large as its input."""
        return self.randn(*shape).mul_(shape[-1] ** -0.5)

    def copies(self, size: float) -> int:
        """How many operands of `size` bytes must take turns, for each to have left the cache before its next."""
        return max(1, math.ceil(self.cold_bytes / size))

    @property
    def cold_bytes(self) -> int:
        """An operand has left the cache once so much else has passed through."""
        return _CACHES_TO_ROTATE * self.cache_bytes

    def holds(self, size: float) -> bool:
        """Whether operands of `size` bytes leave room for outputs and the check."""
        return size <= self.free_bytes / 2

    def why_too_large(self, size: float) -> str | None:
        return None if self.holds(size) else f"needs {2 * size / GIB:,.1f} GiB, of {self.free_bytes / GIB:,.1f} free"

    def stand_in(self) -> "Bench":
        """For seeing what a case would launch: its tensors take no memory, and one copy of each will do."""
        return replace(self, device=torch.device("meta"), cache_bytes=0)

    def keep(self, key: Hashable, build: Callable[[], Operands]) -> Operands:
        """Operands that consecutive cases share. Only the latest are kept."""
        if key not in self._kept:
            self.clear()
            self._kept[key] = build()
        operands: Operands = self._kept[key]
        return operands

    def clear(self) -> None:
        self._kept.clear()
