"""Reads a request log, as CSV or JSON Lines, under the column names that gateways and public traces use."""

import re
from array import array
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from .arrivals import check_span, period_of_totals, tick_of, without_strays
from .log_columns import NONE, LogColumns
from .log_formats import read_batches
from .prefixes import BlockIds, Sessions
from .timestamps import NO_VALUE, UNITS, TimeColumn
from .trace import PEAK_WINDOW_SECONDS, Trace, in_words

# Times are checked for what would mislead the sizing of a fleet, or taken as they are, or not read at all.
Times = Literal["checked", "as written", "ignored"]

MAX_ROWS = 2_000_000

_ANTHROPIC_NAME = re.compile(r"(?!.*(genai|cached)).*inputtoken(s|count)")
_EXPLAINED = 0.8
_LONG_SILENCE = 0.5  # of the span


def read_trace(
    path: str | Path, columns: Mapping[str, str] | None = None, time_unit: str | None = None, times: Times = "checked"
) -> Trace:
    """`columns` names the log's own columns by role, such as `input`, `output` and `time`."""
    if time_unit and time_unit not in UNITS:
        raise InputError(f"The unit of time is one of {', '.join(UNITS)}, not {time_unit!r}.")
    log = _Log(Path(path), columns or {}, timed=times != "ignored")
    if "time" in log.cells:
        log.order_by_time(time_unit, checked=times == "checked")
    named = ",".join(f"{role}={name}" for role, name in (columns or {}).items())
    flags = {"--trace": str(path), "--trace-columns": named, "--time-unit": time_unit}
    return log.trace(tuple(f"{flag}={value}" for flag, value in flags.items() if value))


