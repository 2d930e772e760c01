"""Turns a log's time column, however it is written, into seconds. What could be read two ways is refused."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ..options import number

Seconds = NDArray[np.float64]  # NaN where a row has no time

DAY = 86_400.0
UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": DAY}
NO_VALUE = ("", "null", "none", "nan", "nat", "na", "n/a", "#n/a", "-")  # as programs export a missing cell

_SUFFIXES = {"sec": 1.0, "seconds": 1.0} | {unit: UNITS[unit] for unit in ("s", "ms", "us", "ns")}
_UNIX_TIMES = 1e9, 5e9  # from 2001 to 2128
_SERIAL_DATES = 36_526, 73_051  # a spreadsheet's, in days: from 2000 to 2100
_SERIAL_DECIMALS = 4  # it needs more than these to tell seconds
_LONGEST_SERIAL_SPAN = 1000
_BRIEFEST_LOG, _FASTEST_RATE = 10, 1000  # seconds and requests a second, beyond which milliseconds are no real choice
_SLOWEST_GAPS = 20, 60  # between whole and fractional numbers, beyond which seconds are in doubt
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d)?([.,]\d+)?\s*([ap]m|z|utc|[+-]\d\d:?\d\d)?", re.IGNORECASE)
_CUT_CLOCK = re.compile(r"\d{1,2}:\d\d([.,]\d+)?")
_WEB_SERVER = re.compile(r"^\[?(\d\d)/([A-Za-z]{3})/(\d{4}):([^]]*)]?$")
_BACKWARD_JUMP = 3600  # seconds, which only a new day explains
_FEW_ROWS = 10
_ENOUGH_SECONDS = 30  # different last two digits, all under 60, are no accident


class TimeKind(IntEnum):
    """What a time column holds, from the most useful to the least."""

    MOMENT = 0
    CLOCK = 1  # a time of day
    NUMBER = 2
    DAY = 3
    EMPTY = 4


def kind_of(cells: Iterable[Any]) -> TimeKind:
    kinds = Counter(map(_kind_of_cell, filter(_is_given, cells)))
    return max(kinds, key=kinds.__getitem__, default=TimeKind.EMPTY)


def moves_with_the_rows(cells: Sequence[Any]) -> bool:
    """Whether the values rise or fall with the row number, as arrival times do and latencies do not."""
    values = [value for cell in cells if math.isfinite(value := number(str(cell).replace(",", "")))]
    if len(values) < _FEW_ROWS or min(values) == max(values):
        return True
    return bool(abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.5)


@dataclass
class TimeColumn:
    path: Path
    name: str
    unit: str | None = None  # as the user states it
    is_mooncake: bool = False  # whose traces count milliseconds
    has_ids: bool = False
    read_as: str = ""
    notes: list[str] = field(default_factory=list)

    def seconds(self, cells: NDArray[Any], dates: NDArray[Any] | None) -> Seconds:
        sample = cells[:: max(1, len(cells) // 100)]
        if (kind := kind_of(sample)) is TimeKind.CLOCK:
            return self._from_clock(cells, dates, str(next(filter(_is_given, sample))).strip())
        with suppress(ValueError, TypeError, OverflowError):
            return self._from_numbers(cells.astype(np.float64))
        if kind is TimeKind.EMPTY or math.isfinite(number(str(next(filter(_is_given, sample))))):
            values = np.array([number(str(cell)) for cell in cells])
            self._check_all_read(cells, np.isnan(values))
            return self._from_numbers(values)
        return self._from_dates(cells)

    def _from_numbers(self, values: NDArray[np.float64]) -> Seconds:
        if np.isinf(values).any():
            raise InputError(f"{self.path}: {self.name} inf is not a time.")
        known = values[~np.isnan(values)]
        middle = float(np.median(known[:: max(1, len(known) // 1000)])) if len(known) else 0.0
        unix = next((unit for unit in _SUFFIXES.values() if _UNIX_TIMES[0] < middle * unit < _UNIX_TIMES[1]), None)
        scale = UNITS[self.unit] if self.unit else unix or _SUFFIXES.get(self.name.rpartition("_")[2])
        scale = scale or (self._scale_of_offsets(known, middle) if len(known) else 1)
        self.read_as = next(name for name, unit in UNITS.items() if unit == scale)
        if unix or scale == DAY:  # nothing was served in 1970 or 1900
            values = np.where(values <= 0, np.nan, values) if middle > 1 else values
        return np.round(values * scale, 3) if scale == DAY else values * scale

    def _scale_of_offsets(self, values: NDArray[np.float64], middle: float) -> float:
        """The seconds in one unit of these numbers, judged from their values, since nothing states the unit."""
        low, high = np.sort(values)[[len(values) // 20, -1 - len(values) // 20]]  # so that a stray has no say
        span, is_whole = float(high - low) / 0.9, bool((values == np.rint(values)).all())
        gap = span / len(values)
        if _SERIAL_DATES[0] < middle < _SERIAL_DATES[1] and span < _LONGEST_SERIAL_SPAN and not is_whole:
            if span < _BRIEFEST_LOG:
                return DAY
            if (values != np.round(values, _SERIAL_DECIMALS)).any():
                raise self._unclear("seconds, or a spreadsheet's dates", "days")
        if is_whole and len(np.unique(values % 100)) > _ENOUGH_SECONDS and (values % 100).max() < 60 < span:
            raise InputError(
                f"{self.path}: {self.name} seems to be a clock's digits, as in {values[0]:.0f}. Write it as"
                " 2024-02-01 09:30:00, or give --time-unit."
            )
        if self.is_mooncake and (is_whole or self.has_ids or gap > _SLOWEST_GAPS[1]):
            return UNITS["ms"]
        could_be_ms = span >= 1000 * _BRIEFEST_LOG and gap * _FASTEST_RATE >= 1000
        if could_be_ms and (self.is_mooncake or gap > _SLOWEST_GAPS[not is_whole]):
            raise self._unclear("seconds or milliseconds", "ms")
        self.notes.append(f"{self.path.name}: {self.name} is read as seconds. If it is not, give --time-unit.")
        return 1.0

    def _unclear(self, readings: str, other: str) -> InputError:
        return InputError(f"{self.path}: {self.name} could be {readings}. Give --time-unit s or --time-unit {other}.")

    def _from_clock(self, cells: NDArray[Any], dates: NDArray[Any] | None, example: str) -> Seconds:
        if _CUT_CLOCK.fullmatch(example) and (dates is None or not example[-3:].startswith(":")):
            raise InputError(
                f"{self.path}: {self.name} is cut to {example!r}, as spreadsheets do, and has lost its hour or its"
                " seconds. Save it as 2024-02-01 09:30:00, or give --trace-columns time=none and --rate."
            )
        days = np.full(len(cells), "2024-01-01", object) if dates is None else dates
        whole = [
            f"{day} {str(time).strip()}" if _is_given(day) and _is_given(time) else ""
            for day, time in zip(days, cells, strict=True)
        ]
        seconds = self._from_dates(np.array(whole, object))
        return seconds if dates is not None else self._over_midnights(seconds)

    def _over_midnights(self, seconds: Seconds) -> Seconds:
        """The times of day with a day added at each midnight, which shows as a jump back in a sorted log."""
        known = ~np.isnan(seconds)
        steps = np.diff(seconds[known])
        direction = 1 if (steps > 0).sum() >= (steps < 0).sum() else -1
        jumps = direction * steps < -_BACKWARD_JUMP
        if jumps.sum() <= max(1, len(steps) // _FEW_ROWS):
            seconds[known] += direction * DAY * np.concatenate([[0], np.cumsum(jumps)])
        else:
            jumps[:] = False
        self.notes.append(f"{self.path.name}: {self.name} has no date, and is taken to cover {jumps.sum() + 1} day(s).")
        return seconds

    def _from_dates(self, cells: NDArray[Any]) -> Seconds:
        """Dates as seconds. One such as 01/02/2024 is read both day first and month first, and the gaps must agree."""
        import pandas as pd

        def in_seconds(texts: Any, **how: Any) -> Seconds:
            with warnings.catch_warnings(action="ignore"):
                times = pd.to_datetime(texts, utc=True, errors="coerce", cache=False, **how)
            return np.where(times.isna(), np.nan, times.as_unit("us").asi8 / 1e6)

        def misread(reading: Seconds) -> int:
            return sum(map(_is_moment, cells[np.isnan(reading)]))

        readings = [in_seconds(cells, format="ISO8601")]
        if misread(readings[0]):
            texts = np.array([_as_a_date(cell) if _is_moment(cell) else "" for cell in cells], object)
            orders = (False,) if next(filter(None, texts))[:4].isdigit() else (False, True)
            readings = [in_seconds(texts, dayfirst=day_first) for day_first in orders]
            readings = [reading for reading in readings if not misread(reading)] or readings[:1]
        self._check_all_read(cells, np.isnan(readings[0]))
        gaps = [reading - np.nanmin(reading) for reading in readings] if readings[1:] else None
        if gaps and not np.allclose(gaps[0], gaps[1], equal_nan=True):
            raise InputError(f"{self.path}: is {cells[-1]!r} day first or month first? Write dates as 2024-02-01.")
        return np.where(readings[0] <= DAY, np.nan, readings[0])  # a zero, printed as 1970

    def _check_all_read(self, cells: NDArray[Any], unread: NDArray[np.bool_]) -> None:
        for cell in filter(_is_moment, cells[unread]):
            raise InputError(
                f"{self.path}: {self.name} {str(cell)[:40]!r} is not a time. Write it as 2024-02-01 09:30:00,"
                " or delete its row."
            )


def _as_a_date(cell: Any) -> str:
    """Respells Kibana's `Oct 10, 2026 @ 13:55:36` and a web server's `[10/Oct/2026:13:55:36 +0000]` for pandas."""
    return _WEB_SERVER.sub(r"\1 \2 \3 \4", str(cell).replace(" @ ", " ").strip())


def _is_given(cell: Any) -> bool:
    return str(cell).strip().casefold() not in NO_VALUE


def _is_moment(cell: Any) -> bool:
    """Whether the cell holds a time: it is neither empty nor the zero that a program writes for a missing one."""
    return _is_given(cell) and number(str(cell)) != 0


def _kind_of_cell(cell: Any) -> TimeKind:
    text = str(cell).strip()
    if math.isfinite(value := number(text.replace(",", "."))) or re.fullmatch(r"[\d.,\s]+,[\d.,\s]+", text):
        is_unix = any(_UNIX_TIMES[0] < value * unit < _UNIX_TIMES[1] for unit in _SUFFIXES.values())
        return TimeKind.MOMENT if is_unix else TimeKind.NUMBER
    if _CLOCK.fullmatch(text):
        return TimeKind.CLOCK
    return TimeKind.MOMENT if ":" in text or re.search(r"\dT\d", text) else TimeKind.DAY
