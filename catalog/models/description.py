"""A model as a list of layers. Parameters, weight bytes, cache sizes, shards and step times all derive from it."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from ..dtypes import BYTES_PER_ELEMENT, Dtype
from .blocks import Block, CompressedAttention, Count, Experts, LatentAttention, Mixer, Mlp, Recurrent, Size
from .formats import FORMATS, Linear, WeightFormat

KvDtype = Literal["bf16", "fp16", "fp8", "int8"]


class Layer(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
    """A decoder layer, usually of one mixer and one MLP. Either may be absent, and two of a kind run in parallel."""

    hidden: int
    mixers: tuple[Mixer, ...]
    mlps: tuple[Mlp, ...]
    norms: Count = 2  # vectors of the hidden size; a LayerNorm with a bias counts twice
    other_params: Count = 0
    dtype: Dtype = "bf16"  # of whatever is not quantised
    quantized: tuple[tuple[str, WeightFormat], ...] = ()  # by the linear layer's name

    @property
    def blocks(self) -> tuple[Block, ...]:
        return *self.mixers, *self.mlps

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """The matrices that every token passes through, in order: all but the routed experts'."""
        return self._as_stored(linear for block in self.blocks for linear in block.linears(self.hidden))

    @property
    def experts(self) -> Experts | None:
        return next((mlp for mlp in self.mlps if isinstance(mlp, Experts)), None)

    @cached_property
    def expert_linears(self) -> tuple[Linear, ...]:
        """The matrices of one routed expert."""
        return self._as_stored(self.experts.one_expert(self.hidden)) if self.experts else ()

    @property
    def params(self) -> int:
        return self._params_with(self.experts.held if self.experts else 0)

    @property
    def active_params(self) -> int:
        return self._params_with(self.experts.top_k if self.experts else 0)

    @cached_property
    def weight_bytes(self) -> int:
        routed = self.experts.held * sum(linear.bytes for linear in self.expert_linears) if self.experts else 0
        small = int(self._small_params * BYTES_PER_ELEMENT[self.dtype])
        return sum(linear.bytes for linear in self.linears) + routed + small

    @property
    def state_bytes(self) -> int:
        """The bytes of state that one sequence keeps, whatever its length."""
        return sum(mixer.state_bytes for mixer in self.mixers if isinstance(mixer, Recurrent | CompressedAttention))

    def kv_bytes(self, context: int, kv_dtype: Dtype = "bf16") -> int:
        """The bytes of one sequence's KV cache, capped at the window."""
        caching = (mixer for mixer in self.mixers if not isinstance(mixer, Recurrent))
        elements = sum(mixer.cached_per_token * min(context, mixer.window or context) for mixer in caching)
        return elements * int(BYTES_PER_ELEMENT[kv_dtype])

    @property
    def _small_params(self) -> int:
        return self.norms * self.hidden + self.other_params + sum(block.small_params for block in self.blocks)

    def _params_with(self, experts: int) -> int:
        routed = experts * sum(linear.params for linear in self.expert_linears)
        return sum(linear.params for linear in self.linears) + routed + self._small_params

    def _as_stored(self, linears: Iterable[Linear]) -> tuple[Linear, ...]:
        formats = dict(self.quantized)
        return tuple(replace(linear, format=formats.get(linear.name, FORMATS[self.dtype])) for linear in linears)


class Tower(msgspec.Struct, frozen=True):
    """A vision or audio encoder with its projector. It takes memory, but no part in a text step."""

    params: Count
    split_params: Count = 0  # those in its transformer layers, which tensor parallelism divides


