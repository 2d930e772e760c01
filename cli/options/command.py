"""A command from a function. Its annotations declare its own options, and it may take on a Job's too."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from ...catalog.files import is_file
from ...roofline.api import Files, Flag, Option, Text, options_of

_MODEL_FILES = (".json",)
_HELP_SETTINGS = {"help_option_names": ["--help", "-h"], "max_content_width": 120}


class Positional(Text):
    """A positional argument. It takes several values if its `metavar` ends in an ellipsis."""


class Repeated(Text):
    """An option that may be given more than once."""


class Command(click.Command):
    """Calls `function` with just the options that were given. It returns the exit code, or None for 0."""

    def __init__(self, function: Callable[..., Any], shared: Mapping[str, Option]) -> None:
        self.function, self.options = function, {**options_of(function), **shared}
        signature = inspect.signature(function).parameters
        self._required = [name for name in options_of(function) if signature[name].default is inspect.Parameter.empty]
        about = [
            f"{option.metavar}: {option.help}" for option in self.options.values() if isinstance(option, Positional)
        ]
        super().__init__(
            function.__name__,
            params=[_parameter(name, option) for name, option in self.options.items()],
            help="\n\n".join([inspect.cleandoc(function.__doc__ or ""), *about]),
            context_settings=_HELP_SETTINGS,
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeats a flag before each of several files. click needs that, and a shell's `*` gives the flag only once."""
        flags = [flag for option in self.options.values() if isinstance(option, Files) for flag in option.flags]
        words: list[str] = []
        for word in args:
            if words[-2:-1] and words[-2] in flags and is_file(Path(word)) and not word.endswith(_MODEL_FILES):
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)

    def invoke(self, ctx: click.Context) -> int:
        return self.call(ctx, given(ctx)) or 0

    def call(self, ctx: click.Context, values: Mapping[str, Any]) -> Any:
        for parameter in self.params:
            if parameter.name in self._required and values.get(parameter.name) is None:
                raise click.MissingParameter(ctx=ctx, param=parameter)
        return self.function(**values)


def command(shared: Mapping[str, Option] | None = None) -> Callable[[Callable[..., int | None]], Command]:
    return lambda function: Command(function, shared or {})


def given(ctx: click.Context) -> dict[str, Any]:
    return {name: value for name, value in ctx.params.items() if value not in (None, ()) and value is not False}


def among(options: Mapping[str, Option], *names: str) -> dict[str, Option]:
    return {name: options[name] for name in names}


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, option: Option) -> None:
        self.name, self._option = option.metavar, option

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._option.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parameter(name: str, option: Option) -> click.Parameter:
    if isinstance(option, Flag):
        return click.Option([*option.flags, name], is_flag=True, help=option.help)
    shared: dict[str, Any] = {"type": _Parsed(option), "metavar": option.metavar}
    if isinstance(option, Positional):  # not required yet: a table of cases may supply it
        return click.Argument([name], nargs=-1 if option.metavar.endswith("...") else 1, required=False, **shared)
    return click.Option(
        [*option.flags, name], multiple=isinstance(option, Repeated | Files), help=option.help, **shared
    )
