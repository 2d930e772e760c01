"""Timings as a CSV table, which `show --csv` writes and `calibrate` reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import MIB
from ...catalog.providers import traits_of
from ...catalog.tables import CsvRow, column_key, open_table, to_csv
from ..operations import Operation, SmallKernel
from .profile import Measurement, Source, Timing
from .validity import measurement_problem

MOST_TIMINGS = 50_000

_OPERATIONS: dict[str, Any] = {str(kind.__struct_config__.tag): kind for kind in get_args(Operation)}
_FIELDS = {name: msgspec.structs.fields(kind)[1:] for name, kind in _OPERATIONS.items()}  # all but the dtype
_USUAL_SHAPE = ["m", "n", "k", "batch", "context", "tokens", "q_heads", "kv_heads", "head_dim"]
_USUAL_SHAPE += ["hidden", "expert_ffn", "experts", "top_k", "gpus", "bytes"]
COLUMNS = ["op", "dtype", "impl", "timing", *_USUAL_SHAPE, "us"]
_FURTHER_SHAPE = sorted({field.name for fields in _FIELDS.values() for field in fields} - {*COLUMNS})
_FURTHER_COLUMNS = [*_FURTHER_SHAPE, "spread", "joules", "method"]
_WORDS: dict[str, Sequence[str]] = {
    "op": list(_OPERATIONS),
    "dtype": get_args(Dtype),
    "timing": get_args(Timing),
    "source": get_args(Source),
    "kernel": get_args(SmallKernel),
    "mode": ("graph", "eager"),
    "gated": ("true", "false"),
}


def read_timings(path: Path) -> list[Measurement]:
    with open_table(path, COLUMNS, limit=16 * MIB) as table:
        if missing := [column for column in ("op", "dtype", "us") if column not in table.columns]:
            raise InputError(f"{path} has no column {missing[0]!r}. `roofcast show l40s --csv` prints an example.")
        measurements = [_measurement(row) for row in table]
    if not 0 < len(measurements) <= MOST_TIMINGS:
        raise InputError(f"{path} has {len(measurements):,} timings, but must have from 1 to {MOST_TIMINGS:,}.")
    return measurements


def timings_csv(measurements: Iterable[Measurement]) -> str:
    rows = [
        {
            **msgspec.to_builtins(row.op),
            **{field: getattr(row, field) for field in ("impl", "timing", "source", "spread", "joules")},
            "method": row.method if row.method > 1 else None,
            "us": float(f"{row.seconds * 1e6:.7g}"),
        }
        for row in measurements
    ]
    used = [column for column in _FURTHER_COLUMNS if any(row.get(column) is not None for row in rows)]
    return to_csv([*COLUMNS, *used, "source"], rows)


def _measurement(row: CsvRow) -> Measurement:
    microseconds = row.number("us")
    if microseconds is None:
        raise row.error("us is empty. If the file is not truncated, fill it in or delete the row.")
    source: Source = _word(row, "source") or "published"
    measurement = Measurement(
        op=_operation(row),
        impl=row.text("impl") or "unknown",
        seconds=float(f"{microseconds / 1e6:.12g}"),  # without the noise of binary division
        source=source,
        timing=_word(row, "timing"),
        spread=row.number("spread"),
        joules=row.number("joules"),
        method=(source == "probed" and row.integer("method")) or 1,  # in others' tables it would mean something else
    )
    if problem := measurement_problem(measurement):
        raise row.error(problem)
    return measurement


def _operation(row: CsvRow) -> Operation:
    name, dtype = _word(row, "op"), _word(row, "dtype")
    if not (name and dtype):
        raise row.error(f"{'dtype' if name else 'op'} is empty.")
    shape = {field.name: value for field in _FIELDS[name] if (value := _shape_cell(row, field.name)) is not None}
    if missing := [field.name for field in _FIELDS[name] if field.required and field.name not in shape]:
        raise row.error(f"{name} needs {', '.join(missing)}.")
    if name == "elementwise":
        shape.setdefault("kernel", traits_of(row.text("impl")).small_kernel)
    operation: Operation = _OPERATIONS[name](dtype, **shape)
    return operation


def _shape_cell(row: CsvRow, column: str) -> object:
    if column == "gated":
        return {"true": True, "false": False}.get(_word(row, column))
    if column in _WORDS:
        return _word(row, column)
    return row.number(column) if column == "skew" else row.integer(column)


def _word(row: CsvRow, column: str) -> Any:
    """The cell as one of its column's words, whatever its case and hyphens, or None."""
    if not (cell := row.text(column)):
        return None
    words = _WORDS[column]
    if cell in words:
        return cell
    if spelt := [word for word in words if column_key(word) == column_key(cell)]:
        return spelt[0]
    raise row.error(f"unknown {column} {cell[:40]!r}.{did_you_mean(cell, words)} Use {', '.join(words)}.")
