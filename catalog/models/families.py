"""From a Hugging Face config to a model, by the recipe of its family."""

import re
from typing import Any

from msgspec.structs import replace

from ..errors import InputError
from .blocks import Attention, CompressedAttention, DenseMlp, Experts, LatentAttention, Mixer, Mlp, Recurrent
from .description import Layer, Model, Tower
from .recipes import Config, Formulas, Recipe, load_recipes
from .unread import unread_doubt

MAX_LAYERS = 1024
TEXT_CONFIG_KEYS = ("text_config", "language_config", "llm_config")
_MIXERS: dict[str, type[Mixer]] = {
    "attention": Attention,
    "latent": LatentAttention,
    "compressed": CompressedAttention,
    "recurrent": Recurrent,
}
_MLPS: dict[str, type[Mlp]] = {"dense": DenseMlp, "experts": Experts}


def describe(name: str, config: Config) -> Model:
    """The unquantised model. Where its family, a field or an encoder is not recognised, it is marked as estimated."""
    model_type = str(config.get("model_type") or "").lower()
    nested = text_config(config)
    text = config if nested is None else _inherit(config, nested)
    recipe, family_doubt = _recognise(model_type, config, text)
    if nested is not None:
        text = {**recipe["nested_defaults"], **text}
    model = build(name, model_type or _class_of(config), recipe, text)
    towers, tower_doubt = _towers(config, model_type, model.hidden)
    unread = unread_doubt(recipe, text, {} if nested is None else config)
    doubt = "; ".join(filter(None, (family_doubt or model.estimated or tower_doubt, unread))) or None
    return replace(model, towers=towers, remote_code="auto_map" in config, estimated=doubt)


def build(name: str, family: str, recipe: Recipe, config: Config) -> Model:
    formulas = Formulas(recipe, config)
    depth = formulas.value("layers", "count")
    if type(depth) is not int or not 1 <= depth <= MAX_LAYERS:
        raise formulas.refusal("layers", "count")
    model = formulas.build("model", Model, name=name, family=family, layers=())
    model = replace(model, layers=tuple(_layer(formulas, index, model) for index in range(depth)))
    if not (model.kv_bytes(1) or model.state_bytes):
        raise InputError("none of its layers keeps a cache or a state, so it cannot generate text alone.")
    return model


def text_config(config: Config) -> Config | None:
    """The language model's own config, where a multimodal one wraps it."""
    return next((config[key] for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)), None)


def _inherit(outer: Config, text: Config) -> Config:
    """The text config with the wrapper's tying and precision, which are often stated only there."""
    shared = {key: outer[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if outer.get(key) is not None}
    return {**shared, **text}


def _recognise(model_type: str, config: Config, text: Config) -> tuple[Recipe, str | None]:
    """The recipe to read `text` by, and a reason for doubt unless the config's type and class both point to it."""
    families = {name: recipe for name, recipe in load_recipes("families").items() if not name.startswith("_")}
    types = (str(text.get("model_type")).lower(), f"{model_type}_text", model_type)
    by_type = next((families[name] for name in types if name in families), None)
    stem = _class_of(config)
    by_class = next((families[name] for name in families if name.removesuffix("_text").replace("_", "") == stem), None)
    if by_type:
        agrees = by_class or not stem or stem[:3] == model_type[:3]
        return by_type, None if agrees else f"its class, {stem:.40}, is not known to be a {model_type:.40} model"
    doubt = f"its type, {model_type or 'unnamed':.40}, is not a known family, so it is read as"
    if by_class:
        return by_class, f"{doubt} its class, {stem}, suggests" if model_type else None
    _require_decoder(config, model_type)
    return load_recipes("families")["_unknown"], f"{doubt} a common decoder"


def _class_of(config: Config) -> str:
    """`qwen3moe`, where the architecture is Qwen3MoeForCausalLM."""
    found = re.search(r"(\w+?)(For[A-Z]|LMHead|Model\b)", str(config.get("architectures")))
    return found[1].lower().replace("_", "") if found else ""


def _require_decoder(config: Config, model_type: str) -> None:
    classes = str(config.get("architectures"))
    generates = re.search("CausalLM|LMHeadModel|ConditionalGeneration", classes)
    encodes = "bert" in model_type or re.search("MaskedLM|Classification", classes)
    if config.get("is_encoder_decoder") or (encodes and not generates):
        raise InputError(
            f"{model_type or 'it':.40} is not a decoder-only language model, and roofcast plans only those."
        )


def _layer(formulas: Formulas, index: int, model: Model) -> Layer:
    formulas.layer = index

    def present(sections: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(formulas.build(name, kind) for name, kind in sections.items() if formulas.applies(name))

    shared = (formulas.build("shared", DenseMlp, role="shared"),) if formulas.applies("shared") else ()
    bare = formulas.build("layer", Layer, hidden=model.hidden, dtype=model.dtype, mixers=(), mlps=())
    return replace(bare, mixers=present(_MIXERS), mlps=present(_MLPS) + shared)


def _towers(config: Config, model_type: str, hidden: int) -> tuple[tuple[Tower, ...], str | None]:
    """The vision and audio encoders, and a reason for doubt if one is unknown."""
    recipes, towers, doubt = load_recipes("towers"), [], None
    for sense in ("vision", "audio"):
        if not isinstance(own := config.get(f"{sense}_config"), dict):
            continue
        recipe = recipes.get(f"{model_type}_{sense}")
        if recipe is None:
            doubt = f"its {sense} encoder is not a known one, so it is sized as a plain transformer"
        formulas = Formulas(recipe or recipes["_unknown"], {**own, "text_width": hidden, "outer": config})
        towers.append(formulas.build("tower", Tower))
    return tuple(towers), doubt