class _Log:
    """Every row of the file, and which of them are kept, in order."""

    def __init__(self, path: Path, chosen: Mapping[str, str], timed: bool) -> None:
        self.path, self.chosen, self.columns = path, chosen, LogColumns(path, chosen, timed)
        self.block_ids = array("q")
        self.counts, self.cells = self._read()
        self.prompts, self.replies, self.cached = self._lengths()
        self.kept = np.flatnonzero(self.prompts * self.replies)
        if not self.kept.size:
            raise InputError(f"{path} holds no request with both a prompt and a reply.")
        self.notes: list[str] = []
        self._note_left_out(len(self.prompts) - len(self.kept), "no prompt or no reply")
        self.arrivals: NDArray[np.float64] | None = None
        self.tick, self.unit = 0.0, ""
        if unread := self.columns.unread_cache:
            self.notes.append(f"{path.name}: {unread} is not read. If it counts hits: --trace-columns cached={unread}.")
        if "sum" in self.columns.found["input"].split("_") and "requests" not in chosen:
            raise self._totals_refusal(f"it has {self.columns.found['input']}", ", --input-len and --output-len")
        if (requests := self.counts.get("requests")) is not None and requests.max() > 1:
            total = requests[self.kept].sum()
            raise self._totals_refusal(
                f"{self.columns.found['requests']} is up to {requests.max():,}",
                f" --input-len {self.prompts.sum() / total:.0f} --output-len {self.replies.sum() / total:.0f}",
            )

    def order_by_time(self, unit: str | None, checked: bool) -> None:
        name, has_ids = self.columns.found["time"], bool(self.block_ids) or "session" in self.cells
        column = TimeColumn(self.path, name, unit, self.columns.is_mooncake, has_ids)
        seconds = column.seconds(self.cells["time"], self.cells.get("date"))
        timed = self.kept[~np.isnan(seconds[self.kept])]
        if 2 * len(timed) < len(self.kept):
            raise InputError(f"{self.path}: most requests have no {name}. Give --trace-columns time={NONE} and --rate.")
        self._note_left_out(len(self.kept) - len(timed), f"no {name}")
        self.kept = timed[np.argsort(seconds[timed], kind="stable")]
        if checked:
            self.kept = self.kept[without_strays(seconds[self.kept])]
            self._note_left_out(len(timed) - len(self.kept), f"a {name} far from all the others")
        arrivals = seconds[self.kept] - seconds[self.kept[0]]
        self.notes, self.unit = self.notes + column.notes, column.read_as
        self.arrivals = arrivals if arrivals[-1] else None
        if checked and self.arrivals is not None:
            check_span(self.path, name, arrivals, unit_is_stated=bool(unit))
            self.tick = tick_of(self.path, name, arrivals)
            if self.tick >= PEAK_WINDOW_SECONDS:
                self.notes.append(f"{self.path.name}: {name} has no seconds, so requests are spread over their minute.")
            if (period := period_of_totals(arrivals)) and "requests" not in self.chosen:
                raise self._totals_refusal(f"rows come every {period:,.0f} s", ", --input-len and --output-len")
            if (gap := np.diff(arrivals).max()) > max(_LONG_SILENCE * arrivals[-1], PEAK_WINDOW_SECONDS):
                self.notes.append(
                    f"{self.path.name}: no request came for {in_words(gap)}, which lowers the mean rate. Check {name}."
                )

    def trace(self, flags: tuple[str, ...]) -> Trace:
        prompts, replies = self.prompts[self.kept], self.replies[self.kept]
        return Trace(
            self.path.name,
            prompts,
            replies,
            self.cached[self.kept],
            self.arrivals,
            notes=tuple(self.notes),
            prefixes=self._prefixes(prompts, replies),
            tick=self.tick,
            columns=f"{self.columns}{f' (times in {self.unit})' if self.unit else ''}",
            left_out=len(self.prompts) - len(prompts),
            flags=flags,
        )

    def _read(self) -> tuple[dict[str, NDArray[np.int64]], dict[str, NDArray[Any]]]:
        batches, total = [], 0
        for batch in read_batches(self.path, self.columns):
            if (total := total + len(batch.counts["input"])) > MAX_ROWS:
                raise InputError(f"{self.path} has more than {MAX_ROWS:,} requests. Keep its busiest day.")
            if "blocks" in batch.cells:
                batch.counts["blocks"] = self._keep_block_ids(batch.cells.pop("blocks"))
            batches.append(batch)
        if not batches:
            raise InputError(f"{self.path} holds no request with both a prompt and a reply.")
        counts = {role: np.concatenate([batch.counts[role] for batch in batches]) for role in batches[0].counts}
        return counts, {role: np.concatenate([batch.cells[role] for batch in batches]) for role in batches[0].cells}

    def _keep_block_ids(self, cells: NDArray[Any]) -> NDArray[np.int64]:
        """Gives how many each row has."""
        lists = [cell if isinstance(cell, list) else () for cell in cells]
        try:
            self.block_ids.extend(map(hash, chain.from_iterable(lists)))
        except TypeError:
            raise InputError(f"{self.path}: hash_ids must be a list of numbers or strings.") from None
        return np.fromiter(map(len, lists), np.int64)

    def _lengths(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Anthropic's `input_tokens` leaves out those read from the cache or written to it. Most logs count them in."""
        prompts, found = self.counts["input"], self.columns.found
        cached, written = (self.counts.get(role, np.zeros_like(prompts)) for role in ("cached", "cache_written"))
        names = [found[role].replace("_", "") for role in ("input", "cached", "cache_written") if role in found]
        in_its_words = names[1:] and all(map(_ANTHROPIC_NAME.fullmatch, names))
        if in_its_words or (cached + written > prompts)[prompts * self.counts["output"] > 0].any():
            prompts = prompts + cached + written
            found["input"] = " + ".join(found[role] for role in ("input", "cached", "cache_written") if role in found)
        found.pop("cache_written", None)
        return prompts, self.counts["output"], cached

    def _prefixes(self, prompts: NDArray[np.int64], replies: NDArray[np.int64]) -> BlockIds | Sessions | None:
        if (counts := self.counts.get("blocks")) is not None and counts[self.kept].any():
            starts = np.cumsum(counts) - counts
            return BlockIds(np.frombuffer(self.block_ids, np.int64), starts[self.kept], counts[self.kept], prompts)
        if "session" not in self.cells:
            return None
        numbers: dict[str, int] = {}
        names = (str(cell).strip() for cell in self.cells["session"][self.kept])
        ids = [row if name.casefold() in NO_VALUE else numbers.setdefault(name, row) for row, name in enumerate(names)]
        sessions = Sessions.of(np.array(ids), prompts, replies)
        # Where more was cached than conversations explain, the log's own count tells more.
        return sessions if sessions.kept.sum() > _EXPLAINED * self.cached[self.kept].sum() else None

    def _note_left_out(self, rows: int, why: str) -> None:
        if rows:
            self.notes.append(f"{self.path.name}: left out {rows:,} rows with {why}.")

    def _totals_refusal(self, evidence: str, lengths: str) -> InputError:
        return InputError(
            f"{self.path} seems to hold totals for periods, not single requests: {evidence}. Give --rate{lengths}"
            f" instead; or if each row is one request, --trace-columns requests={NONE}."
        )
