"""`roofcast model`: a model's parameters, weight bytes and cache bytes."""

from collections.abc import Iterator
from typing import Annotated, Any

from ...catalog.models import load_model
from ...catalog.models.sizes import USUAL_CONTEXT, Sizes, size_model
from ...roofline.api import Count, Setup, options_of
from ..options.cases import Answer, question
from ..options.command import among
from ..options.common import ModelName
from ..terminal import figure, gib, print_table, say

Context = Annotated[
    int | None,
    Count(
        "--context",
        help=f"The sequence length to size the KV cache for; {USUAL_CONTEXT:,} by default.",
        most=100_000_000,
    ),
]


@question(among(options_of(Setup), "weights", "kv_dtype"))
def model(model: ModelName, context: Context = None, **options: Any) -> Answer:
    """Show a model's parameters, weight size and KV cache size."""
    setup = Setup(**options)
    sizes = size_model(load_model(model, setup.weights), context, setup.kv_dtype or "bf16")
    headline = {
        "Parameters": _billions(sizes.params_total) + (" (estimated)" if sizes.estimated else ""),
        "Active": _billions(sizes.params_active),
        "Weight size": gib(sizes.weight_bytes),
        "KV cache": gib(sizes.kv_bytes),
    }
    return Answer(sizes, lambda: _show(sizes), headline, sizes.warnings)


def _show(sizes: Sizes) -> None:
    trained = f", trained for up to {sizes.max_context:,} tokens of context" if sizes.max_context else ""
    say(f"{sizes.model} ({'estimated' if sizes.estimated else sizes.family}{trained})", "bold")
    say()
    layers = [(str(kind.count), kind.mixer, kind.mlp) for kind in sizes.layers]
    print_table("", ["Layers", "Attention (query/KV heads) or recurrence", "MLP"], layers, left=3)
    print_table("", ["", "Exactly", "About"], _rows(sizes))
    counted = sizes.weight_bytes_source == "checkpoint"
    source = "counted from the tensors of the checkpoint" if counted else "computed from the architecture"
    say(f"The weight size is {source}.")


def _rows(sizes: Sizes) -> Iterator[tuple[str, str, str]]:
    counts = {"Parameters": sizes.params_total, "  active per token": sizes.params_active}
    if sizes.params_encoders:
        counts["  in vision and audio encoders"] = sizes.params_encoders
    method = f" ({sizes.quantization})" if sizes.quantization not in (None, sizes.weights) else ""
    amounts = {
        f"Weights, {sizes.weights}{method}": sizes.weight_bytes,
        f"KV cache, {sizes.kv_dtype}, {sizes.context:,} tokens": sizes.kv_bytes,
        "  per token": sizes.kv_bytes_per_token,
    }
    if sizes.state_bytes:
        amounts["Fixed state per sequence"] = sizes.state_bytes
    yield from ((label, f"{params:,}", _billions(params)) for label, params in counts.items())
    yield from ((label, f"{size:,} bytes", _both_units(size)) for label, size in amounts.items())


def _billions(params: int) -> str:
    return f"{figure(params / 1e9)}B"


def _both_units(size: int) -> str:
    power, prefix = (3, "G") if size >= 1e9 else (2, "M") if size >= 1e6 else (1, "K")
    return f"{figure(size / 1000**power)} {prefix}B = {figure(size / 1024**power)} {prefix}iB"
