"""llama.cpp's mixtures of block formats, such as q4_k_m, each as one format of their mean size."""

from msgspec.structs import replace

from ..files import read_data
from .description import Layer, Model
from .formats import FORMATS, WeightFormat

_TABLE_SHARE = 525_336_576 / 8_030_261_248  # of Llama 3.1 8B's weights: its embedding, and again its head
_GROUP = 64


def gguf_types() -> dict[str, tuple[float, float, float]]:
    return read_data("models/data/gguf.toml")["types"]  # type: ignore[no-any-return]


def as_gguf_type(model: Model, name: str) -> Model:
    whole, embedding, head = gguf_types()[name]
    layers = (whole - _TABLE_SHARE * (embedding + head)) / (1 - 2 * _TABLE_SHARE)
    converted = replace(model, converted_from=model.converted_from or model.weights, checkpoint_bytes=None)
    return with_bits(converted, name, layers, head if model.tied else embedding, head)


def with_bits(model: Model, name: str, layers: float, embedding: float, head: float) -> Model:
    """Vision and audio encoders come in a file of their own."""

    def packed(layer: Layer) -> Layer:
        names = (linear.name for linear in (*layer.linears, *layer.expert_linears) if linear.quantizable)
        return replace(layer, quantized=tuple((each, _format(layers)) for each in names))

    kinds = {layer: packed(layer) for layer, _ in model.kinds}
    return replace(
        model,
        layers=tuple(kinds[layer] for layer in model.layers),
        towers=(),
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
