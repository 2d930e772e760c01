"""Reads a CSV or JSON request log into columns, a batch at a time, so that a long log takes little memory."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ...catalog.files import open_text, read_json
from ...catalog.tables import CsvTable, column_key, open_table
from ..workload.limits import MAX_TOKENS
from .columns import LogColumns
from .sources import MAX_BYTES
from .timestamps import NO_VALUE

Records = tuple[Sequence[int], list[Any]]  # line numbers, and the JSON value on each

COUNTS = ("input", "output", "cached", "cache_written", "thinking", "total", "requests")

_UNKNOWN = -1  # as gateways write a count that they lack
_OPENING = 4096  # characters that show whether a log is JSON
_BATCHES_IN_A_FRAME = 400
_BATCH_BYTES = 2**20
_SAMPLED = 200  # rows that show what the columns are; a failed request may lack some
_NUMERAL = re.compile(r"[\d.,\s]+")


class LogBatch(msgspec.Struct, frozen=True):
    """Some rows of a log, as a column for each role. A missing count is 0."""

    counts: dict[str, NDArray[np.int64]]
    cells: dict[str, NDArray[Any]]


def read_batches(path: Path, columns: LogColumns) -> Iterator[LogBatch]:
    with open_text(path, MAX_BYTES) as file:
        start = file.read(_OPENING).strip()
    opening = "".join(start.split())
    if opening.startswith("[{") or start.partition("\n")[0].rstrip().endswith(("{", "[")):  # one document
        yield from _json_batches(path, [_unwrapped([1], [read_json(path)])], columns)
    elif opening.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        yield from _json_batches(path, starmap(_unwrapped, json_lines(path, MAX_BYTES)), columns)
    else:
        with open_table(path, columns.spellings, MAX_BYTES) as table:
            yield from _table_batches(table, columns)


def _unwrapped(lines: Sequence[int], documents: list[Any]) -> Records:
    """The rows of any lists, or of the pages of an API, which keep theirs under `data`. Those are numbered from 1."""

    def rows_of(document: Any) -> Any:
        data = document.get("data") if isinstance(document, dict) else document
        is_embeddings = isinstance(data, list) and any("embedding" in row for row in data[:1] if isinstance(row, dict))
        return None if is_embeddings else data

    if not (documents and all(isinstance(rows_of(document), list) for document in documents)):
        return lines, documents
    rows = [row for document in documents for row in rows_of(document)]
    return range(1, len(rows) + 1), rows


def _frames(table: CsvTable) -> Iterator[Any]:
    """The table's text as pandas frames, indexed by line."""
    import pandas as pd

    arrays = ((lines, np.fromiter(chain.from_iterable(rows), object)) for lines, rows in table.batches() if rows)
    while some := list(islice(arrays, _BATCHES_IN_A_FRAME)):
        lines, cells = map(np.concatenate, zip(*some, strict=True))
        named = cells.reshape(len(lines), -1)[:, list(table.positions.values())]
        yield pd.DataFrame(named, lines, table.columns, dtype=object)


def _table_batches(table: CsvTable, columns: LogColumns) -> Iterator[LogBatch]:
    roles: dict[str, str] = {}
    for frame in map(_with_usage_spread_out, _frames(table)):
        roles = roles or columns.assign({name: _sample(frame[name].to_numpy()) for name in frame.columns})
        frame = frame.assign(**{name: "" for name in roles.values() if name not in frame})
        counts = {role: _table_counts(table, frame[name], name) for role, name in roles.items() if role in COUNTS}
        cells = {role: frame[name].to_numpy() for role, name in roles.items() if role not in COUNTS}
        if "time" in cells:
            cells["time"] = _table_stamps(table, cells["time"], frame.index, roles["time"])
        if "blocks" in cells:
            cells["blocks"] = np.fromiter((re.findall(r"[\w-]+", text) for text in cells["blocks"]), object)
        yield LogBatch(counts, cells)


def _with_usage_spread_out(frame: Any) -> Any:
    """Adds a column for each key of a `usage` cell that holds JSON, as in Langfuse's CSV."""
    for name in {"usage", "usage_details", "usagedetails"}.intersection(frame.columns):
        objects = [{name: _json_or_nothing(text)} for text in frame[name]]
        paths = dict(pair for each in objects[:_SAMPLED] for pair in _flattened(each) if pair[0] not in frame)
        frame = frame.assign(**{column: list(map(str, _at(objects, keys))) for column, keys in paths.items()})
    return frame


