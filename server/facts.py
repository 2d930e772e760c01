"""What is known of a server's set-up, and where each fact came from."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from ..catalog.errors import InputError
from ..catalog.models import load_model, local_model
from ..roofline.api import Flag, Setup, options_of
from .dialects.dialect import Facts

Origin = Literal["the server", "its log", "your options", "the load", "assumed"]

_OPTIONS = options_of(Setup)
_TRUST: list[Origin] = ["assumed", "the load", "your options", "its log", "the server"]


class ServerFacts:
    """The facts so far. The server's own word outranks its log, and both outrank an option."""

    def __init__(self) -> None:
        self.values: Facts = {}
        self.origins: dict[str, Origin] = {}
        self.warnings: list[str] = []

    def add(self, facts: Mapping[str, Any], origin: Origin) -> None:
        """Takes in each fact that is well formed, since a server of another version may say anything."""
        for name, given in facts.items():
            if (value := _parsed(name, given)) is None:
                continue
            known, source = self.values.get(name), self.origins.get(name, "assumed")
            if source == "your options" and name in _OPTIONS and known != value and origin in ("the server", "its log"):
                self.warnings.append(
                    f"You gave {_OPTIONS[name].flags[0]} {known}, but {origin} says {value}, which is used."
                )
            if name not in self.values or _TRUST.index(origin) >= _TRUST.index(source):
                self.values[name], self.origins[name] = value, origin

    @property
    def setup(self) -> Facts:
        """The known fields of Setup, leaving out any switch that is off."""
        return {name: value for name, value in self.values.items() if name in _OPTIONS and value is not False}


def served_model(checkpoint: str, given: str | None) -> str:
    """The name by which to load the served model. The server's name is looked up on this machine, never on the Hub."""
    served = local_model(checkpoint)
    if given and served and not served.has_shape_of(load_model(given)):
        raise InputError(f"The server runs {checkpoint}, which is not {given}. Leave out --model.")
    if name := given or (served and served.name):
        return name
    raise InputError(
        f"The server runs {checkpoint!r}, which is neither in the catalog nor on this machine. Give its Hub id, its"
        " folder, its config.json or its GGUF file as --model."
    )


def _parsed(name: str, value: Any) -> Any:
    if value is None or (name not in _OPTIONS and name != "checkpoint"):
        return value
    if isinstance(option := _OPTIONS.get(name), Flag):
        return value not in (False, "False")
    with suppress(ValueError, InputError, InvalidVersion):
        if name == "engine_version":
            return Version(str(value)).base_version
        return option.parse(str(value)) if option else str(value)
    return None
