"""The one CSV reader and writer. It streams, and takes tables as spreadsheets and people save them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from .errors import InputError
from .files import DEFAULT_LIMIT, is_file, open_text

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines; titles and notes may come first
_SAMPLE = 2000  # lines that are searched for the decimal mark
_BATCH = 256  # rows, few enough to be gone before the garbage collector looks at them
_END = "# the end"  # a comment after the last line, which shows up inside a cell if a quote was left open
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMERAL = re.compile(r"[+-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?")
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_TYPOGRAPHY = str.maketrans({"−": "-", **dict.fromkeys(" '\u2019\u00a0\u2009\u202f")})


def column_key(name: str) -> str:
    """A name in snake case: `Max Model-Len` and `--max-model-len` are both `max_model_len`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def path_beside(table: Path, name: str) -> str:
    """A cell that may name a file, as a path from the table's folder if there is none such from the working folder."""
    return str(table.parent / name) if not _names_a_file(Path(name)) and _names_a_file(table.parent / name) else name


def _names_a_file(path: Path) -> bool:
    return is_file(path) or is_file(path / "config.json")


class CsvRow:
    __slots__ = ("_cells", "_table", "line")

    def __init__(self, table: "CsvTable", line: int, cells: list[str]) -> None:
        self._table = table
        self._cells = cells
        self.line = line

    def text(self, column: str) -> str:
        """The cell, or nothing where it is empty or the table has no such column."""
        index = self._table.positions.get(column)
        cell = "" if index is None else self._cells[index].strip()
        return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell

    def number(self, column: str) -> float | None:
        return self._table.number(self.text(column), column, self.line)

    def integer(self, column: str) -> int | None:
        return self._table.integer(self.text(column), column, self.line)

    def error(self, message: str) -> InputError:
        return self._table.error(self.line, message)


