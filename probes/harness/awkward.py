"""For the selftest's cases, at the shapes where faults hide: ragged edges, odd head counts, one-token sequences.

Without a card they run in Triton's interpreter, which is slow and lacks some arithmetic.
"""

from collections.abc import Sequence
from typing import TypeVar

from ...kernels.attention_providers import AttentionProvider
from ...kernels.support import why_no_fp8
from .bench import Bench

Shape = TypeVar("Shape")

NO_GPU = "needs a GPU"


def suited(bench: Bench, small: Sequence[Shape], large: Sequence[Shape]) -> list[Shape]:
    """A card also gets the large shapes, at which it takes other tiles."""
    return list(small) if bench.is_cpu else [*small, *large]


def why_no_rounding_to_fp8(bench: Bench) -> str | None:
    return "Triton's interpreter rounds to FP8 wrongly" if bench.is_cpu else why_no_fp8(bench.chip.arch)


def why_no_attention(provider: AttentionProvider, bench: Bench) -> str | None:
    if bench.is_cpu:
        return NO_GPU if provider.library else None
    return provider.why_unsupported(bench.chip.arch)