def _json_or_nothing(text: str) -> Any:
    try:
        return _decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _table_counts(table: CsvTable, cells: Any, column: str) -> NDArray[np.int64]:
    """The counts in a CSV column. A million cells have a few thousand distinct values, so each is parsed once."""

    def parse(text: str, line: int) -> int | None:
        if text.isdecimal():
            return int(text)
        return None if text.strip().casefold() in NO_VALUE else table.integer(text.strip(), column, line)

    codes, texts = cells.factorize()
    first_rows = np.empty(len(texts), np.intp)
    first_rows[codes[::-1]] = np.arange(len(codes))[::-1]
    lines = cells.index[first_rows].tolist()
    return np.asarray(_counts(table.path, list(map(parse, texts.tolist(), lines)), lines)[codes])


def _table_stamps(table: CsvTable, texts: NDArray[Any], lines: Sequence[int], column: str) -> NDArray[Any]:
    """A CSV time column, with numbers such as `1.234,5` parsed. Dates and plain numbers stay as text."""
    if not _NUMERAL.fullmatch(texts[len(texts) // 2] or next(filter(None, texts), "")):
        return texts
    if table.decimal_mark == "." and not re.search(r"[,\s]", "".join(texts)):
        return texts
    cells = zip(texts, lines, strict=True)
    parsed = (table.number(text.strip(), column, line) if _NUMERAL.fullmatch(text) else text for text, line in cells)
    return np.fromiter(parsed, object)


def _json_batches(path: Path, batches: Iterable[Records], columns: LogColumns) -> Iterator[LogBatch]:
    paths: dict[str, tuple[str, ...]] = {}
    for lines, records in filter(lambda batch: batch[1], batches):
        if set(map(type, records)) - {dict}:
            line = next(line for line, record in zip(lines, records, strict=True) if not isinstance(record, dict))
            raise InputError(f"{path}, line {line}: each request must be a JSON object.")
        if not paths:
            sample = _sample(records)
            named = {name: keys for record in (*records[:_SAMPLED], *sample) for name, keys in _flattened(record)}
            roles = columns.assign({name: list(map(str, _at(sample, keys))) for name, keys in named.items()})
            paths = {role: named[name] for role, name in roles.items()}
        counts = {role: _counts(path, _at(records, keys), lines) for role, keys in paths.items() if role in COUNTS}
        cells = {role: np.fromiter(_at(records, keys), object) for role, keys in paths.items() if role not in COUNTS}
        yield LogBatch(counts, cells)


def json_lines(path: Path, limit: int) -> Iterator[Records]:
    with open_text(path, limit) as file:
        first = 1
        while lines := file.readlines(_BATCH_BYTES):
            numbers = [number for number, line in enumerate(lines, first) if not line.isspace()]
            try:
                yield numbers, [_decode(lines[number - first]) for number in numbers]
            except (msgspec.DecodeError, RecursionError):  # Python also writes NaN and Infinity, which JSON lacks
                yield numbers, [_decode_leniently(path, number, lines[number - first]) for number in numbers]
            first += len(lines)


_decode = msgspec.json.Decoder().decode


def _decode_leniently(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        not_json = "this is not one JSON object. Write one on each line, with no comments or trailing commas"
        cause = not_json if line.endswith("\n") else "the file is truncated"
        raise InputError(f"{path}, line {number}: {cause}.") from None


def _counts(path: Path, cells: Sequence[Any], lines: Sequence[int]) -> NDArray[np.int64]:
    try:
        counts = np.fromiter(cells, np.float64)
    except (TypeError, ValueError, OverflowError):
        counts = np.array([_count(cell) for cell in cells])
    counts[counts == _UNKNOWN] = 0
    for row in np.flatnonzero((counts < 0) | (counts > MAX_TOKENS))[:1]:
        raise InputError(
            f"{path}, line {lines[row]}: {str(cells[row])[:40]!r} is not a count of tokens from 0 to {MAX_TOKENS:,}."
            " If that row holds totals, delete it."
        )
    return np.nan_to_num(counts).astype(np.int64)


def _count(cell: Any) -> float:
    """A cell as a number: 0 if it is empty, and negative if it is not a number."""
    try:
        return 0 if str(cell).strip().casefold() in NO_VALUE else float(cell)
    except (TypeError, ValueError, OverflowError):
        return -math.inf


def _sample(rows: Any) -> Any:
    return rows[:: max(1, len(rows) // _SAMPLED)]


def _flattened(record: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key, value in record.items():
        keys = (*above, key)
        yield from _flattened(value, keys) if isinstance(value, dict) else [("_".join(map(column_key, keys)), keys)]


def _at(records: list[Any], keys: tuple[str, ...]) -> list[Any]:
    values = [record.get(keys[0]) for record in records]
    for key in keys[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values
