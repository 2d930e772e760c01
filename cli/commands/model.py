"""`roofcast model`: a model's parameters, weight bytes and cache bytes."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.models import Attention, DenseMlp, Experts, LatentAttention, Model, Recurrent, load_model
from ...catalog.models.blocks import Block
from ..options.cases import Answer
from ..options.common import KvDtype, ModelName, Weights, count
from ..terminal import figure, gib, print_table, say, warn

USUAL_CONTEXT = 4096

Context = Annotated[
    int | None,
    count("--context", help=f"Tokens in one sequence's cache. {USUAL_CONTEXT:,} if not given.", most=100_000_000),
]


class LayerKind(msgspec.Struct):
    count: int
    mixer: str
    mlp: str


class Sizes(msgspec.Struct):
    model: str
    family: str
    estimated: bool
    params_total: int
    params_active: int
    params_encoders: int
    weights: Dtype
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


def model(model: ModelName, context: Context = None, weights: Weights = None, kv_dtype: KvDtype = None) -> Answer:
    """Size a model: its parameters, its weights, and the cache of one sequence."""
    sizes = _measure(load_model(model, weights), context, kv_dtype or "bf16")
    headline = {
        "Parameters": _billions(sizes.params_total) + (" (estimated)" if sizes.estimated else ""),
        "Active": _billions(sizes.params_active),
        "Weight size": gib(sizes.weight_bytes),
        "KV cache": gib(sizes.kv_bytes),
    }
    return Answer(sizes, lambda: _show(sizes), headline)


def _measure(model: Model, context: int | None, kv_dtype: Dtype) -> Sizes:
    context = context or min(USUAL_CONTEXT, model.max_context or USUAL_CONTEXT)
    return Sizes(
        model=model.name,
        family=model.family,
        estimated=model.estimated is not None,
        params_total=model.params_total,
        params_active=model.params_active,
        params_encoders=model.tower_params,
        weights=model.weights,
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
    if model.max_context and context > model.max_context:
        yield f"{context:,} tokens is beyond the trained length of {model.max_context:,}: the size is only arithmetic."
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
        case Recurrent():
            return f"recurrent, {block.out_width:,} wide"
        case DenseMlp():
            return f"{block.role}, {block.ffn:,} wide"
        case Experts():
            return f"{block.top_k} of {block.experts} experts, {block.ffn:,} wide"


def _show(sizes: Sizes) -> None:
    trained = f", trained to {sizes.max_context:,} tokens" if sizes.max_context else ""
    say(f"{sizes.model} ({'estimated' if sizes.estimated else sizes.family}{trained})", "bold")
    say()
    print_table("", ["Layers", "Mixer", "MLP"], [(str(k.count), k.mixer, k.mlp) for k in sizes.layers], left=3)
    print_table("", ["", "Exactly", "About"], _rows(sizes))
    counted = sizes.weight_bytes_source == "checkpoint"
    say(f"Weights are {'counted from the tensors of the checkpoint' if counted else 'computed from the architecture'}.")
    for warning in sizes.warnings:
        warn(warning)


def _rows(sizes: Sizes) -> Iterator[tuple[str, str, str]]:
    counts = {"Parameters": sizes.params_total, "  active for a token": sizes.params_active}
    if sizes.params_encoders:
        counts["  in vision and audio encoders"] = sizes.params_encoders
    method = f" ({sizes.quantization})" if sizes.quantization not in (None, sizes.weights) else ""
    amounts = {
        f"Weights, {sizes.weights}{method}": sizes.weight_bytes,
        f"KV cache, {sizes.kv_dtype}, {sizes.context:,} tokens": sizes.kv_bytes,
        "  one token": sizes.kv_bytes_per_token,
    }
    if sizes.state_bytes:
        amounts["Recurrent state, one sequence"] = sizes.state_bytes
    yield from ((label, f"{params:,}", _billions(params)) for label, params in counts.items())
    yield from ((label, f"{size:,} bytes", _both_units(size)) for label, size in amounts.items())


def _billions(params: int) -> str:
    return f"{figure(params / 1e9)}B"


def _both_units(size: int) -> str:
    power, prefix = (3, "G") if size >= 1e9 else (2, "M") if size >= 1e6 else (1, "K")
    return f"{figure(size / 1000**power)} {prefix}B = {figure(size / 1024**power)} {prefix}iB"
