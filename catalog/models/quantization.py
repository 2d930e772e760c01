"""Giving a model's linear layers their storage formats, from a checkpoint's scheme or as a what-if."""

from collections.abc import Callable
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from ..errors import InputError
from .description import KvDtype, Layer, Model
from .formats import FORMATS, WeightFormat
from .gguf_types import as_gguf_type, gguf_types
from .patterns import Patterns, module_paths


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: WeightFormat
    only: tuple[str, ...] | None = None  # None: every linear layer


class Scheme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A checkpoint's quantisation. A module takes the first rule that covers it, unless `skip` covers it."""

    name: str
    rules: tuple[Rule, ...]
    skip: tuple[str, ...] = ()
    head: WeightFormat | None = None
    kv_dtype: KvDtype | None = None
    doubt: str | None = None


def quantize(model: Model, scheme: Scheme) -> Model:
    skipped = Patterns(scheme.skip)
    rules = [(rule.format, None if rule.only is None else Patterns(rule.only)) for rule in scheme.rules]

    def format_of(index: int, linear: str) -> WeightFormat | None:
        paths = module_paths(model.family, index, linear)
        if scheme.skip and skipped.cover(paths):
            return None
        return next((format for format, only in rules if only is None or only.cover(paths)), None)

    return replace(
        model,
        layers=tuple(_with_formats(layer, index, format_of) for index, layer in enumerate(model.layers)),
        quantization=scheme.name,
        head_format=None if model.tied else scheme.head,
        kv_dtype=scheme.kv_dtype,
        estimated=model.estimated or scheme.doubt,
    )


def precisions() -> tuple[str, ...]:
    return *FORMATS, *gguf_types()


@lru_cache(maxsize=128)
def with_weights(model: Model, name: str, group: int | None = None) -> Model:
    """The model with its layers' linears at another precision. A checkpoint already in that one stays as it is.

    `group` replaces the usual count of weights that share a scale. Checkpoints with such groups leave a matrix at 16
    bits if its width is not a multiple of the usual group.
    """
    if name in gguf_types():
        return model if name == model.gguf_type else as_gguf_type(model, name)
    if not (format := next((each for dtype, each in FORMATS.items() if dtype == name), None)):
        raise InputError(f"There is no weight precision {name!r}. Choose from {', '.join(precisions())}.")
    weights, quantized = format.dtype, format.bits < 16
    usual_group = format.group if group and format.group else 1
    if group:
        format = replace(format, group=group)
    elif weights in (model.precision, model.precision.removesuffix("-block")) and quantized == bool(model.quantization):
        return model
    dtype = model.dtype if quantized else weights

    def converted(layer: Layer) -> Layer:
        odd = {linear.name for linear in (*layer.linears, *layer.expert_linears) if linear.k % usual_group}
        return _with_formats(
            replace(layer, dtype=dtype), 0, lambda _, name: format if quantized and name not in odd else None
        )

    layers = {layer: converted(layer) for layer, _ in model.kinds}
    return replace(
        model,
        layers=tuple(layers[layer] for layer in model.layers),
        dtype=dtype,
        quantization=weights if quantized else None,
        converted_from=model.converted_from or model.weights,
        head_format=None,
        embedding_format=None,
        gguf_type=None,
        checkpoint_bytes=None,
    )


def _with_formats(layer: Layer, index: int, format_of: Callable[[int, str], WeightFormat | None]) -> Layer:
    names = [linear.name for linear in (*layer.linears, *layer.expert_linears) if linear.quantizable]
    return replace(layer, quantized=tuple((name, format) for name in names if (format := format_of(index, name))))
