"""Reads a request log, as CSV or JSON Lines, under the column names that gateways and public traces use."""

import json
import math
import re
from array import array
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import GIB, open_text, read_json
from ...catalog.tables import CsvRow, column_key, open_table
from .limits import MAX_TOKENS
from .timestamps import to_seconds
from .trace import Trace

MAX_ROWS = 2_000_000
MAX_BYTES = GIB

_SPELLINGS = {
    "input": "input_tokens prompt_tokens context_tokens request_tokens input_length input_len prompt_length prompt_len"
    " tokens_in in_tokens tokens_prompt num_prefill_tokens prompt_token_count input_token_count isl",
    "output": "output_tokens completion_tokens generated_tokens response_tokens output_length output_len reply_tokens"
    " tokens_out out_tokens tokens_completion num_decode_tokens completion_token_count output_token_count osl",
    "time": "timestamp start_time started_at request_time arrival_time arrived_at arrival received_at created_at"
    " created datetime time ts date",
    "cached": "cached_tokens cache_read_tokens",
}
_TIME_SUFFIXES = ("", "_s", "_sec", "_seconds", "_ms", "_us", "_ns", "_utc")
_NO_VALUE = ("null", "none", "n/a", "-")  # as gateways export a failed request's tokens
_NUMERAL = re.compile(r"[\d.,\s]+")
_BLOCKS_REMEMBERED = 200_000  # far more than a pool holds

_key = lru_cache(maxsize=1024)(column_key)


class _Entry(NamedTuple):
    line: int
    prompt: Any
    reply: Any
    cached: Any
    time: Any
    blocks: Any = None  # hashes of the prompt's blocks, each standing for the whole prefix up to it


def read_trace(path: str | Path, columns: Mapping[str, str] | None = None) -> Trace:
    """`columns` names the log's own columns for any of `input`, `output`, `time` and `cached`."""
    path = Path(path)
    roles = _Roles(path, columns or {})
    table, prefixes, skipped = array("q"), _Prefixes(), 0
    stamps: list[Any] = []
    for entry in _entries(path, roles):
        prompt, reply, cached = (_tokens(path, entry.line, cell) for cell in (entry.prompt, entry.reply, entry.cached))
        if not prompt or not reply:
            skipped += 1
            continue
        reuse = prefixes.reuse(entry.blocks, prompt) if isinstance(entry.blocks, list) else (cached, 0)
        table.extend((prompt, reply, *reuse))
        stamps.append(entry.time)
    if not stamps:
        raise InputError(f"{path} holds no request with both a prompt and a reply.")
    notes = [f"{path.name}: left out {skipped:,} rows with no prompt or no reply."] if skipped else []
    rows, arrivals = np.frombuffer(table, np.int64).reshape(-1, 4), None
    if "time" in roles.found:
        times = to_seconds(stamps, path, roles.found["time"], roles.time_unit, notes)
        rows = rows[np.argsort(times, kind="stable")]
        arrivals = np.sort(times) - times.min() if np.ptp(times) else None
    return Trace(path.name, rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3], arrivals, tuple(notes))


class _Roles:
    """Which of the file's columns plays which part."""

    def __init__(self, path: Path, chosen: Mapping[str, str]) -> None:
        for role in chosen.keys() - _SPELLINGS.keys():
            raise InputError(f"A trace's columns are {', '.join(_SPELLINGS)}, not {role!r}.")
        self.path = path
        self.required = {"input", "output", *chosen}
        self.wanted = {role: names.split() for role, names in _SPELLINGS.items()}
        self.wanted["time"] = [name + suffix for name in self.wanted["time"] for suffix in _TIME_SUFFIXES]
        self.wanted |= {role: [column_key(name)] for role, name in chosen.items()}
        self.found: dict[str, str] = {}

    @property
    def spellings(self) -> list[str]:
        return [form for names in self.wanted.values() for name in names for form in (name, name.replace("_", ""))]

    @property
    def time_unit(self) -> str:
        """The end of the time column's name. Mooncake's traces, known by their column names, count milliseconds."""
        mooncake = (self.found["time"], self.found["input"]) == ("timestamp", "input_length")
        return "ms" if mooncake else self.found["time"].rpartition("_")[2]

    def assign(self, columns: Collection[str]) -> list[str]:
        """The column of each role, or nothing. `PromptTokens` and `usage.prompt_tokens` are both prompt tokens."""
        for role, names in self.wanted.items():
            exact = (c for name in names for c in columns if c.replace("_", "") == name.replace("_", ""))
            nested = (c for name in names for c in columns if role != "time" and c.endswith(f"_{name}"))
            if column := next(exact, None) or next(nested, None):
                self.found[role] = column
            elif role in self.required:
                hint = did_you_mean(names[0], set(columns) - set(self.found.values()))
                raise InputError(
                    f"{self.path} has no {role} column among {', '.join(columns)[:200]}.{hint}"
                    " Name them with --trace-columns input=NAME,output=NAME,time=NAME."
                )
        return [self.found.get(role, "") for role in ("input", "output", "cached", "time")]


