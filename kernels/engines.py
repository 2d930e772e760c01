"""Kernels that vLLM and SGLang run, from the `engines` extra: FlashInfer's paged decode and Humming's W4A16."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .int4 import GROUP, Int4Weights, quantize_int4
from .paged_decode import PagedCache

_WORKSPACE_BYTES = 256 * 2**20


def why_missing(package: str) -> str | None:
    return None if find_spec(package) else f"{package} is not installed; it comes with roofcast[engines]"


@dataclass(frozen=True)
class HummingWeights:
    layer: Any
    source: Int4Weights

    def clone(self) -> "HummingWeights":
        layer = copy.copy(self.layer)
        layer._parameters = copy.deepcopy(self.layer._parameters)
        return HummingWeights(layer, self.source)

    def dequantize(self) -> Tensor:
        return self.source.dequantize()


def quantize_for_humming(matrix: Tensor) -> HummingWeights:
    """The very codes and scales that our own kernel gets, in Humming's layout."""
    from humming.layer import HummingLayer

    source = quantize_int4(matrix)
    codes = source.codes().to(torch.uint8)
    layer = HummingLayer(*matrix.shape, {"dtype": "uint4", "group_size": GROUP}, torch_dtype=matrix.dtype)
    layer.to(matrix.device).load_from_tensors(
        {"weight": (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32), "weight_scale": source.row_scales()}
    )
    layer.transform()
    return HummingWeights(layer, source)


def humming_matmul(x: Tensor, weights: HummingWeights) -> Tensor:
    out: Tensor = weights.layer(x)
    return out


def plan_flashinfer_decode(q: Tensor, cache: PagedCache, window: int | None) -> Callable[[Tensor, PagedCache], Tensor]:
    """A decode function for any pools with the tables and lengths of `cache`. Engines plan once for all layers."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    _, kv_heads, page, head_dim = cache.keys.shape
    pages = (cache.lengths + page - 1) // page
    in_use = torch.arange(cache.block_tables.shape[1], device=q.device) < pages[:, None]
    starts = torch.cat([pages.new_zeros(1), pages.cumsum(0, dtype=torch.int32)])
    workspace = q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        starts, cache.block_tables[in_use], (cache.lengths - 1) % page + 1, q.shape[1], kv_heads, head_dim, page,
        window_left=window - 1 if window else -1, q_data_type=q.dtype, kv_data_type=cache.keys.dtype,
    )  # fmt: skip
    return lambda q, cache: wrapper.run(q, (cache.keys, cache.values))
