"""Turns a log's time column, however it is written, into seconds."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...catalog.errors import InputError

_UNITS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIX_TIMES = (1e9, 5e9)  # from 2001 to 2128


def to_seconds(stamps: Sequence[Any], path: Path, column: str, unit: str, notes: list[str]) -> NDArray[np.float64]:
    """`unit` is what the column's name suggests. Any assumption that had to be made is added to `notes`."""
    if None in stamps or "" in stamps:
        raise InputError(f"{path}: some requests have no {column}. Fill it in, or remove those rows.")
    with suppress(ValueError, TypeError, OverflowError):
        numbers: NDArray[np.float64] = np.fromiter(map(float, stamps), np.float64)
        if not np.isfinite(numbers).all():
            raise InputError(f"{path}: {column} {numbers[~np.isfinite(numbers)][0]} is not a time.")
        if not (scale := _unix_unit(numbers.min()) or _UNITS.get(unit)):
            notes.append(f"{path.name}: {column} is read as seconds. If it counts milliseconds, rename it {column}_ms.")
        return numbers * (scale or 1)
    return _from_dates(stamps, path, column)


def _unix_unit(earliest: float) -> float | None:
    return next((unit for unit in _UNITS.values() if _UNIX_TIMES[0] < earliest * unit < _UNIX_TIMES[1]), None)


def _from_dates(stamps: Sequence[Any], path: Path, column: str) -> NDArray[np.float64]:
    """Dates such as 01/02/2024 are read day first and month first. Only the gaps matter, so those must agree."""
    import pandas as pd

    texts, readings, failures = pd.Series(stamps, dtype=object), [], []
    with suppress(ValueError, TypeError):
        if (times := pd.to_datetime(texts, format="ISO8601", utc=True, cache=False)).notna().all():
            return np.asarray(times.dt.as_unit("us").astype("int64") / 1e6)
    texts = texts.astype(str)
    for day_first in (False,) if str(stamps[0])[:4].isdigit() else (False, True):
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(texts, dayfirst=day_first, utc=True, errors="coerce")
        if times.isna().any():
            failures.append(str(texts[times.isna()].iloc[0]))
        else:
            readings.append(np.asarray((times - times.min()).dt.total_seconds(), dtype=np.float64))
    if not readings:
        raise InputError(f"{path}: {column} {failures[0][:40]!r} is not a time. Write it as 2024-02-01 09:30:00.")
    if not np.allclose(readings[0], readings[-1]):
        raise InputError(f"{path}: is {stamps[-1]!r} day first or month first? Write dates as 2024-02-01.")
    return readings[0]
