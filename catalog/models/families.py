"""From a Hugging Face config to a model, by the recipe of its family."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ..errors import InputError
from .blocks import Attention, DenseMlp, Experts, LatentAttention, Mixer, Mlp, Recurrent
from .description import Layer, Model, Tower
from .recipes import Config, Formulas, Recipe, load_recipes

MAX_LAYERS = 1024
TEXT_CONFIG_KEYS = ("text_config", "language_config", "llm_config")
_MIXERS: dict[str, type[Mixer]] = {"attention": Attention, "latent": LatentAttention, "recurrent": Recurrent}
_MLPS: dict[str, type[Mlp]] = {"dense": DenseMlp, "experts": Experts}


def describe(name: str, config: Config) -> Model:
    """The unquantised model. An unknown family is read as a common decoder, and marked as estimated."""
    outer_type = str(config.get("model_type") or "").lower()
    nested = text_config(config)
    text = _inherit(config, nested) if nested is not None else config
    families = load_recipes("families")
    family = _family([str(text.get("model_type")).lower(), f"{outer_type}_text", outer_type])
    recipe = families[family or "unknown"]
    if nested is not None:
        text = {**recipe.get("nested_defaults", {}), **text}
    if family is None:
        _require_decoder(config, outer_type)
    model = build(name, outer_type or "unknown", recipe, text)
    towers, doubt = _towers(config, outer_type, model.hidden)
    if family is None:
        doubt = f"its type, {outer_type or 'unnamed'}, is not a known family, so it is read as a common decoder"
    return replace(model, towers=towers, estimated=model.estimated or doubt)


def build(name: str, family: str, recipe: Recipe, config: Config) -> Model:
    formulas = Formulas(recipe, config)
    depth = formulas.value("layers", "count")
    if type(depth) is not int or not 1 <= depth <= MAX_LAYERS:
        raise formulas.refusal("layers", "count")
    model = formulas.build("model", Model, name=name, family=family, layers=())
    return replace(model, layers=tuple(_layer(formulas, index, model) for index in range(depth)))


def text_config(config: Config) -> Config | None:
    """The language model's own config, where a multimodal one wraps it."""
    return next((config[key] for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)), None)


def _inherit(outer: Config, text: Config) -> Config:
    """Tying and precision are often stated only on the wrapper."""
    shared = {key: outer[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if outer.get(key) is not None}
    return {**shared, **text}


def _family(candidates: Iterable[str]) -> str | None:
    return next((name for name in candidates if name != "unknown" and name in load_recipes("families")), None)


def _require_decoder(config: Config, model_type: str) -> None:
    classes = str(config.get("architectures") or "")
    generates = any(suffix in classes for suffix in ("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    encoder = model_type.endswith(("bert", "berta")) or "MaskedLM" in classes or "Classification" in classes
    if config.get("is_encoder_decoder") or (encoder and not generates):
        raise InputError(f"{model_type or 'it'} is not a decoder-only language model, the only kind that is planned.")


def _layer(formulas: Formulas, index: int, model: Model) -> Layer:
    formulas.layer = index

    def present(sections: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(formulas.build(name, kind) for name, kind in sections.items() if formulas.applies(name))

    shared = (formulas.build("shared", DenseMlp, role="shared"),) if formulas.applies("shared") else ()
    bare = formulas.build("layer", Layer, hidden=model.hidden, dtype=model.dtype, mixers=(), mlps=())
    layer = replace(bare, mixers=present(_MIXERS), mlps=present(_MLPS) + shared)
    if not layer.blocks:
        raise InputError(f"layer {index} is of no known kind.")
    return layer


def _towers(config: Config, model_type: str, hidden: int) -> tuple[tuple[Tower, ...], str | None]:
    """The vision and audio encoders, and a reason for doubt if one is unknown."""
    recipes, towers, doubt = load_recipes("towers"), [], None
    for sense in ("vision", "audio"):
        if not isinstance(own := config.get(f"{sense}_config"), dict):
            continue
        recipe = recipes.get(f"{model_type}_{sense}")
        if recipe is None:
            doubt = f"its {sense} encoder is not a known one, so it is sized as a plain transformer"
        formulas = Formulas(recipe or recipes["encoder"], {**own, "text_width": hidden, "outer": config})
        towers.append(formulas.build("tower", Tower))
    return tuple(towers), doubt
