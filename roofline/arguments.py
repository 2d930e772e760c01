"""Checks the arguments of the API's functions, so that a wrong one gives an InputError and not a distant traceback."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from types import UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from ..catalog.errors import InputError

FilePath = str | Path

_WITH_NUMPYS = {int: numbers.Integral, float: numbers.Real}
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def checked(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Holds each call to the function's signature and its annotations."""

    @wraps(function)
    def call(*positional: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        name, signature = function.__qualname__.removesuffix(".__init__"), inspect.signature(function)
        try:
            given = signature.bind(*positional, **named)
        except TypeError as error:
            raise InputError(f"{name}(): {error}.") from None
        for argument, value in given.arguments.items():
            hint = signature.parameters[argument].annotation
            if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not _is_a(value, hint):
                value = given.arguments[argument] = list(value)  # such as a glob, a set or a pandas column
            check_type(f"{name}()", argument, value, hint)
        return function(*given.args, **given.kwargs)

    return call


def check_type(taker: str, name: str, value: object, hint: Any) -> None:
    if not _is_a(value, hint):
        raise InputError(f"{taker} cannot take {value!r:.60} as {name}. Give {_in_words(hint)}.")


def _is_a(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_a(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is Mapping or origin is dict:
        return isinstance(value, Mapping)
    if origin:
        return isinstance(value, Sequence) and not isinstance(value, str) and all(_is_a(x, parts[0]) for x in value)
    if hint is bool:
        return type(value).__name__ in ("bool", "bool_")  # Python's or NumPy's
    return hint in (Any, inspect.Parameter.empty) or isinstance(value, _WITH_NUMPYS.get(hint, hint))


def _in_words(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(repr if origin is Literal else _in_words, parts))
    return f"a list of {_in_words(parts[0])}" if origin in (Sequence, tuple) else hint.__name__.removesuffix("Type")
