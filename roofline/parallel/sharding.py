"""One GPU's share of a model under each kind of parallelism, by the engines' rules."""

from collections import Counter
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import ceil

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import BYTES_PER_ELEMENT
from ...catalog.models import (
    Attention,
    CompressedAttention,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Mixer,
    Mlp,
    Model,
    Recurrent,
)
from ...catalog.models.formats import FORMATS
from .parallelism import ONE_GPU, Parallelism


class Stage(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
    """What each GPU of one pipeline stage holds. Its layers have that GPU's shapes."""

    layers: tuple[Layer, ...]
    head: Linear | None  # on the last stage
    weight_bytes: int

    @cached_property
    def kinds(self) -> tuple[tuple[Layer, int], ...]:
        """Each distinct layer, and how many there are of it."""
        return tuple(Counter(self.layers).items())


@lru_cache(maxsize=256)
def shard(model: Model, parallelism: Parallelism = ONE_GPU) -> tuple[Stage, ...]:
    """A model's pipeline stages."""
    parallelism.check(model)
    tp, pp = parallelism.tp, parallelism.pp
    split = {layer: _split_layer(layer, parallelism) for layer, _ in model.kinds}
    head = replace(model.head, n=ceil(model.vocab / tp))
    real_over_computed = model.weight_bytes / model.computed_bytes
    stages = []
    for index, (start, end) in enumerate(pairwise([0, *accumulate(_stage_depths(len(model.layers), pp))])):
        first, last = index == 0, index == pp - 1
        layers = tuple(split[layer] for layer in model.layers[start:end])
        size = sum(layer.weight_bytes for layer in layers) + _outer_bytes(model, head, tp, first, last)
        stages.append(Stage(layers, head if last else None, round(size * real_over_computed)))
    return tuple(stages)


@lru_cache(maxsize=1024)
def cut_group(model: Model, parallelism: Parallelism) -> int | None:
    """The size of a quantisation group that this split cuts through, if any. Engines pad FP4, but refuse these."""
    for layer, _ in model.kinds if parallelism.width > 1 else ():
        part = _split_layer(layer, parallelism)
        for whole, piece in zip(layer.linears + layer.expert_linears, part.linears + part.expert_linears, strict=True):
            group = whole.format.group
            if group and whole.dtype in ("int4", "int8", "fp8-block") and piece.k % group and not whole.k % group:
                return group
    return None


def with_groups_whole(model: Model, parallelism: Parallelism) -> Parallelism:
    """Switches to expert parallelism where slicing the experts is all that would cut a quantisation group."""
    if not (model.is_moe and cut_group(model, parallelism)):
        return parallelism
    whole_experts = replace(parallelism, expert_parallel=True)
    return parallelism if whole_experts.obstacle(model) or cut_group(model, whole_experts) else whole_experts


def _stage_depths(layers: int, pp: int) -> list[int]:
    """The layers in each stage. As in vLLM, spare ones go to the stages before the last, which holds the head."""
    even, spare = divmod(layers, pp)
    return [even + 1 if pp - 1 - spare <= stage < pp - 1 else even for stage in range(pp)]


def _split_layer(layer: Layer, parallelism: Parallelism) -> Layer:
    mixers = tuple(_split_mixer(mixer, parallelism.tp) for mixer in layer.mixers)
    return replace(layer, mixers=mixers, mlps=tuple(_split_mlp(mlp, parallelism) for mlp in layer.mlps))


def _split_mixer(mixer: Mixer, tp: int) -> Mixer:
    match mixer:
        case Attention():
            return replace(mixer, heads=mixer.heads // tp, kv_heads=max(1, mixer.kv_heads // tp))
        case LatentAttention():  # the latent, and so the cache, is whole on every GPU
            return replace(mixer, heads=mixer.heads // tp)
        case CompressedAttention():
            return replace(mixer, heads=mixer.heads // tp, out_groups=ceil(mixer.out_groups / tp))
        case Recurrent():
            divided = ("heads", "in_width", "out_width", "state", "conv_width", "other_params")
            return replace(mixer, **{field: ceil(getattr(mixer, field) / tp) for field in divided})


def _split_mlp(mlp: Mlp, parallelism: Parallelism) -> Mlp:
    if not isinstance(mlp, Experts):
        return replace(mlp, ffn=mlp.ffn // parallelism.tp)
    if parallelism.expert_parallel:
        return replace(mlp, ranks=parallelism.width)
    return replace(mlp, ffn=mlp.ffn // parallelism.width)


def _outer_bytes(model: Model, head: Linear, tp: int, first: bool, last: bool) -> float:
    """The bytes of a stage's weights outside its layers. A pipeline needs tied embeddings at both of its ends."""
    towers = sum(tower.params - tower.split_params * (1 - 1 / tp) for tower in model.towers)
    params, embedding = 0.0, 0.0
    if first:
        params = model.embedding_params / tp + towers
        embedding = (model.embedding_format or FORMATS[model.dtype]).bytes_of(head.n, head.k)
    if last:
        params += model.final_params
    own_head = head.bytes if last and not (model.tied and first) else 0
    return params * BYTES_PER_ELEMENT[model.dtype] + embedding + own_head
