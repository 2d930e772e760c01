"""What a compiled Triton kernel takes of an SM. It is read from the binary, so nothing need be loaded on a card."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from triton import knobs


@dataclass(frozen=True)
class Footprint:
    shared_bytes: int
    spilled_bytes: int  # of each thread's registers, to memory


def footprint(kernels: Iterable[Any]) -> Footprint:
    """The most that any of `kernels` takes."""
    distinct = set(kernels)
    return Footprint(max(kernel.metadata.shared for kernel in distinct), max(map(_spilled_bytes, distinct)))


def _spilled_bytes(kernel: Any) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as binary:
        binary.write(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))
