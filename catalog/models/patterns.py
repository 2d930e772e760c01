"""Matching a quantisation config's module patterns against the linear layers of a description."""

import fnmatch
import re
import tomllib
from collections.abc import Iterable
from functools import cache
from itertools import combinations

from ..errors import InputError
from .recipes import DATA

_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.")
_NOT_THE_DECODER = re.compile(r"vis(ion|ual)|audio|projector|(^|\.)mtp")
_LAYER_PREFIX = re.compile(r"^.*?\b(layers|h)\.")


class Patterns:
    """Module names, globs, and regular expressions after `re:`. Naming a module covers everything inside it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._regexes: list[re.Pattern[str]] = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._regexes.append(_compile(pattern.removeprefix("re:")))
            elif not _NOT_THE_DECODER.search(pattern):
                self._names.add(_LAYER_PREFIX.sub("layers.", pattern).strip("."))
        globs = [fnmatch.translate(name) for name in self._names if "*" in name]
        self._glob = re.compile("|".join(globs)) if globs else None

    def cover(self, paths: Iterable[str]) -> bool:
        return any(self._covers(path) for path in paths)

    def _covers(self, path: str) -> bool:
        if any(regex.match(root + path) for regex in self._regexes for root in ("", *_ROOTS)):
            return True
        parts = path.split(".")
        runs = [".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)]
        return not self._names.isdisjoint(runs) or bool(self._glob and any(map(self._glob.match, runs)))


def module_paths(family: str, layer: int, linear: str) -> list[str]:
    """The paths that checkpoints may give to one of a layer's linears, such as `layers.3.self_attn.q_proj`."""
    table = _spellings()
    block, _, part = linear.partition(".")
    spellings = table.get(f"{family}/{block}", table[block])
    return [f"layers.{layer}.{parent}.{leaf}" for parent in spellings["parents"] for leaf in spellings[part]]


@cache
def _spellings() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((DATA / "modules.toml").read_text(encoding="utf-8"))


def _compile(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except re.error as error:
        raise InputError(f"the module pattern {regex!r:.60} is not a regular expression: {error}.") from None
