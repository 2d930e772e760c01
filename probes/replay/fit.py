"""Which models can be replayed, and how much of one fits."""

from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.models import Attention, DenseMlp, Experts, Layer, Model
from ...kernels.int4 import GROUP
from ..harness.bench import Bench
from .weights import MULTIPLIERS

_HEAD_DIMS = (64, 128, 256)
_MEMORY_SHARE = 0.7  # the rest is for activations, and for quantising a layer
_TINY_LAYERS, _TINY_HIDDEN, _TINY_VOCAB = 2, 512, 2048


def require_replayable(model: Model, bench: Bench) -> None:
    for layer, _ in model.kinds:
        if lacking := _lacking(layer):
            raise InputError(f"The replay has no kernels for {model.name}'s {lacking}. Try a Llama, Qwen3 or Mixtral.")
        for linear in (*layer.linears, *layer.expert_linears, model.head):
            if linear.dtype not in MULTIPLIERS:
                raise InputError(f"The replay does not run {linear.dtype} weights. Add --weights bf16, fp8 or int4.")
            if bench.device.type == "cuda" and (reason := MULTIPLIERS[linear.dtype].why_unsupported(bench.chip.arch)):
                raise InputError(f"Replaying {linear.dtype} {reason}. Add --weights bf16 or int4.")
        tiled = [*layer.expert_linears, *(linear for linear in layer.linears if linear.dtype == "int4")]
        if any(linear.k % GROUP for linear in tiled):
            raise InputError(f"INT4 and expert kernels need widths in multiples of {GROUP}. Try another model.")


def layers_that_fit(model: Model, cached_tokens: int, bench: Bench) -> Model:
    room = _MEMORY_SHARE * bench.free_bytes - 3 * model.head.bytes  # the check holds it in FP32 as well
    layers = []
    for layer in model.layers:
        room -= layer.weight_bytes + cached_tokens * layer.kv_bytes(1)
        if room >= 0:
            layers.append(layer)
    if not layers:
        raise InputError(f"Not one layer of {model.name} fits in the card's free memory. Try a smaller model.")
    return replace(model, layers=tuple(layers))


def tiny(model: Model) -> Model:
    """The same kinds of layer, small enough for a CPU."""

    def shrink(mlp: DenseMlp | Experts) -> DenseMlp | Experts:
        if isinstance(mlp, DenseMlp):
            return replace(mlp, ffn=2 * _TINY_HIDDEN)
        return replace(mlp, experts=16, top_k=2, ffn=_TINY_HIDDEN // 2)

    def shrunk(layer: Layer) -> Layer:
        mixers = (
            replace(m, heads=4, kv_heads=2, head_dim=128) if isinstance(m, Attention) else m for m in layer.mixers
        )
        return replace(layer, hidden=_TINY_HIDDEN, mixers=tuple(mixers), mlps=tuple(map(shrink, layer.mlps)))

    layers = tuple(map(shrunk, model.layers[-_TINY_LAYERS:]))
    return replace(model, hidden=_TINY_HIDDEN, vocab=_TINY_VOCAB, layers=layers, checkpoint_bytes=None)


def _lacking(layer: Layer) -> str | None:
    match layer.mixers:
        case [Attention(gated=False, borrows_kv=False, keys_are_values=False, chunked=False) as attention]:
            if attention.head_dim not in _HEAD_DIMS or attention.value_dim != attention.head_dim:
                return f"heads of size {attention.head_dim}"
        case _:
            return "kind of attention"
    plain = all(mlp.gated and not (isinstance(mlp, Experts) and mlp.latent) for mlp in layer.mlps)
    return None if layer.mlps and plain else "kind of MLP"
