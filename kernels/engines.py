"""Kernels that vLLM and SGLang run, from the `engines` extra: FlashInfer's attention and block FP8, Humming's W4A16."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .formats import FP8, Scaled
from .int4 import GROUP, Int4Weights, quantize_int4
from .mla_decode import LatentCache
from .paged_decode import PagedCache

_WORKSPACE_BYTES = 256 * 2**20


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


def deepgemm_block_fp8(x: Scaled, weights: Scaled) -> Tensor:
    """On Hopper. The scales of x are stored group by group."""
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    out: Tensor = fp8_blockscale_gemm_sm90(x.values, weights.values, x.scales.T, weights.scales)
    return out


def cutlass_block_fp8(x: Scaled, weights: Scaled) -> Tensor:
    """On Blackwell. The scales of both are stored group by group."""
    from flashinfer.gemm import gemm_fp8_nt_groupwise

    out: Tensor = gemm_fp8_nt_groupwise(x.values, weights.values, x.scales.T, weights.scales.T, scale_major_mode="MN")
    return out


def plan_flashinfer_decode(
    q: Tensor, cache: PagedCache, window: int | None, backend: str = "fa2"
) -> Callable[[Tensor, PagedCache], Tensor]:
    """A decode function for any pools with the tables and lengths of `cache`. Engines plan once for all layers."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    _, kv_heads, page, head_dim = cache.keys.shape
    wrapper = BatchDecodeWithPagedKVCacheWrapper(_workspace(q), "HND", use_tensor_cores=True, backend=backend)
    wrapper.plan(
        *_page_lists(cache, page), (cache.lengths - 1) % page + 1, q.shape[1], kv_heads, head_dim, page,
        window_left=window - 1 if window else -1, q_data_type=q.dtype, kv_data_type=cache.keys.dtype,
        o_data_type=torch.bfloat16 if q.dtype == FP8 else q.dtype,
    )  # fmt: skip
    return lambda q, cache: wrapper.run(q, (cache.keys, cache.values))


def plan_xqa_decode(q: Tensor, cache: PagedCache, window: int | None) -> Callable[[Tensor, PagedCache], Tensor]:
    """TensorRT-LLM's decode kernel."""
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    workspace = _workspace(q)
    return lambda q, cache: xqa_batch_decode_with_kv_cache(
        q, (cache.keys, cache.values), workspace, cache.block_tables, cache.lengths, cache.capacity,
        bmm1_scale=q.shape[-1] ** -0.5, window_left=window - 1 if window else -1, kv_layout="HND",
    )  # fmt: skip


def plan_flashinfer_mla(q: Tensor, cache: LatentCache, scale: float) -> Callable[[Tensor, LatentCache], Tensor]:
    """FlashInfer takes its FA3 kernel on Hopper, and its FA2 kernel elsewhere."""
    from flashinfer import BatchMLAPagedAttentionWrapper

    (batch, heads, width), page = q.shape, cache.pool.shape[1]
    widths = [cache.latent_dim, width - cache.latent_dim]
    wrapper = BatchMLAPagedAttentionWrapper(_workspace(q))
    wrapper.plan(
        torch.arange(batch + 1, dtype=torch.int32, device=q.device), *_page_lists(cache, page), cache.lengths,
        heads, *widths, page, causal=False, sm_scale=scale, q_data_type=q.dtype, kv_data_type=cache.pool.dtype,
    )  # fmt: skip
    return lambda q, cache: wrapper.run(*q.split_with_sizes(widths, -1), *cache.pool.split_with_sizes(widths, -1))


def _workspace(q: Tensor) -> Tensor:
    """Zeros, because XQA keeps its semaphores there."""
    return q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)


def _page_lists(cache: PagedCache | LatentCache, page: int) -> tuple[Tensor, Tensor]:
    """Where each sequence's pages start in one list of all that are in use, and that list."""
    pages = (cache.lengths + page - 1) // page
    in_use = torch.arange(cache.block_tables.shape[1], device=pages.device) < pages[:, None]
    return torch.cat([pages.new_zeros(1), pages.cumsum(0, dtype=torch.int32)]), cache.block_tables[in_use]
