"""Random weights in the shapes and formats of a model."""

from dataclasses import dataclass

from torch import Tensor

from ...catalog.dtypes import Dtype
from ...catalog.models import Attention, Experts, Layer, Linear, Model
from ...kernels.formats import Matrix
from ...kernels.moe import Weights
from ...kernels.providers import CUBLAS, FP8_TENSORWISE, TRITON, Provider, find_provider
from ...roofline.operations import Moe
from ..harness.bench import Bench
from ..suite.moe import random_experts

SIXTEEN_BITS: tuple[Dtype, ...] = ("bf16", "fp16")
MULTIPLIERS: dict[Dtype, Provider] = {
    **dict.fromkeys(SIXTEEN_BITS, find_provider("bf16", CUBLAS)),
    "fp8": find_provider("fp8", FP8_TENSORWISE),
    "int4": find_provider("int4", TRITON),
}


@dataclass(frozen=True)
class Projection:
    dtype: Dtype
    weights: Matrix


@dataclass(frozen=True)
class RoutedExperts:
    shape: Moe  # for one token
    gate_up: Weights
    down: Weights


@dataclass(frozen=True)
class LayerWeights:
    attention: Attention
    projections: dict[str, Projection]  # by the name of the linear layer
    experts: RoutedExperts | None
    attention_gain: Tensor
    mlp_gain: Tensor
    head_gains: tuple[Tensor, Tensor] | None  # for queries and keys

    @property
    def dense_role(self) -> str | None:
        """The name of the MLP that every token passes through, if there is one."""
        return next((role for role in ("dense", "shared") if f"{role}.up" in self.projections), None)


@dataclass(frozen=True)
class ModelWeights:
    layers: list[LayerWeights]
    final_gain: Tensor
    head: Projection


def random_model(model: Model, bench: Bench) -> ModelWeights:
    layers = [_random_layer(layer, bench) for layer in model.layers]
    return ModelWeights(layers, _random_gain(model.hidden, bench), _random_projection(model.head, bench))


def _random_layer(layer: Layer, bench: Bench) -> LayerWeights:
    (attention,) = layer.mixers
    assert isinstance(attention, Attention)
    head_gains = _random_gain(attention.head_dim, bench), _random_gain(attention.head_dim, bench)
    return LayerWeights(
        attention=attention,
        projections={linear.name: _random_projection(linear, bench) for linear in layer.linears},
        experts=_random_experts(layer.experts, layer.expert_linears[0], bench) if layer.experts else None,
        attention_gain=_random_gain(layer.hidden, bench),
        mlp_gain=_random_gain(layer.hidden, bench),
        head_gains=head_gains if attention.qk_norm else None,
    )


def _random_experts(experts: Experts, first: Linear, bench: Bench) -> RoutedExperts:
    shape = Moe(first.dtype, 1, first.k, experts.ffn, experts.experts, experts.top_k)
    return RoutedExperts(shape, *random_experts(shape, bench))


def _random_projection(linear: Linear, bench: Bench) -> Projection:
    weights = bench.random_weights(linear.n, linear.k)
    is_quantized = linear.dtype not in SIXTEEN_BITS
    return Projection(linear.dtype, MULTIPLIERS[linear.dtype].encode_weights(weights) if is_quantized else weights)


def _random_gain(width: int, bench: Bench) -> Tensor:
    return bench.randn(width).mul_(0.2).add_(1)
