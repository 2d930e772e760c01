"""Fields of a config that its recipe never reads, though they look as if they change the model's size or cache."""

import re
import tomllib
from collections.abc import Iterator, Set
from functools import cache
from typing import Any

from .recipes import DATA, Config, Formulas, Recipe

_FIELDS_SHOWN = 12
_DEEPEST = 4  # levels of nested objects that are searched
# Config classes write these whether or not the family has a use for them, or beside its own spelling.
_CUSTOMARY = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def unread_doubt(recipe: Recipe, text: Config, wrapper: Config) -> str | None:
    """A reason for doubt that names such fields, in the text model's config or in the one that wraps it."""
    known = Formulas(recipe, text).words().union(_CUSTOMARY, recipe.get("harmless", ()))
    own = {key: value for key, value in wrapper.items() if not _matches("of_wrapper", key)}
    fields = [f"{path:.60}" for path in dict.fromkeys([*_unread(text, known), *_unread(own, known)])]
    if not fields:
        return None
    more = f" and {len(fields) - _FIELDS_SHOWN} more" if len(fields) > _FIELDS_SHOWN else ""
    return f"its size or cache may depend on fields that are not understood: {', '.join(fields[:_FIELDS_SHOWN])}{more}"


def _unread(config: Config, known: Set[str], depth: int = 0) -> Iterator[str]:
    for key, value in config.items():
        if not _in_effect(key, value) or _matches("harmless", key):
            continue
        if key not in known and _matches("telling", key):
            yield key
        elif isinstance(value, dict) and depth < _DEEPEST:
            # Inside an object that is never opened, even a familiar name goes unread.
            opened = key in known or key.isdigit()
            yield from (f"{key}.{path}" for path in _unread(value, known if opened else set(), depth + 1))


def _in_effect(key: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    if _matches("neutral_at_one", key):
        return any(item and (item is True or item != 1) for item in values)
    return any(values) or (values == [0] and isinstance(value, list))  # a list may name layer 0


def _matches(kind: str, key: str) -> bool:
    return bool(_patterns()[kind].search(key))


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    lists = tomllib.loads((DATA / "fields.toml").read_text(encoding="utf-8"))
    words = {kind: "|".join(patterns) for kind, patterns in lists.items()}
    shapes = {"telling": r"(^|_)({})s?(_|\d|$)", "neutral_at_one": r"(^|_)({})s?$"}
    return {kind: re.compile(shapes.get(kind, r"^({})$").format(words[kind])) for kind in words}
