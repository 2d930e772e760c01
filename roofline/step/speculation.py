"""Speculative decoding: a drafter proposes some tokens, and the model checks them all in one pass."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.models import Attention, DenseMlp, Layer, Model, Recurrent, load_model

Method = Literal["ngram", "draft", "eagle3", "mtp"]

USUAL_DRAFT_TOKENS = 3
# The chance that a drafted token is accepted, given that the one before was: on hard text, usually, and on easy text.
# From the acceptance lengths in TensorRT-LLM's blog, vLLM's profiles, SpecForge's SpecBundle and InferenceX.
_CHANCES: dict[Method, tuple[float, float, float]] = {
    "ngram": (0.1, 0.35, 0.7),
    "draft": (0.55, 0.79, 0.88),
    "eagle3": (0.5, 0.69, 0.9),
    "mtp": (0.55, 0.8, 0.9),
}
_MOST_JITTER = 0.15
_EAGLE_VOCAB, _EAGLE_HEAD_DIM, _EAGLE_KV_HEADS, _EAGLE_WIDENING = 32_000, 128, 8, 3.5  # as Llama 3.1 8B's head has


class Speculation(msgspec.Struct, frozen=True):
    method: Method
    tokens: int  # drafted for each step
    given_length: float | None
    drafter: Model | None  # with a tied head, which is its only table

    @property
    def acceptance_length(self) -> float:
        """The mean tokens that a step emits, the model's own included."""
        return self.likely_lengths[1]

    @property
    def acceptance_jitter(self) -> float:
        """The share by which one reply's steps may differ from the mean, so that equal requests leave lock step."""
        return min(_MOST_JITTER, self.acceptance_length - 1)

    @property
    def likely_lengths(self) -> tuple[float, ...]:
        """The acceptance lengths on hard, usual and easy text."""
        usual = (sum(chance**place for place in range(self.tokens + 1)) for chance in _CHANCES[self.method])
        return tuple(self.given_length or round(length, 2) for length in usual)


@lru_cache(maxsize=64)
def speculation(model: Model, method: Method, draft: str | None, tokens: int, length: float | None) -> Speculation:
    drafters = {"draft": _draft_model, "eagle3": _eagle_head, "mtp": _mtp_head}
    return Speculation(method, tokens, length, None if method == "ngram" else drafters[method](model, draft))


def _draft_model(model: Model, draft: str | None) -> Model:
    if not draft:
        raise InputError("--speculative draft runs a small model of the same family: name it with --draft-model.")
    return load_model(draft)


def _eagle_head(model: Model, draft: str | None) -> Model:
    """The EAGLE head as its folder describes it, or else of the usual shape: one dense layer and a small vocabulary."""
    if draft and Path(draft).exists():
        return _one_layer_drafter(model, load_model(draft).layers[-1], min(model.vocab, _EAGLE_VOCAB))
    heads = next(mixer.heads for mixer in _last_attending(model).mixers)
    kv_heads = _EAGLE_KV_HEADS if heads % _EAGLE_KV_HEADS == 0 else heads
    mlp = DenseMlp(round(_EAGLE_WIDENING * model.hidden / heads) * heads)
    layer = Layer(model.hidden, (Attention(heads, kv_heads, _EAGLE_HEAD_DIM),), (mlp,))
    return _one_layer_drafter(model, layer, min(model.vocab, _EAGLE_VOCAB))


def _mtp_head(model: Model, _draft: str | None) -> Model:
    if not model.mtp_layers:
        raise InputError(f"{model.name} has no layer for multi-token prediction. Try --speculative eagle3 or ngram.")
    return _one_layer_drafter(model, _last_attending(model), model.vocab)


def _last_attending(model: Model) -> Layer:
    """The model's last attention layer. If it has no MLP, it takes that of the very last layer."""
    attending = (each for each in reversed(model.layers) if each.mixers and not isinstance(each.mixers[0], Recurrent))
    layer = next(attending, model.layers[-1])
    return layer if layer.mlps else replace(layer, mlps=model.layers[-1].mlps)


def _one_layer_drafter(model: Model, layer: Layer, vocab: int) -> Model:
    """A drafter of one layer. `other_params` is the matrix that joins the hidden state to a token's embedding."""
    name, joining = f"{model.name}'s drafter", 2 * model.hidden**2
    return Model(name, model.family, model.hidden, vocab, (layer,), tied=True, other_params=joining)
