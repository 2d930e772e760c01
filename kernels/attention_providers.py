"""Every way to run decode attention, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .engines import plan_flashinfer_decode, plan_flashinfer_mla, plan_xqa_decode
from .mla_decode import mla_decode
from .paged_decode import paged_decode
from .providers import TRITON
from .support import Support

Attend = Callable[[Tensor, Any], Tensor]  # queries, and a cache
Plan = Callable[[Tensor, Any, Any], Attend]  # queries, a cache, and the window or MLA's scale


@dataclass(frozen=True)
class AttentionProvider(Support):
    plan: Plan
    fp8_math: bool = False  # with an FP8 cache it may round queries and weights to FP8 too
    fp8_queries: bool = False  # and it takes the queries so
    builds_for_each_group: bool = False  # the query heads of a KV head are a constant of its kernel


DECODERS = {
    TRITON: AttentionProvider(lambda q, cache, window: partial(paged_decode, window=window)),
    "flashinfer fa2 paged": AttentionProvider(plan_flashinfer_decode, library="flashinfer"),
    "flashinfer fa3 paged": AttentionProvider(
        partial(plan_flashinfer_decode, backend="fa3"),
        first_arch=90, last_arch=90, library="flashinfer", fp8_math=True, fp8_queries=True,
    ),
    "flashinfer xqa paged": AttentionProvider(
        plan_xqa_decode, first_arch=90, last_arch=121, library="flashinfer", fp8_math=True, builds_for_each_group=True
    ),
}  # fmt: skip
MLA_DECODERS = {
    TRITON: AttentionProvider(lambda q, cache, scale: partial(mla_decode, scale=scale)),
    "flashinfer mla": AttentionProvider(plan_flashinfer_mla, library="flashinfer"),
}