class CsvTable:
    """The rows under a CSV file's header, which can be iterated once."""

    def __init__(self, path: Path, lines: Iterator[str], known: Collection[str]) -> None:
        self.path = path
        head = list(islice(lines, _SAMPLE))
        self._header_line, self._delimiter, self._header = self._find_header(head[:_HEADER_WITHIN], known)
        keys = [column_key(name) for name in self._header]
        self.columns = [key for key in keys if key]
        self.positions = {key: index for index, key in enumerate(keys) if key}
        if repeated := [key for key, times in Counter(self.columns).items() if times > 1]:
            raise InputError(f"{path} has more than one column named {repeated[0]!r}. Keep one.")
        body = head[self._header_line :]
        self.decimal_mark = _decimal_mark(body, self._delimiter)
        self._lines = chain(body, lines)
        self._unfinished_line: int | None = None  # the last, if it has no line ending

    def __iter__(self) -> Iterator[CsvRow]:
        return (CsvRow(self, *row) for batch in self.batches() for row in zip(*batch, strict=True))

    def batches(self) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
        """Some rows at a time, as their line numbers and their cells, which are as many as the header's."""
        csv.field_size_limit(DEFAULT_LIMIT)  # a log may hold whole prompts
        reader = csv.reader(chain.from_iterable(self._blocks()), delimiter=self._delimiter, skipinitialspace=True)
        first = self._header_line + 1
        try:
            while rows := list(islice(reader, _BATCH)):
                lines = range(first, first := self._header_line + reader.line_num + 1)
                yield (
                    (lines, rows) if len(lines) == len(rows) and self._are_plain(rows) else self._tidied(lines[0], rows)
                )
        except csv.Error as error:
            raise self.error(self._header_line + reader.line_num, f"{error}.") from error

    def number(self, cell: str, column: str, line: int, whole: bool = False) -> float | None:
        if not cell:
            return None
        try:
            value = float(cell if cell.isdigit() else _plain(cell, self.decimal_mark, whole))
        except _AmbiguousError:
            message = f"{column} is {cell!r}, which could be decimals or thousands. Write no thousands separator."
            raise self.error(line, message) from None
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(line, f"{column} is {cell[:40]!r}, which is not a number.")
        return value

    def integer(self, cell: str, column: str, line: int) -> int | None:
        value = self.number(cell, column, line, whole=True)
        if value is not None and not value.is_integer():
            raise self.error(line, f"{column} is {cell!r}, but must be a whole number.")
        return None if value is None else int(value)

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def _blocks(self) -> Iterator[list[str]]:
        """The lines below the header, and then the mark of their end."""
        number = self._header_line
        while lines := list(islice(self._lines, _SAMPLE)):
            number += len(lines)
            self._unfinished_line = None if lines[-1].endswith("\n") else number
            yield lines
        yield [_END]

    def _are_plain(self, rows: list[list[str]]) -> bool:
        """Whether `_tidied` would leave the rows as they are. Nearly all are, and this is much the quicker."""
        if set(map(len, rows)) != {len(self._header)}:
            return False
        firsts = [cells[0] for cells in rows]
        return min(firsts) > "$" and self._header[0] not in firsts

    def _tidied(self, line: int, rows: list[list[str]]) -> tuple[list[int], list[list[str]]]:
        width, kept = len(self._header), {}
        for cells in rows:
            if cells and cells[-1].endswith(_END) and cells != [_END]:
                raise self.error(line, "a quote is never closed. The file may be truncated.")
            line += "".join(cells).count("\n")
            if not self._is_filler(cells):
                self._check_width(line, cells)
                kept[line] = cells[:width] + [""] * (width - len(cells))
            line += 1
        return list(kept), list(kept.values())

    def _is_filler(self, cells: list[str]) -> bool:
        return not "".join(cells).strip() or cells == self._header or cells[0].startswith("#")

    def _check_width(self, line: int, cells: list[str]) -> None:
        width = len(self._header)
        if "".join(cells[width:]).strip():
            count = max(place for place, cell in enumerate(cells, start=1) if cell)
            raise self.error(line, f"{count} cells under {width} columns. Quote any cell with a {self._delimiter!r}.")
        if len(cells) < width and line == self._unfinished_line:
            raise self.error(line, f"the file is truncated: its last row has {len(cells)} of {width} cells.")

    def _find_header(self, lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
        """The first line with the most known names or, failing any, the most cells."""
        wanted = {column_key(name) for name in known}

        def likeness(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
            keys = {column_key(cell) for cell in candidate[2]} - {""}
            return len(keys & wanted), sum(not _NUMERAL.fullmatch(key.replace("_", "")) for key in keys)

        candidates = [
            (number, delimiter, _split(line, delimiter))
            for number, line in enumerate(lines, start=1)
            for delimiter in _DELIMITERS
            if line.strip()
        ]
        if not candidates:
            raise InputError(f"{self.path} is empty.")
        return max(candidates, key=likeness)


@contextmanager
def open_table(path: Path, known: Collection[str] = (), limit: int = DEFAULT_LIMIT) -> Iterator[CsvTable]:
    """Open a table whose header is recognised by the `known` column names."""
    with open_text(path, limit) as file:
        yield CsvTable(path, file, known)


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """CSV in which no text can become a spreadsheet formula. None and missing keys give empty cells."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_defused, columns))
    writer.writerows([_defused(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue()


def _defused(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


class _AmbiguousError(ValueError):
    """`1,234` in a table whose other numbers do not tell which mark is the decimal one."""


def _decimal_mark(lines: list[str], delimiter: str) -> str | None:
    """The mark used by the numbers that can be read only one way."""
    cells = (cell.translate(_TYPOGRAPHY) for line in lines for cell in _split(line, delimiter))
    marks = {_evident_mark(cell) for cell in cells if not cell.isdigit() and _NUMERAL.fullmatch(cell)} - {None}
    if not marks and delimiter != ";":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _evident_mark(numeral: str) -> str | None:
    last = max(".,", key=numeral.rfind)
    return last if numeral.count(last) == 1 and not _GROUPED[last].fullmatch(numeral) else None


def _plain(cell: str, decimal_mark: str | None, whole: bool) -> str:
    """Respell a number for `float`."""
    numeral = cell.translate(_TYPOGRAPHY)
    last = max(".,", key=numeral.rfind)
    if _GROUPED[last].fullmatch(numeral):
        if numeral.count(last) > 1 or (last != decimal_mark and (whole or decimal_mark)):
            return numeral.replace(last, "")
        if decimal_mark is None:
            raise _AmbiguousError
    digits, mark, decimals = numeral.rpartition(last)
    separator = "." if last == "," else ","
    if _GROUPED[separator].fullmatch(digits):
        digits = digits.replace(separator, "")
    return f"{digits}.{decimals}" if mark else numeral
