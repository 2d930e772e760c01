"""The same model as a textbook writes it: FP32, one sequence, no cache and no fused kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from ...kernels.elementwise import NORM_EPSILON
from ...kernels.formats import Matrix, exact
from ...kernels.rope import rotations_at
from .weights import LayerWeights, ModelWeights, RoutedExperts


def plain_logits(weights: ModelWeights, embeddings: Tensor, routings: Sequence[Tensor | None]) -> Tensor:
    """[tokens, vocabulary], from embeddings [tokens, hidden]."""
    x = embeddings.float()
    for layer, routing in zip(weights.layers, routings, strict=True):
        x = x + _attention(_norm(x, layer.attention_gain), layer)
        normed = _norm(x, layer.mlp_gain)
        if role := layer.dense_role:
            x = x + _mlp(normed, *(layer.projections[f"{role}.{part}"].weights for part in ("up", "down")))
        if layer.experts and routing is not None:
            x = x + _experts(normed, layer.experts, routing)
    return _norm(x, weights.final_gain) @ exact(weights.head.weights).T


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return rms_norm(x, gain.shape, gain.float(), NORM_EPSILON)


def _attention(x: Tensor, layer: LayerWeights) -> Tensor:
    shape, positions = layer.attention, torch.arange(len(x), device=x.device)
    qkv = (x @ exact(layer.projections["attention.qkv"].weights).T).view(len(x), -1, shape.head_dim).transpose(0, 1)
    q, keys, values = torch.split(qkv, [shape.heads, shape.kv_heads, shape.kv_heads])
    if layer.head_gains:
        q, keys = _norm(q, layer.head_gains[0]), _norm(keys, layer.head_gains[1])
    turn = torch.complex(*rotations_at(positions, shape.head_dim).chunk(2, dim=-1))
    q, keys = (torch.complex(*part.chunk(2, dim=-1)) * turn for part in (q, keys))
    keys, values = (part.repeat_interleave(shape.heads // shape.kv_heads, dim=0) for part in (keys, values))
    scores = (q @ keys.mH).real * shape.head_dim**-0.5
    mixed: Tensor = scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1) @ values
    return mixed.transpose(0, 1).flatten(1) @ exact(layer.projections["attention.out"].weights).T


def _mlp(x: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
    gate, up = (x @ exact(gate_up).T).chunk(2, dim=-1)
    return silu(gate) * up @ exact(down).T


def _experts(x: Tensor, experts: RoutedExperts, routing: Tensor) -> Tensor:
    """Every expert on every token, weighted by zero where it was not picked."""
    cutoff = routing.topk(experts.shape.top_k).values[:, -1:]
    shares = routing.masked_fill(routing < cutoff, -torch.inf).softmax(-1)
    out = torch.zeros_like(x)
    for expert in range(experts.shape.experts):
        out += shares[:, expert, None] * _mlp(x, experts.gate_up[expert], experts.down[expert])
    return out
