"""Kinds of option. Each option is declared once, on the field that it fills:

    spare: Annotated[int, Count("--spare", help="Replicas to add as spares.", least=0, most=1000)] = 0

The command line and tables of cases take their flags, help and parsing from there, and a struct checks itself by it.
"""

import math
import string
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec

from ..catalog.errors import InputError, did_you_mean
from .arguments import check_type

_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as vLLM reads them
_MILLISECONDS = {"": 1, "us": 0.001, "ms": 1, "s": 1000, "sec": 1000, "m": 60_000, "min": 60_000}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_BYTES = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 1e9, "mib": 2**20, "mb": 1e6, "t": 2**40, "tib": 2**40, "tb": 1e12}
_DAY_MILLISECONDS = 86_400_000


class Option:
    metavar = ""
    unit = ""

    def __init__(self, *flags: str, help: str, metavar: str | None = None) -> None:
        self.flags, self.help, self.metavar = flags, help, metavar or self.metavar

    def parse(self, text: str) -> Any:
        """The value that `text` stands for. Raises ValueError, with a sentence that says what would do."""
        return text

    def check(self, name: str, value: Any) -> None:
        """Raises InputError for a value that `parse` would never give."""

    def show(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return ", ".join(map(self.show, value))
        return f"{value:,.10g}{self.unit}" if isinstance(value, int | float) else str(value)


class Flag(Option):
    def show(self, value: Any) -> str:
        return "yes" if value else "no"


class Text(Option):
    def __init__(self, *flags: str, help: str, metavar: str, parse: Callable[[str], Any] = str) -> None:
        super().__init__(*flags, help=help, metavar=metavar)
        self._parse = parse

    def parse(self, text: str) -> Any:
        return self._parse(text)


class File(Option):
    metavar = "FILE"

    def parse(self, text: str) -> Path:
        return Path(text)


class Files(File):
    """One flag, and then one name or several."""

    metavar = "FILE..."


class Choice(Option):
    """One of `among`, in any letter case or by another of its `spellings`."""

    def __init__(
        self,
        *flags: str,
        among: Sequence[str],
        help: str,
        spellings: Mapping[str, str | None] | None = None,
        metavar: str | None = None,
    ) -> None:
        super().__init__(*flags, help=help, metavar=metavar or "|".join(among))
        self.among = among
        self._accepted = {name: name for name in among} | {
            spelling: name for spelling, name in (spellings or {}).items() if name is None or name in among
        }

    def parse(self, text: str) -> str | None:
        if (name := text.strip().casefold()) not in self._accepted:
            raise ValueError(f"{text!r} is not one of {', '.join(self.among)}.")
        return self._accepted[name]

    def check(self, name: str, value: str) -> None:
        if value not in self.among:
            raise InputError(f"{name}: {value!r} is not one of {', '.join(self.among)}.")


class Amount(Option):
    """A number within bounds, ends included. NaN is within none."""

    metavar = "X"

    def __init__(self, *flags: str, help: str, most: float, least: float = 0) -> None:
        super().__init__(*flags, help=help)
        self.least, self.most = least, most

    def parse(self, text: str) -> float:
        if not self.least <= (value := self._read(text)) <= self.most:
            raise ValueError(f"{text!r} is not {self._wanted()}.")
        return value

    def check(self, name: str, value: float) -> None:
        if not isinstance(value, Real) or not self.least <= value <= self.most:
            raise InputError(f"{name} must be between {self.least:,} and {self.most:,}, not {value!r}.")

    def _read(self, text: str) -> float:
        return number(text)

    def _wanted(self) -> str:
        return f"a number from {self.least:,.10g} to {self.most:,.10g}"


class Count(Amount):
    """A whole number, which may be written as 32k."""

    metavar = "N"

    def __init__(self, *flags: str, help: str, most: int, least: int = 1) -> None:
        super().__init__(*flags, help=help, least=least, most=most)

    def _read(self, text: str) -> float:
        value = number(text[:-1]) * _MULTIPLES[text[-1]] if text[-1:] in _MULTIPLES else number(text)
        return int(value) if value.is_integer() else math.nan

    def _wanted(self) -> str:
        return f"a whole number from {self.least:,} to {self.most:,}"


class Milliseconds(Amount):
    metavar, unit = "TIME", " ms"

    def __init__(self, *flags: str, help: str) -> None:
        super().__init__(*flags, help=help, least=0.001, most=_DAY_MILLISECONDS)

    def _read(self, text: str) -> float:
        return with_unit(text, _MILLISECONDS)

    def _wanted(self) -> str:
        return "a time above 0 and within a day, such as 500, 500ms or 2s"


class Seconds(Amount):
    metavar, unit = "TIME", " s"

    def __init__(self, *flags: str, help: str, least: float = 0.001, days: int = 7, needs_unit: bool = False) -> None:
        super().__init__(*flags, help=help, least=least, most=days * _SECONDS["d"])
        self._needs_unit = needs_unit

    def show(self, value: float) -> str:
        return f"{value / 3600:.4g} h" if value >= 3600 else super().show(value)

    def _read(self, text: str) -> float:
        if self._needs_unit and not math.isnan(number(text)):
            return math.nan
        return with_unit(text, _SECONDS if self.least else _SECONDS | {"ms": 0.001})  # which suits only a pause

    def _wanted(self) -> str:
        days = self.most / _SECONDS["d"]
        unit = "with its unit, " if self._needs_unit else ""
        return f"a time {'above 0 and ' if self.least else ''}within {days:g} days, {unit}such as 90s, 10m or 2h"


class Gibibytes(Amount):
    metavar, unit = "SIZE", " GiB"

    def _read(self, text: str) -> float:
        return with_unit(text, _BYTES) / _BYTES[""]

    def _wanted(self) -> str:
        return f"a size of up to {self.most:,} GiB, such as 100GiB, 100GB or 1TB"


class Options(msgspec.Struct, frozen=True):
    """A struct whose fields may be annotated with options."""

    def __post_init__(self) -> None:
        for name, option in options_of(type(self)).items():
            if (value := getattr(self, name)) is not None:
                if isinstance(option, Text | File):
                    check_type(type(self).__name__, name, value, type(self).__annotations__[name].__origin__)
                option.check(name, value)


@cache
def options_of(holder: Any) -> dict[str, Option]:
    """The options among the annotations of a struct or a function."""
    notes = ((name, getattr(hint, "__metadata__", ())) for name, hint in holder.__annotations__.items())
    return {name: note for name, metadata in notes for note in metadata if isinstance(note, Option)}


def typed(given: Mapping[str, Any], known: Mapping[str, Option]) -> dict[str, Any]:
    """Keywords by their fields' names, with any value that was given as text, such as 8h or bf16,fp8, parsed."""
    by_flag = {flag.strip("-").replace("-", "_"): name for name, option in known.items() for flag in option.flags}
    values = {name if name in known else by_flag.get(name, name): value for name, value in given.items()}
    check_names(values, known)
    for name, value in values.items():
        if isinstance(value, str | Path) and isinstance(known[name], Amount | Text | Choice):
            try:
                values[name] = known[name].parse(str(value))
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error
    return values


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"There is no option {name!r}.{did_you_mean(name, known)}")


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def with_unit(text: str, units: Mapping[str, float]) -> float:
    """`2s` as so many of the unit that counts 1. NaN if it is no such thing."""
    text = text.strip().casefold()
    digits = text.rstrip(string.ascii_lowercase)
    return number(digits) * units.get(text[len(digits) :], math.nan)
