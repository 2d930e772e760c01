"""Causal attention over a prompt, through torch's fused back ends. Tensors are [batch, heads, tokens, head_dim]."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {"sdpa cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa flash": SDPBackend.FLASH_ATTENTION}


def prefill_attention(q: Tensor, keys: Tensor, values: Tensor, impl: str) -> Tensor:
    with sdpa_kernel(BACKENDS[impl]):
        return scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)


def prefill_attention_reference(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries may be only the last few, which keeps the scores of a long prompt small enough to hold."""
    queries, tokens = q.shape[2], keys.shape[2]
    grouped = q.float().unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
    scores = (grouped @ keys.float().mT * q.shape[-1] ** -0.5).unflatten(2, (-1, queries))
    future = q.new_ones(queries, tokens, dtype=torch.bool).triu(tokens - queries + 1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1).flatten(2, 3) @ values.float()).reshape(q.shape)
