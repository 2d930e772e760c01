"""llama.cpp's mixtures of block formats, such as q4_k_m, each as one format of their mean size."""

from collections.abc import Callable

from msgspec.structs import replace

from ..files import read_data
from .description import Layer, Model
from .formats import FORMATS, Linear, WeightFormat

_TABLE_SHARE = 525_336_576 / 8_030_261_248  # of Llama 3.1 8B's weights: its embedding, and again its head
_GROUP = 64
_SUPER_BLOCK, _Q6_K, _Q8_0 = 256, 6.5625, 8.5
_FALLBACKS = {"q4_k": (4.5, 5.5), "q5_k": (5.5, 6.0), "q6_k": (5.5, _Q8_0)}  # to Q5_0, Q5_1 and Q8_0


def gguf_types() -> dict[str, tuple[float, float, float]]:
    return read_data("models/data/gguf.toml")["types"]  # type: ignore[no-any-return]


def as_gguf_type(model: Model, name: str) -> Model:
    """The model as llama-quantize would write it in that type."""
    whole, embedding, head = gguf_types()[name]
    layers = (whole - _TABLE_SHARE * (embedding + head)) / (1 - 2 * _TABLE_SHARE)

    def layer_format(linear: Linear) -> WeightFormat:
        return linear.format if linear.dtype == "mxfp4" else _format(_as_written(name, layers, linear.k))

    embedding, head = (_as_written(name, bits, model.hidden) for bits in (head if model.tied else embedding, head))
    return _in_gguf(_converted(model), name, layer_format, embedding, head)


def as_converted(model: Model) -> Model:
    """A checkpoint as it comes out of conversion to GGUF, with no type asked for.

    Its 16-bit weights stay as they are. Beside MXFP4 experts, the rest are published as Q8_0.
    """
    if model.gguf_type or model.weights not in ("fp32", "fp16", "bf16", "mxfp4"):
        return model
    if model.weights == "mxfp4":
        return replace(as_gguf_type(model, "q8_0"), gguf_type="mxfp4", quantization="mxfp4")
    apart = {"towers": (), "projector_params": model.tower_params}
    return replace(_converted(model), gguf_type=model.weights, kv_dtype=None, remote_code=False, **apart)


def with_bits(model: Model, name: str, layers: float, embedding: float, head: float) -> Model:
    return _in_gguf(model, name, lambda _: _format(layers), embedding, head)


def _converted(model: Model) -> Model:
    return replace(model, converted_from=model.converted_from or model.weights, checkpoint_bytes=None)


def _as_written(name: str, bits: float, width: int) -> float:
    """The bits per weight of a matrix. Most types need rows in multiples of 256, and otherwise fall back to more bits.

    A mixture is taken to be of the type in its name and of Q6_K.
    """
    if not width % _SUPER_BLOCK or ("_k" not in name and not name.startswith("iq")) or name == "iq4_nl":
        return bits
    base, fallback = _FALLBACKS.get(name[:4], (min(bits, 4.5), 4.5))
    return fallback + (_Q8_0 - fallback) * min(max(bits - base, 0) / (_Q6_K - base), 1)


def _in_gguf(
    model: Model, name: str, layer_format: Callable[[Linear], WeightFormat], embedding: float, head: float
) -> Model:
    """The model in these GGUF formats, less its vision and audio encoders, which come in a file of their own."""

    def packed(layer: Layer) -> Layer:
        linears = (linear for linear in (*layer.linears, *layer.expert_linears) if linear.quantizable)
        return replace(layer, quantized=tuple((linear.name, layer_format(linear)) for linear in linears))

    kinds = {layer: packed(layer) for layer, _ in model.kinds}
    return replace(
        model,
        layers=tuple(kinds[layer] for layer in model.layers),
        towers=(),
        projector_params=model.tower_params or model.projector_params,
        quantization=name,
        gguf_type=name,
        embedding_format=_format(embedding),
        head_format=_format(head),
        kv_dtype=None,
        remote_code=False,
    )


def _format(bits: float) -> WeightFormat:
    if bits > 15:
        return FORMATS["fp32" if bits > 24 else "fp16"]
    return WeightFormat("int4" if bits < 6 else "int8", int(bits), round(bits % 1 * _GROUP), group=_GROUP)
