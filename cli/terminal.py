"""Terminal output. Whatever passes through here is text: never markup, never an escape sequence."""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import click
import msgspec

from ..catalog.files import GIB
from ..roofline.api import plain_value

if TYPE_CHECKING:  # rich is loaded by the first line of text, so JSON does without it
    from rich.console import Console
    from rich.text import Text

INTERRUPTED, PIPE_CLOSED = 130, 141  # exit codes, as a shell reports those signals

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNBOUNDED = 10_000

Cell: TypeAlias = "str | Text"


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    class Piped(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with 1, which here means "no"

    return Piped(markup=False, highlight=False, emoji=False, stderr=stderr)


def plain(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(_CONTROL.sub("\ufffd", text), style=style)


def say(text: str = "", style: str = "") -> None:
    """Prints a line of the result. It is never wrapped, so that a command or a path can be copied whole."""
    console().print(plain(text, style), soft_wrap=True)


def note(text: str, style: str = "") -> None:
    """Prints one line on standard error."""
    console(stderr=True).print(plain(" ".join(text.splitlines()), style), soft_wrap=True)


def warn(*texts: str) -> None:
    """Prints each warning once in a command, however many of its answers it applies to."""
    command = click.get_current_context(silent=True)
    said = command.meta.setdefault("warnings", set()) if command else set()
    for text in texts:
        if text not in said:
            said.add(text)
            note(f"Warning: {text}", "yellow")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Cell]], left: int = 1) -> None:
    """Prints a table whose first `left` columns are labels. The rest are figures, aligned to the right."""
    from rich import box
    from rich.table import Table

    out = console()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(plain(column), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    if title:
        say(title, "bold")
    if not out.is_terminal:  # a file or a pipe has no right edge to fold at
        table.width = out.measure(table, options=out.options.update_width(_UNBOUNDED)).maximum
    out.print(table, crop=False)
    say()


def print_json(data: object) -> None:
    sys.stdout.write(to_json(data))


def to_json(data: object) -> str:
    return msgspec.json.format(msgspec.json.encode(data, enc_hook=plain_value)).decode() + "\n"


def gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 10 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def figure(value: float) -> str:
    """The value to three significant digits, or as a whole number where that has more."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"
