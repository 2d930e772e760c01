"""A decoder's forward pass, kernel by kernel as an engine runs it. It starts from embeddings, and ends with logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.paged_decode import PagedCache
from ...kernels.rope import rotations_at
from ..harness.bench import Bench
from ..suite.decode import PAGE
from .kernel_sets import KernelSet
from .weights import LayerWeights, ModelWeights


@dataclass(frozen=True)
class Step:
    """Whole prompts, or one token of each sequence, with all that an engine works out before it launches them."""

    embeddings: Tensor  # [sequences, new tokens, hidden]
    residual: Tensor
    rotations: Tensor
    slots: Tensor
    block_tables: Tensor
    lengths: Tensor  # with the new tokens
    # For each layer with experts. A random router's own choices would not be skewed as a trained one's are.
    routings: Sequence[Tensor | None]


class Decoder:
    def __init__(self, weights: ModelWeights, kernels: KernelSet, pages: int, bench: Bench) -> None:
        self.weights = weights
        self.kernels = kernels
        shapes = [(2, pages, layer.attention.kv_heads, PAGE, layer.attention.head_dim) for layer in weights.layers]
        self._pools = [bench.randn(*shape).unbind() for shape in shapes]

    def step(self, embeddings: Tensor, cached: int, block_tables: Tensor, routings: Sequence[Tensor | None]) -> Step:
        """`embeddings` follow `cached` tokens in each sequence."""
        sequences, tokens, _ = embeddings.shape
        positions = torch.arange(cached, cached + tokens, device=embeddings.device)
        return Step(
            embeddings=embeddings,
            residual=torch.zeros_like(embeddings).flatten(0, 1),
            rotations=rotations_at(positions, self.weights.layers[0].attention.head_dim).repeat(sequences, 1),
            slots=(block_tables[:, positions // PAGE] * PAGE + positions % PAGE).flatten(),
            block_tables=block_tables,
            lengths=block_tables.new_full((sequences,), cached + tokens),
            routings=routings,
        )

    def logits(self, step: Step) -> Tensor:
        """For each sequence's last token."""
        norm, tokens = self.kernels.add_rmsnorm, step.embeddings.shape[1]
        x, residual = step.embeddings.flatten(0, 1), step.residual
        for layer, pools, routing in zip(self.weights.layers, self._pools, step.routings, strict=True):
            x, residual = norm(x, residual, layer.attention_gain)
            x, residual = norm(self._attention(x, layer, pools, step), residual, layer.mlp_gain)
            x = self._mlp(x, layer, routing)
        last = slice(tokens - 1, None, tokens)
        x, _ = norm(x[last].contiguous(), residual[last].contiguous(), self.weights.final_gain)
        return self.kernels.project(x, self.weights.head)

    def _attention(self, x: Tensor, layer: LayerWeights, pools: Sequence[Tensor], step: Step) -> Tensor:
        kernels, shape, (key_pool, value_pool) = self.kernels, layer.attention, pools
        qkv = kernels.project(x, layer.projections["attention.qkv"]).view(len(x), -1, shape.head_dim)
        parts = torch.split(qkv, [shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        for part, gain in zip(parts, layer.head_gains or (), strict=False):
            kernels.norm_heads(part, gain)
        kernels.rope_cache(qkv, step.rotations, None, key_pool, value_pool)
        kernels.rope_cache(qkv, None, step.slots, key_pool, value_pool)
        sequences, tokens, _ = step.embeddings.shape
        if tokens == 1:
            mixed = kernels.decode(
                parts[0], PagedCache(key_pool, value_pool, step.block_tables, step.lengths), shape.window
            )
        else:
            mixed = kernels.prefill(
                *(torch.unflatten(part, 0, (sequences, -1)).transpose(1, 2) for part in parts)
            ).transpose(1, 2)
        return kernels.project(mixed.reshape(len(x), -1), layer.projections["attention.out"])

    def _mlp(self, x: Tensor, layer: LayerWeights, routing: Tensor | None) -> Tensor:
        kernels, outputs = self.kernels, []
        if role := layer.dense_role:
            inner = kernels.silu_mul(kernels.project(x, layer.projections[f"{role}.up"]))
            outputs.append(kernels.project(inner, layer.projections[f"{role}.down"]))
        if layer.experts and routing is not None:
            kernels.project(x, layer.projections["router"])  # for its time alone
            outputs.append(
                kernels.moe(x, routing, layer.experts.gate_up, layer.experts.down, layer.experts.shape.top_k)
            )
        return sum(outputs[1:], outputs[0])
