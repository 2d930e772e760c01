"""Every way to run decode attention, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .engines import plan_flashinfer_decode, plan_flashinfer_mla, plan_xqa_decode, why_unsupported
from .mla_decode import mla_decode
from .paged_decode import paged_decode
from .providers import TRITON

Attend = Callable[[Tensor, Any], Tensor]  # queries, and a cache
Plan = Callable[[Tensor, Any, Any], Attend]  # queries, a cache, and the window or MLA's scale


@dataclass(frozen=True)
class AttentionProvider:
    plan: Plan
    first_arch: int = 80
    last_arch: int = 999
    package: str | None = None
    fp8_math: bool = False  # with an FP8 cache it may round queries and weights to FP8 too
    fp8_queries: bool = False  # and it takes the queries so

    def why_unsupported(self, arch: int) -> str | None:
        return why_unsupported(arch, self.first_arch, self.last_arch, self.package)


DECODERS = {
    TRITON: AttentionProvider(lambda q, cache, window: partial(paged_decode, window=window)),
    "flashinfer fa2 paged": AttentionProvider(plan_flashinfer_decode, package="flashinfer"),
    "flashinfer fa3 paged": AttentionProvider(
        partial(plan_flashinfer_decode, backend="fa3"), 90, 90, "flashinfer", fp8_math=True, fp8_queries=True
    ),
    "flashinfer xqa paged": AttentionProvider(plan_xqa_decode, 90, 121, "flashinfer", fp8_math=True),
}
MLA_DECODERS = {
    TRITON: AttentionProvider(lambda q, cache, scale: partial(mla_decode, scale=scale)),
    "flashinfer mla": AttentionProvider(plan_flashinfer_mla, package="flashinfer"),
}
