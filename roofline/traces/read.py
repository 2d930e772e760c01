"""Reads a request log under the column names that gateways and public traces use."""

from array import array
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ..arguments import checked
from ..workload.prefixes import BlockIds, Sessions
from ..workload.trace import PEAK_WINDOW_SECONDS, Trace, in_words
from .columns import NONE, LogColumns
from .formats import read_batches
from .rows import gateway_hits, labels, repeats, summary_rows, whole_lengths
from .sanity import check_span, period_of_totals, tick_of, without_strays
from .sources import MAX_ROWS, STANDARD_INPUT, as_text, too_many_rows
from .timestamps import NO_VALUE, UNITS, TimeColumn

# Times are checked for what would mislead the sizing of a fleet, or taken as they are, or not read at all.
Times = Literal["checked", "as written", "ignored"]

_MODELS_NAMED = 8
_EXPLAINED_HIT_SHARE = 0.8
_LONG_SILENCE = 0.5  # of the span


@checked
def read_trace(
    path: str | Path,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    times: Times = "checked",
    model: str | None = None,
) -> Trace:
    """The requests in a log. `columns` names the log's own columns by role, such as `input`, `output` and `time`.

    `model` keeps only the rows of that model, or of several with commas between them.
    """
    if time_unit and time_unit not in UNITS:
        raise InputError(f"The unit of time is one of {', '.join(UNITS)}, not {time_unit!r}.")
    with as_text(Path(path)) as text:
        log = _Log(text, columns or {}, timed=times != "ignored", model=model)
        if "time" in log.cells:
            log.order_by_time(time_unit, checked=times == "checked")
    named = ",".join(f"{role}={name}" for role, name in (columns or {}).items())
    flags = {
        "--trace": "YOUR_LOG" if Path(path) == STANDARD_INPUT else str(path),
        "--trace-columns": named,
        "--time-unit": time_unit,
        "--trace-model": model,
    }
    return log.trace(tuple(f"{flag}={value}" for flag, value in flags.items() if value))