class Model(msgspec.Struct, frozen=True, dict=True, cache_hash=True, forbid_unknown_fields=True):
    name: str
    family: str
    hidden: Size
    vocab: Size
    layers: tuple[Layer, ...]
    max_context: Size | None = None  # the trained length, where it is known
    tied: bool = False
    embedding_params: Count = 0  # tables beside the vocabulary's: learned positions, per-layer embeddings
    norms: Count = 1  # vectors of the hidden size, outside the layers
    other_params: Count = 0
    towers: tuple[Tower, ...] = ()
    dtype: Dtype = "bf16"  # of whatever is not quantised
    quantization: str | None = None  # as the checkpoint names it: "awq", "fp8" ...
    converted_from: Dtype | None = None  # the checkpoint's own precision, where another was asked for
    head_format: WeightFormat | None = None
    embedding_format: WeightFormat | None = None
    gguf_type: str | None = None  # such as q4_k_m
    projector_params: Count = 0  # of the towers, which a GGUF conversion moves to a file of their own
    kv_dtype: KvDtype | None = None  # declared by the checkpoint
    checkpoint_bytes: int | None = None  # what an engine loads, counted from the real tensors
    remote_code: bool = False  # its config names code in the checkpoint, which engines run only if told to
    mtp_layers: Count = 0  # for multi-token prediction, which an engine loads only to speculate
    estimated: str | None = None  # why the architecture is a guess
    unchecked: bool = False  # a catalog entry that has not been compared with its published config

    @cached_property
    def kinds(self) -> tuple[tuple[Layer, int], ...]:
        """Each distinct layer, and how many there are of it."""
        return tuple(Counter(self.layers).items())

    @property
    def head(self) -> Linear:
        return Linear("head", self.vocab, self.hidden, format=self.head_format or FORMATS[self.dtype])

    @property
    def is_moe(self) -> bool:
        return any(layer.experts for layer, _ in self.kinds)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(mixer, Recurrent) for layer, _ in self.kinds for mixer in layer.mixers)

    @property
    def has_latent_attention(self) -> bool:
        """Whether all heads share one cached vector, which tensor parallelism therefore cannot divide."""
        mixers = (mixer for layer, _ in self.kinds for mixer in layer.mixers)
        return any(isinstance(mixer, LatentAttention | CompressedAttention) for mixer in mixers)

    @cached_property
    def weights(self) -> Dtype:
        """The precision that most of the layers' weights are in."""
        params: Counter[Dtype] = Counter()
        for layer, count in self.kinds:
            for linear in layer.linears:
                params[linear.dtype] += count * linear.params
            for linear in layer.expert_linears:
                params[linear.dtype] += count * linear.params * (layer.experts.held if layer.experts else 0)
        return params.most_common(1)[0][0]

    @property
    def precision(self) -> str:
        """The weights' precision as a user would name it, such as `fp8` or `q4_k_m`."""
        return self.gguf_type or self.weights

    @property
    def params_total(self) -> int:
        return sum(count * layer.params for layer, count in self.kinds) + self._outer_params + self.tower_params

    @property
    def params_active(self) -> int:
        """The text model's parameters, less the routed experts that a token does not use."""
        return sum(count * layer.active_params for layer, count in self.kinds) + self._outer_params

    @property
    def final_params(self) -> int:
        """The parameters of the final norm, and of whatever else is neither a layer, an embedding nor the head."""
        return self.norms * self.hidden + self.other_params

    @property
    def tower_params(self) -> int:
        return sum(tower.params for tower in self.towers)

    @property
    def weight_bytes(self) -> int:
        """The bytes that an engine loads: tied weights once, and no multi-token-prediction layers."""
        return self.checkpoint_bytes or self.computed_bytes

    @cached_property
    def computed_bytes(self) -> int:
        plain = self.embedding_params + self.final_params + self.tower_params
        outer = int(plain * BYTES_PER_ELEMENT[self.dtype]) + (0 if self.tied else self.head.bytes)
        outer += (self.embedding_format or FORMATS[self.dtype]).bytes_of(self.vocab, self.hidden)
        return sum(count * layer.weight_bytes for layer, count in self.kinds) + outer

    @property
    def state_bytes(self) -> int:
        return sum(count * layer.state_bytes for layer, count in self.kinds)

    def kv_bytes(self, context: int, kv_dtype: Dtype = "bf16") -> int:
        """The bytes of one sequence's KV cache. Windowed layers are capped, and recurrent state is left out."""
        return sum(count * layer.kv_bytes(context, kv_dtype) for layer, count in self.kinds)

    def has_shape_of(self, other: "Model") -> bool:
        """Whether the two are one model, allowing for fine-tuning, quantisation and another file format."""
        return (len(self.layers), self.hidden, self.is_moe) == (len(other.layers), other.hidden, other.is_moe)

    def cache_dtype(self, asked: Dtype | None = None) -> Dtype:
        """The precision that an engine caches in: as asked, else as the checkpoint declares, else the model's own."""
        return asked or self.kv_dtype or self.dtype

    @property
    def _outer_params(self) -> int:
        return (2 - self.tied) * self.vocab * self.hidden + self.embedding_params + self.final_params
