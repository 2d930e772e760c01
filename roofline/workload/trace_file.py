"""Reads a request log, as CSV or JSON Lines, under the column names that gateways and public traces use."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import GIB, open_text, read_json
from ...catalog.tables import column_key, open_table
from .limits import MAX_TOKENS
from .log_formats import LogBatch, json_batches, json_lines, table_batches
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
_OPENING = 4096  # characters that show whether a log is JSON
_BLOCKS_REMEMBERED = 200_000  # far more than a pool holds


def read_trace(path: str | Path, columns: Mapping[str, str] | None = None) -> Trace:
    """`columns` names the log's own columns for any of `input`, `output`, `time` and `cached`."""
    path = Path(path)
    roles, prefixes, total = _Roles(path, columns or {}), _Prefixes(), 0
    parts: list[NDArray[np.int64]] = []
    stamps: list[Any] = []
    for batch in _batches(path, roles):
        if (total := total + len(batch.lines)) > MAX_ROWS:
            raise InputError(f"{path} has more than {MAX_ROWS:,} requests. Keep its busiest day.")
        prompts, replies, cached = (_tokens(path, batch, role) for role in ("input", "output", "cached"))
        served, distances = np.flatnonzero(prompts * replies), np.zeros_like(prompts)
        for row in served.tolist() if any(blocks := batch.cells.get("blocks", ())) else ():
            if isinstance(blocks[row], list):
                cached[row], distances[row] = prefixes.reuse(blocks[row], int(prompts[row]))
        parts.append(np.stack([prompts, replies, cached, distances])[:, served])
        stamps += np.fromiter(batch.cells["time"], object)[served].tolist() if "time" in batch.cells else []
    rows = np.concatenate(parts or [np.empty((4, 0), np.int64)], axis=1)
    if not rows.size:
        raise InputError(f"{path} holds no request with both a prompt and a reply.")
    skipped, arrivals = total - rows.shape[1], None
    notes = [f"{path.name}: left out {skipped:,} rows with no prompt or no reply."] if skipped else []
    if stamps:
        times = to_seconds(stamps, path, roles.found["time"], roles.time_unit, notes)
        order = np.argsort(times, kind="stable")
        rows, arrivals = rows[:, order], times[order] - times.min() if np.ptp(times) else None
    return Trace(path.name, rows[0], rows[1], rows[2], rows[3], arrivals, tuple(notes))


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

    def assign(self, columns: Collection[str]) -> dict[str, str]:
        """The column of each role that has one. `PromptTokens` and `usage.prompt_tokens` are both prompt tokens."""
        self.found = {}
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
        return self.found


def _batches(path: Path, roles: _Roles) -> Iterator[LogBatch]:
    with open_text(path, MAX_BYTES) as file:
        if not file.seekable():
            raise InputError(f"{path} is a pipe, and a log is read twice. Save it to a file.")
        opening = "".join(file.read(_OPENING).split())
    if opening.startswith("[{"):
        records = read_json(path)
        yield from json_batches(path, iter([(range(1, len(records) + 1), records)]), roles.assign)
    elif opening.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        yield from json_batches(path, json_lines(path, MAX_BYTES), roles.assign)
    else:
        with open_table(path, roles.spellings, MAX_BYTES) as table:
            yield from table_batches(table, roles.assign)


def _tokens(path: Path, batch: LogBatch, role: str) -> NDArray[np.int64]:
    """0 where the log has none."""
    cells: Sequence[Any] | NDArray[Any] = batch.cells.get(role, np.zeros(len(batch.lines)))
    cells = cells if isinstance(cells, np.ndarray) else [cell or 0 for cell in cells]
    with suppress(TypeError, ValueError, OverflowError):
        counts = np.asarray(cells, dtype=np.float64)
        if counts.ndim == 1 and ((counts >= 0) & (counts <= MAX_TOKENS)).all():
            return counts.astype(np.int64)
    line, cell = next(pair for pair in zip(batch.lines, cells, strict=True) if not _is_count(pair[1]))
    text = f"{cell:.10g}" if isinstance(cell, float) else str(cell)[:40]
    raise InputError(f"{path}, line {line}: {text!r} is not a count of tokens from 0 to {MAX_TOKENS:,}.")


def _is_count(cell: Any) -> bool:
    try:
        return 0 <= float(cell) <= MAX_TOKENS
    except (TypeError, ValueError, OverflowError):
        return False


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