def _entries(path: Path, roles: _Roles) -> Iterator[_Entry]:
    with open_text(path, MAX_BYTES) as file:
        if not file.seekable():
            raise InputError(f"{path} is a pipe, and a log is read twice. Save it to a file.")
        opening = "".join(file.read(4096).split())
        if opening.startswith("[{"):
            return _from_objects(path, enumerate(read_json(path), start=1), roles)
        file.seek(0)
        if sum(not line.isspace() for line in file) > MAX_ROWS + 1:  # counting is ten times as quick as reading
            raise InputError(f"{path} has more than {MAX_ROWS:,} requests. Keep its busiest day.")
    if opening.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        return _from_objects(path, json_lines(path, MAX_BYTES), roles)
    return _from_table(path, roles)


def _from_table(path: Path, roles: _Roles) -> Iterator[_Entry]:
    with open_table(path, roles.spellings, MAX_BYTES) as table:
        prompt, reply, cached, time = roles.assign(table.columns)
        for row in table:
            stamp = row.number(time) if _NUMERAL.fullmatch(row.text(time)) else row.text(time)
            yield _Entry(row.line, _count(row, prompt), _count(row, reply), _count(row, cached), stamp)


def _count(row: CsvRow, column: str) -> int | None:
    try:
        return row.integer(column)
    except InputError:
        if row.text(column).casefold() in _NO_VALUE:
            return None
        raise


def json_lines(path: Path, limit: int) -> Iterator[tuple[int, Any]]:
    with open_text(path, limit) as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                cause = "this is not one JSON object" if line.endswith("\n") else "the file is truncated"
                raise InputError(f"{path}, line {number}: {cause}.") from None


def _from_objects(path: Path, objects: Iterator[tuple[int, Any]], roles: _Roles) -> Iterator[_Entry]:
    """The first object with token counts names the columns: a failed request before it may have none."""
    columns: list[str] = []
    unnamed: InputError | None = None
    for line, record in objects:
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: each request must be a JSON object.")
        cells = _flat(record)
        if not columns:
            try:
                columns = roles.assign(cells)
            except InputError as error:
                unnamed = unnamed or error
                if line > 100:
                    break
        prompt, reply, cached, time = map(cells.get, columns or [""] * 4)
        yield _Entry(line, prompt, reply, cached, time, cells.get("hash_ids"))
    if unnamed and not columns:
        raise unnamed


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            cells |= _flat(value, f"{prefix}{_key(name)}_")
        else:
            cells[prefix + _key(name)] = value
    return cells


def _tokens(path: Path, line: int, cell: Any) -> int:
    try:
        count = float(cell or 0)
    except (TypeError, ValueError, OverflowError):
        count = math.nan
    if not 0 <= count <= MAX_TOKENS:
        raise InputError(f"{path}, line {line}: {str(cell)[:40]!r} is not a count of tokens from 0 to {MAX_TOKENS:,}.")
    return int(count)


class _Prefixes:
    """When each block of a prompt was last seen, on a clock that counts new tokens."""

    def __init__(self) -> None:
        self.clock = 0
        self.recent: dict[Any, int] = {}
        self.older: dict[Any, int] = {}

    def reuse(self, blocks: list[Any], prompt: int) -> tuple[int, int]:
        """The prompt's leading tokens that were seen before, and how long ago."""
        hits, last_seen = 0, self.clock
        try:
            for block in blocks:
                if (seen := self.recent.get(block, self.older.get(block))) is None:
                    break
                hits, last_seen = hits + 1, seen
            self.recent.update(dict.fromkeys(blocks, self.clock))
        except TypeError:
            raise InputError("A trace's hash_ids must be a list of numbers or strings.") from None
        if len(self.recent) > _BLOCKS_REMEMBERED:
            self.older, self.recent = self.recent, {}
        block_size = 2 ** math.ceil(math.log2(max(1, prompt / max(1, len(blocks)))))
        cached, distance = min(prompt, hits * block_size), self.clock - last_seen
        self.clock += prompt - cached
        return cached, distance
