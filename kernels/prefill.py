"""Causal attention over a prompt, through torch's fused back ends. Tensors are [batch, heads, tokens, head_dim]."""

import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {"sdpa cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa flash": SDPBackend.FLASH_ATTENTION}


def prefill_attention(impl: str, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if q.is_meta:  # there torch would size the whole matrix of scores, which no fused back end holds
        return torch.empty_like(q)
    with sdpa_kernel(BACKENDS[impl]):
        return scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)


def prefill_attention_reference(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries may be only the last few, which keeps the scores of a long prompt small enough to hold."""
    (batch, kv_heads, tokens, head_dim), queries = keys.shape, q.shape[2]
    grouped = q.float().reshape(batch, kv_heads, -1, head_dim)
    scores = (grouped @ keys.float().mT / math.sqrt(head_dim)).view(batch, kv_heads, -1, queries, tokens)
    future = q.new_ones(queries, tokens, dtype=torch.bool).triu(tokens - queries + 1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1).flatten(2, 3) @ values.float()).reshape(q.shape)
