"""A report as text: for the terminal, or as Markdown."""

import math
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from rich.text import Text

from ..terminal import console, plain, print_table, say
from .document import INFERRED, MARKS, MEANINGS, Cell, Report, Section, Table

_LEGEND = f"{', '.join(f'{MARKS[source]} {meaning}' for source, meaning in MEANINGS.items())}.\n{INFERRED}"
_GUTTER = 2
_STYLES = {"best": "bold", "tied": "", "fails": "red", "": ""}
# A colon or a full stop is special only where it would make a link; digits and dashes, only at the start of a line.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~#&!$@]|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )", re.IGNORECASE)


def print_report(report: Report) -> None:
    say(report.sentence, "bold")
    for reason in report.reasons:
        say(reason)
    for caution in report.cautions:
        say(caution, "yellow")
    for note in (*(report.assumed.notes if report.assumed else ()), *filter(None, [report.notice])):
        say(note)
    say(f"\n{_LEGEND}\n", "dim")
    for section in report.sections:
        print_section(section)


def print_section(section: Section) -> None:
    if not section.tables and (section.notes or section.command):
        say(section.title, "bold")
    for table in section.tables:
        _print_table(table)
    if section.command:
        say(section.command)
    for note in section.notes:
        say(note)
    if section.notes or section.command:
        say()


def _print_table(table: Table) -> None:
    """Prints a table. In a narrow terminal, details go below their figures and the columns come a few at a time."""
    columns = _columns(table.rows)
    if len(_parts(table.columns, columns)) > 1:
        columns = _columns([line for row in table.rows for line in _details_below(row)])
    for place, part in enumerate(_parts(table.columns, columns)):
        names, rows = [table.columns[i] for i in part], zip(*(columns[i] for i in part), strict=True)
        print_table("" if place else table.title, names, rows, 1 if place else table.left)


def _columns(rows: Sequence[Sequence[Cell]]) -> list[list[Text]]:
    labels, *figures = zip(*rows, strict=True)
    return [[plain(_label(cell)) for cell in labels], *map(_aligned, figures)]


def _details_below(row: Sequence[Cell]) -> Iterator[list[Cell]]:
    label, *cells = row
    yield [label, *(replace(cell, detail="") for cell in cells)]
    if any(cell.detail for cell in cells):
        yield [Cell(""), *(Cell(cell.detail) for cell in cells)]


def _parts(names: Sequence[str], columns: Sequence[Sequence[Text]]) -> list[list[int]]:
    """The columns in groups that fit the terminal, each led by the labels."""
    widths = [max(len(name), *map(len, cells)) + _GUTTER for name, cells in zip(names, columns, strict=True)]
    room = console().width + _GUTTER if console().is_terminal else math.inf
    parts = [[0, 1]]
    for index in range(2, len(columns)):
        if sum(widths[i] for i in (*parts[-1], index)) > room:
            parts.append([0])
        parts[-1].append(index)
    return parts


def markdown(report: Report) -> str:
    blocks = [
        f"# {_escaped(report.sentence)}",
        *map(_escaped, (*report.reasons, report.notice, *report.cautions, _LEGEND)),
    ]
    assumed = [report.assumed] if report.assumed else []
    for section in (*assumed, *report.sections, *report.appendix, Section("Keep in mind", notes=report.warnings)):
        if not (section.tables or section.notes):
            continue
        blocks.append(f"## {_escaped(section.title)}")
        for table in section.tables:
            blocks += [table.title and f"### {_escaped(table.title)}", "\n".join(_lines(table)), _escaped(table.note)]
        blocks.append("\n".join(f"- {_escaped(note)}" for note in section.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _label(cell: Cell) -> str:
    return ", ".join(filter(None, (cell.text, cell.detail)))


def _aligned(column: Sequence[Cell]) -> list[Text]:
    """A column's cells, padded so that their figures line up and so do their details."""
    width = max(len(cell.detail) for cell in column)
    marked = any(cell.source for cell in column)
    texts = []
    for cell in column:
        mark = f" {MARKS.get(cell.source, ' ')}" if marked else ""
        detail = f" {cell.detail:>{width}}" if width else ""
        texts.append(plain(cell.text + mark, _STYLES[cell.tone]) + plain(detail, "dim not bold"))
    return texts


def _lines(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    yield line(list(map(_escaped, table.columns)))
    yield line([":--" if place < table.left else "--:" for place in range(len(table.columns))])
    for label, *cells in table.rows:
        yield line([_escaped(_label(label)), *map(_markdown_cell, cells)])


def _markdown_cell(cell: Cell) -> str:
    text = f"**{_escaped(cell.text)}**" if cell.tone == "best" else _escaped(cell.text)
    return " ".join(filter(None, (text, MARKS.get(cell.source), cell.detail and f"({_escaped(cell.detail)})")))


def _escaped(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain(" ".join(text.split())).plain)
