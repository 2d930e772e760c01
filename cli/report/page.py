"""A report as one HTML file, with no script and nothing to fetch."""

import math
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from msgspec.structs import replace

from ..terminal import plain
from .document import INFERRED, MEANINGS, Chart, Plot, Report, Table
from .drawing import draw

_MOST_CARDS_ACROSS = 5  # that fit a printed page
_FLAG_AND_VALUE = re.compile(r"(?<!\S)-\S+(?: [^\s-]\S*)?|\S+|\s+")


def render_page(report: Report, charts: Sequence[Chart]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        report=report,
        charts=charts,
        picture=_picture,
        narrowed=_narrowed,
        unbroken=_unbroken,
        meanings=MEANINGS,
        inferred=INFERRED,
        made=f"roofcast {version('roofcast')}, {date.today()}",
    )
    return plain(page).plain


def _picture(plot: Plot) -> str:
    """One plot as a data URL. Plots are separate pictures so that a narrow screen can stack them."""
    return f"data:image/svg+xml;base64,{b64encode(draw([plot], 'svg')).decode()}"


def _narrowed(table: Table) -> Iterator[Table]:
    """The table, split into several if it has too many cards to fit a printed page."""
    cards = len(table.columns) - 1
    if table.left != 1 or cards <= _MOST_CARDS_ACROSS + 1:
        yield table
        return
    width = math.ceil(cards / math.ceil(cards / _MOST_CARDS_ACROSS))
    for first in range(1, cards + 1, width):
        part = slice(first, first + width)
        rows = [[row[0], *row[part]] for row in table.rows]
        yield replace(table, columns=[table.columns[0], *table.columns[part]], rows=rows)


def _unbroken(command: str) -> list[str]:
    """The pieces between which a line may wrap. A browser would also break at a hyphen."""
    return _FLAG_AND_VALUE.findall(command)
