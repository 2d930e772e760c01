"""What a report holds. Every string is plain text, which each format escapes in its own way."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

if TYPE_CHECKING:
    from ...roofline.api import Figure, Value

MARKS = {"probed": "●", "published": "◐", "borrowed": "○"}
MEANINGS = {
    "probed": "probed (measured) by roofcast",
    "published": "published by others",
    "borrowed": "borrowed from another card",
}
INFERRED = "~ marks an estimate: a figure borrowed from another card, or a sustained rate inferred from short bursts."

Point = tuple[float, float]
Tone = Literal["", "best", "tied", "fails"]
Stroke = Literal["solid", "dashed", "dotted", "none"]


class Cell(Struct, frozen=True):
    text: str
    detail: str = ""
    source: str = ""
    tone: Tone = ""


class Table(Struct, frozen=True):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]  # the first cell of each is its label
    note: str = ""
    left: int = 1  # columns of words, before those of figures


class Tile(Struct, frozen=True):
    """A headline figure, shown in large type at the top of a page."""

    label: str
    value: str
    details: Sequence[str] = ()
    source: str = ""
    tone: Tone = ""


class Line(Struct, frozen=True):
    label: str  # in the legend, unless empty
    points: Sequence[Point]
    colour: int | None = None  # a card's place in the report; None is black
    stroke: Stroke = "solid"
    marker: int | None = None
    hollow: bool = False
    last_label: str = ""  # written beside the last point
    stepped: bool = False


class LinePlot(Struct, frozen=True):
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    log_y: bool = False
    binary_x: bool = False  # ticks at powers of two
    log_x: bool = True
    about_zero: bool = False  # its values lie on both sides of zero


class Bar(Struct, frozen=True):
    label: str
    parts: dict[str, float]
    text: str  # written after the label


class BarPlot(Struct, frozen=True):
    title: str
    x_label: str
    parts: Sequence[str]  # all that a bar may have, so that each keeps its colour from plot to plot
    bars: Sequence[Bar]
    remainder: str = ""  # a last part, in grey


Plot = LinePlot | BarPlot


class Chart(Struct, frozen=True):
    name: str  # for --chart
    title: str
    caption: str
    plots: Sequence[Plot]
    tables: Sequence[Table] = ()
    is_printed: bool = True

    @property
    def borrows(self) -> bool:
        return any(line.stroke == "dotted" for plot in self.plots if isinstance(plot, LinePlot) for line in plot.lines)


class Section(Struct, frozen=True):
    title: str
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    command: str = ""
    is_printed: bool = True  # even while it is collapsed


class Report(Struct, frozen=True):
    subject: str
    answer: str
    reasons: Sequence[str]
    tiles: Sequence[Tile]
    sections: Sequence[Section]
    cautions: Sequence[str] = ()  # to be read with the answer
    warnings: Sequence[str] = ()
    appendix: Sequence[Section] = ()  # too much for the terminal
    notice: str = ""  # says that the figures are forecasts
    assumed: Section | None = None
    provided: str = ""  # the assumptions that decide the answer, as the end of its sentence
    launch: Section | None = None  # for a page alone, near its top
    # A page opens with this many sections and this chart expanded, and the rest collapsed.
    open_sections: int = 1
    open_chart: str = "roofline"
    open_after_chart: int = 0

    @property
    def sentence(self) -> str:
        return ", ".join(filter(None, (self.answer, self.provided)))


def estimate_mark(rate: "Figure | Value") -> str:
    """The `~` that goes before a rate which was not measured directly, or nothing."""
    return "~" if rate.derated or rate.source == "borrowed" else ""


def text_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> Table:
    return Table(title, columns, [list(map(Cell, row)) for row in rows], left=left)


def labelled(label: str, cells: Sequence[Cell | str], unit: str = "") -> list[Cell]:
    return [Cell(label, unit), *(cell if isinstance(cell, Cell) else Cell(cell) for cell in cells)]