class _Log:
    """Every row of the file, and which of them are kept, in order."""

    def __init__(self, path: Path, chosen: Mapping[str, str], timed: bool, model: str | None) -> None:
        self.path, self.chosen, self.columns = path, chosen, LogColumns(path, chosen, timed)
        self.block_ids = array("q")
        self.counts, self.cells = self._read()
        self.prompts, self.replies = whole_lengths(self.counts, self.columns.found)
        self.cached = self.counts.get("cached", np.zeros_like(self.prompts))
        self.kept = np.arange(len(self.prompts))
        self.notes: list[str] = []
        self._keep_requests(model)
        if not self.kept.size:
            raise InputError(" ".join([f"{path} holds no request with both a prompt and a reply.", *self.notes[1:]]))
        self.arrivals: NDArray[np.float64] | None = None
        self.tick, self.unit = 0.0, ""
        if unread := self.columns.unread_cache:
            self._note(f"{unread} is not read. If it counts prefix-cache hits, give --trace-columns cached={unread}.")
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
                self._note(f"{name} has no seconds, so requests are spread over their minute.")
            if (period := period_of_totals(arrivals)) and "requests" not in self.chosen:
                raise self._totals_refusal(f"rows come every {period:,.0f} s", ", --input-len and --output-len")
            if (gap := np.diff(arrivals).max()) > max(_LONG_SILENCE * arrivals[-1], PEAK_WINDOW_SECONDS):
                self._note(f"no request came for {in_words(gap)}, which lowers the mean rate. Check {name}.")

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
                raise too_many_rows(self.path)
            if "blocks" in batch.cells:
                batch.counts["blocks"] = self._keep_block_ids(batch.cells.pop("blocks"))
            batches.append(batch)
        if not batches:
            raise InputError(f"{self.path} holds no request with both a prompt and a reply.")
        counts = {role: np.concatenate([batch.counts[role] for batch in batches]) for role in batches[0].counts}
        return counts, {role: np.concatenate([batch.cells[role] for batch in batches]) for role in batches[0].cells}

    def _keep_block_ids(self, cells: NDArray[Any]) -> NDArray[np.int64]:
        """Stores the rows' block ids, and returns how many each row has."""
        lists = [cell if isinstance(cell, list) else () for cell in cells]
        try:
            self.block_ids.extend(map(hash, chain.from_iterable(lists)))
        except TypeError:
            raise InputError(f"{self.path}: hash_ids must be a list of numbers or strings.") from None
        return np.fromiter(map(len, lists), np.int64)

    def _keep_requests(self, model: str | None) -> None:
        """Leaves out the rows that are no requests to a server, or that are for another model than `model`."""
        self._leave_out(self.prompts * self.replies == 0, "no prompt or no reply")
        self._leave_out(totals := summary_rows(self.prompts, self.replies), "totals or other summaries of the rest")
        if "time" in self.cells and totals.any():
            self.cells["time"] = np.where(totals, "", self.cells["time"])  # where it has its label
        if "gateway_hit" in self.cells:
            why = f"{self.columns.found['gateway_hit']} set, which a gateway answered from its own cache"
            self._leave_out(gateway_hits(self.cells["gateway_hit"], self.prompts, self.cached), why)
        if "id" in self.cells:
            name, logged_twice = self.columns.found["id"], np.zeros(len(self.prompts), bool)
            rows = (column[self.kept] for column in (self.cells["id"], self.prompts, self.replies))
            logged_twice[self.kept], retries = repeats(*rows)
            self._leave_out(logged_twice, f"the {name} and the lengths of an earlier row")
            if retries:
                self._note(f"{retries:,} rows repeat an earlier {name} with other lengths, and count as retries.")
        if model or "model" in self.cells:
            self._keep_model(model)

    def _keep_model(self, model: str | None) -> None:
        if "model" not in self.cells:
            raise InputError(f"{self.path} does not say each request's model. Give --trace-columns model=NAME.")
        codes, names = labels(self.cells["model"])
        rows = np.bincount(codes[self.kept], minlength=len(names))
        by_rows = np.argsort(-rows, kind="stable")
        busiest = [place for place in by_rows if rows[place] and names[place].casefold() not in NO_VALUE]
        listed = ", ".join(f"{names[place][:80]} ({rows[place]:,} rows)" for place in busiest[:_MODELS_NAMED])
        if model:
            wanted = {name.strip() for name in model.split(",")}
            if unknown := wanted - set(names):
                raise InputError(f"{self.path} has no rows of {min(unknown)!r}. Choose --trace-model from {listed}.")
            self._leave_out(np.array([name not in wanted for name in names])[codes], "another model")
        elif busiest[1:]:
            self.notes.append(
                f"{self.path.name} holds requests to {len(busiest):,} models, and all are planned on this one:"
                f" {listed}. To keep only some, give --trace-model."
            )

    def _leave_out(self, rows: NDArray[np.bool_], why: str) -> None:
        self._note_left_out(int(rows[self.kept].sum()), why)
        self.kept = self.kept[~rows[self.kept]]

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
        return sessions if sessions.kept.sum() > _EXPLAINED_HIT_SHARE * self.cached[self.kept].sum() else None

    def _note(self, sentence: str) -> None:
        self.notes.append(f"{self.path.name}: {sentence}")

    def _note_left_out(self, rows: int, why: str) -> None:
        if rows:
            self._note(f"left out {rows:,} row{'' if rows == 1 else 's'} with {why}.")

    def _totals_refusal(self, evidence: str, lengths: str) -> InputError:
        return InputError(
            f"{self.path} seems to hold totals for periods, not single requests: {evidence}. Give --rate{lengths}"
            f" instead; or if each row is one request, --trace-columns requests={NONE}."
        )
