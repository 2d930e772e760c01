"""A request log as columns, whether it is CSV or JSON. A batch at a time, so that a long one takes little memory."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ...catalog.files import open_text
from ...catalog.tables import CsvTable, column_key

Records = tuple[Sequence[int], list[Any]]  # line numbers, and the JSON value on each
Choose = Callable[[Collection[str]], dict[str, str]]  # from a log's columns, the one for each role that it has

_BATCH_ROWS = 100_000
_BATCH_BYTES = 2**20
_NAMED_WITHIN = 100  # records, since a failed request may have no token counts
_NO_VALUE = ("null", "none", "n/a", "-")  # as gateways export a failed request's tokens
_NUMERAL = re.compile(r"[\d.,\s]+")


class LogBatch(NamedTuple):
    lines: Sequence[int]
    cells: dict[str, Sequence[Any] | NDArray[Any]]  # by role, with `blocks` for Mooncake's hash_ids


def table_batches(table: CsvTable, choose: Choose) -> Iterator[LogBatch]:
    roles = choose(table.columns)
    for frame in table.frames(_BATCH_ROWS):
        lines = frame.index.tolist()
        cells = {role: _counts(table, frame[column], column) for role, column in roles.items() if role != "time"}
        times = (
            {"time": _stamps(table, frame[roles["time"]].to_numpy(), lines, roles["time"])} if "time" in roles else {}
        )
        yield LogBatch(lines, {**cells, **times})


def json_batches(path: Path, batches: Iterator[Records], choose: Choose) -> Iterator[LogBatch]:
    paths: dict[str, tuple[str, ...]] = {}
    for lines, records in batches:
        if set(map(type, records)) - {dict}:
            line = next(line for line, record in zip(lines, records, strict=True) if not isinstance(record, dict))
            raise InputError(f"{path}, line {line}: each request must be a JSON object.")
        paths = paths or _paths_of_roles(records[:_NAMED_WITHIN], choose)
        yield LogBatch(lines, {role: _at(records, keys) for role, keys in paths.items()})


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
        cause = "this is not one JSON object" if line.endswith("\n") else "the file is truncated"
        raise InputError(f"{path}, line {number}: {cause}.") from None


def _counts(table: CsvTable, cells: Any, column: str) -> NDArray[np.float64]:
    """A million cells have a few thousand values, and each is read once."""
    codes, texts = cells.factorize()
    values = np.zeros(len(texts))
    first_lines = cells.index[~cells.duplicated()]
    for code, (text, line) in enumerate(zip(texts, first_lines, strict=True)):
        if text.strip().casefold() not in _NO_VALUE:
            values[code] = table.integer(text.strip(), column, line) or 0
    return np.asarray(values[codes])


def _stamps(table: CsvTable, texts: NDArray[Any], lines: Sequence[int], column: str) -> Sequence[Any] | NDArray[Any]:
    """Dates stay as text, and so do numbers that are written as Python would."""
    first = next(filter(None, texts), "")
    if not _NUMERAL.fullmatch(first) or (table.decimal_mark == "." and not re.search(r"[,\s]", "".join(texts))):
        return texts
    cells = zip(texts, lines, strict=True)
    return [table.number(text.strip(), column, line) if _NUMERAL.fullmatch(text) else text for text, line in cells]


def _paths_of_roles(records: list[Any], choose: Choose) -> dict[str, tuple[str, ...]]:
    """The first object with token counts names the columns."""
    refusals = []
    for record in records:
        paths = dict(_flattened(record))
        try:
            return {role: paths[column] for role, column in choose(paths).items()} | {
                "blocks": paths.get("hash_ids", ("hash_ids",))
            }
        except InputError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return {}


def _flattened(record: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key, value in record.items():
        keys = (*above, key)
        yield from _flattened(value, keys) if isinstance(value, dict) else [("_".join(map(column_key, keys)), keys)]


def _at(records: list[Any], keys: tuple[str, ...]) -> list[Any]:
    values = [record.get(keys[0]) for record in records]
    for key in keys[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values
