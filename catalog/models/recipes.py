"""Recipes: TOML tables whose strings are formulas over the keys of a config. docs/models.md explains the format."""

import ast
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from simpleeval import EvalWithCompoundTypes, InvalidExpression

from ..errors import InputError

DATA = Path(__file__).parent / "data"

Config = Mapping[str, Any]
Recipe = Mapping[str, Any]
T = TypeVar("T")

_KEYS_SHOWN = 4
_LOOKED_UP = ("let", "defaults", "nested_defaults")  # tables that count only where a formula names them
_NOT_INHERITED: Recipe = {"aliases": (), "nested_defaults": {}, "unchecked": False}


@cache
def load_recipes(folder: str) -> dict[str, Recipe]:
    """Every recipe in a data folder, by name, with what it inherits from its `base` filled in."""
    tables: dict[str, Recipe] = {}
    for path in sorted((DATA / folder).glob("*.toml")):
        tables |= tomllib.loads(path.read_text(encoding="utf-8"))

    def resolve(name: str) -> Recipe:
        own = tables[name]
        base = {**(resolve(own["base"]) if "base" in own else {}), **_NOT_INHERITED}
        merged = {key: base.get(key, {}) | value for key, value in own.items() if isinstance(value, dict)}
        return {**base, **own, **merged}

    return {name: resolve(name) for name in tables}


class Formulas:
    """Evaluates a recipe. A name is the layer index `i`, a `let`, a config key, a default, or else None."""

    def __init__(self, recipe: Recipe, config: Config) -> None:
        self.layer = 0
        self._recipe, self._config = recipe, config
        self._keys_read: dict[str, Any] = {}
        self._layer_read = False
        functions = {"bool": bool, "int": int, "len": len, "max": max, "min": min, "own_value": self._own_value}
        self._evaluator = EvalWithCompoundTypes(names=lambda node: self._look_up(node.id), functions=functions)

    def value(self, section: str, field: str) -> Any:
        self._keys_read, self._layer_read = {}, False
        try:
            return self._evaluate(self._recipe.get(section, {}).get(field))
        except (ArithmeticError, AttributeError, InvalidExpression, LookupError, TypeError, ValueError):
            raise self.refusal(section, field) from None

    def applies(self, section: str) -> bool:
        """Whether the recipe has this section, and its `when`, if any, holds for the layer."""
        return section in self._recipe and ("when" not in self._recipe[section] or bool(self.value(section, "when")))

    def build(self, section: str, kind: type[T], **given: Any) -> T:
        """The struct that a section describes. A formula that yields None leaves its field at the default."""
        values = {field: self.value(section, field) for field in self._recipe.get(section, {}) if field != "when"}
        try:
            return msgspec.convert({k: v for k, v in values.items() if v is not None} | given, kind, strict=False)
        except msgspec.ValidationError as error:
            if not (field := re.search(r"`(?:\$\.)?(\w+)`$", str(error))):
                raise InputError(f"{error}.") from None
            self.value(section, field[1])
            raise self.refusal(section, field[1]) from None

    def words(self) -> set[str]:
        """Every name and quoted word that the recipe may look up, but for sections that no config can switch on."""
        sections = (name for name, section in self._recipe.items() if isinstance(section, dict))
        live = (name for name in sections if name not in _LOOKED_UP and not self._is_ruled_out(name))
        pending = [formula for name in live for formula in self._recipe[name].values()]
        definitions = {**self._recipe.get("defaults", {}), **self._recipe.get("let", {})}
        found: set[str] = set()
        while pending:
            if isinstance(formula := pending.pop(), str):
                new = _words_in(formula) - found
                found |= new
                pending += map(definitions.get, new)
        return found - set(self._recipe.get("let", {}))

    def refusal(self, section: str, field: str) -> InputError:
        """An error that shows the config keys behind the formula evaluated last."""
        facts = ", ".join(f"{key} is {_brief(value)}" for key, value in list(self._keys_read.items())[-_KEYS_SHOWN:])
        return InputError(f"{section}.{field} cannot be worked out where {facts}. Correct the key that is wrong.")

    def _is_ruled_out(self, section: str) -> bool:
        return not (self.applies(section) or self._keys_read or self._layer_read)

    def _evaluate(self, formula: Any) -> Any:
        return self._evaluator.eval(formula, _parse(formula)) if isinstance(formula, str) else formula

    def _own_value(self, value: Any) -> Any:
        """This layer's value of a key that holds either one value or a list with one for each layer."""
        return value[self.layer] if isinstance(value, list) else value

    def _look_up(self, name: str) -> Any:
        if name == "i":
            self._layer_read = True
            return self.layer
        if name in self._recipe.get("let", {}):
            return self._evaluate(self._recipe["let"][name])
        default = self._recipe.get("defaults", {}).get(name)
        value = self._config[name] if name in self._config else self._evaluate(default)
        self._keys_read[name] = value
        return value


@cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(f"({formula})", mode="eval").body


@cache
def _words_in(formula: str) -> frozenset[str]:
    nodes = list(ast.walk(_parse(formula)))
    quoted = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)).union(quoted)


def _brief(value: Any) -> str:
    if value is None:
        return "missing"
    return f"a list of {len(value)}" if isinstance(value, list) else f"{value!r:.40}"
