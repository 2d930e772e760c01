"""A model's parameters, weight bytes and cache bytes, as one record."""

from collections.abc import Iterator

import msgspec

from ..dtypes import Dtype
from .blocks import Attention, Block, CompressedAttention, DenseMlp, Experts, LatentAttention, Recurrent
from .description import Model

USUAL_CONTEXT = 4096


class LayerKind(msgspec.Struct):
    count: int
    mixer: str
    mlp: str


class Sizes(msgspec.Struct):
    model: str
    family: str
    estimated: bool
    unchecked: bool
    params_total: int
    params_active: int
    params_encoders: int
    weights: str
    quantization: str | None
    weight_bytes: int
    weight_bytes_source: str
    max_context: int | None
    context: int
    kv_dtype: Dtype
    declared_kv_dtype: Dtype | None
    kv_bytes: int
    kv_bytes_per_token: int
    state_bytes: int
    layers: list[LayerKind]
    warnings: list[str]


def size_model(model: Model, context: int | None = None, kv_dtype: Dtype = "bf16") -> Sizes:
    context = context or min(USUAL_CONTEXT, model.max_context or USUAL_CONTEXT)
    return Sizes(
        model=model.name,
        family=model.family,
        estimated=model.estimated is not None,
        unchecked=model.unchecked,
        params_total=model.params_total,
        params_active=model.params_active,
        params_encoders=model.tower_params,
        weights=model.precision,
        quantization=model.quantization,
        weight_bytes=model.weight_bytes,
        weight_bytes_source="checkpoint" if model.checkpoint_bytes else "architecture",
        max_context=model.max_context,
        context=context,
        kv_dtype=kv_dtype,
        declared_kv_dtype=model.kv_dtype,
        kv_bytes=model.kv_bytes(context, kv_dtype),
        kv_bytes_per_token=model.kv_bytes(1, kv_dtype),
        state_bytes=model.state_bytes,
        layers=_layer_kinds(model),
        warnings=list(_warnings(model, context, kv_dtype)),
    )


def _warnings(model: Model, context: int, kv_dtype: Dtype) -> Iterator[str]:
    if model.estimated:
        yield f"The figures for {model.name} are estimated: {model.estimated}."
    if model.unchecked:
        yield (
            f"The catalog's entry for {model.name} has not been checked against its published config. "
            "To be sure, name a folder that holds its config.json."
        )
    if model.max_context and context > model.max_context:
        yield f"{context:,} tokens is beyond the trained length of {model.max_context:,}, so an engine may refuse it."
    if model.kv_dtype and model.kv_dtype != kv_dtype:
        yield f"The checkpoint declares a KV cache of {model.kv_dtype}, which `step` and `plan` use unless told not to."


def _layer_kinds(model: Model) -> list[LayerKind]:
    return [
        LayerKind(count, *(" + ".join(map(_in_words, blocks)) or "none" for blocks in (layer.mixers, layer.mlps)))
        for layer, count in model.kinds
    ]


def _in_words(block: Block) -> str:
    match block:
        case Attention():
            span = f", {'chunks' if block.chunked else 'window'} of {block.window:,}" if block.window else ""
            cache = ", shared cache" if block.borrows_kv else ""
            return f"attention, {block.heads}/{block.kv_heads} heads of {block.head_dim}{span}{cache}"
        case LatentAttention():
            sparse = f", top {block.index_top_k:,} tokens" if block.index_top_k else ""
            return f"latent attention, {block.heads} heads, rank {block.kv_rank}{sparse}"
        case CompressedAttention():
            pooled = f", pools of {block.pool}" if block.pool else ""
            sparse = f", top {block.index_top_k:,}" if block.index_top_k else ""
            return f"compressed attention, {block.heads} heads, last {block.recent:,}{pooled}{sparse}"
        case Recurrent():
            return f"recurrent, {block.out_width:,} wide"
        case DenseMlp():
            return f"{block.role}, {block.ffn:,} wide"
        case Experts():
            return f"{block.top_k} of {block.experts} experts, {block.ffn:,} wide"
