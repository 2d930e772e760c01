"""Reads a table of runs: the columns of `plan --cases`, with what was measured beside them."""

from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import MIB
from ...catalog.tables import CsvRow, column_key, open_table, path_beside
from ..engines.fit_store import Means
from ..explain.notes import with_lengths
from ..options import Amount, Count, File, Flag, typed
from ..schema.job import OPTIONS, Job
from ..schema.serve_command import with_serve_command
from .measured_run import MeasuredRun

_MEASURED = tuple(f"measured_{name}" for name in Means.__struct_fields__)
_NAMES = {column_key(spelling): name for name, option in OPTIONS.items() for spelling in (name, *option.flags)}
_COLUMNS = ("model", "gpu", "name", *_MEASURED, *_NAMES)
_FILES = ("model", "gpu", "draft_model")


def read_table_of_runs(path: Path, most: int) -> list[MeasuredRun]:
    with open_table(path, _COLUMNS, limit=16 * MIB) as table:
        columns, rows = table.columns, list(table)
    if not set(columns) & set(_MEASURED):
        raise InputError(f"{path} has no measurements. Add one of the columns {', '.join(_MEASURED)}.")
    if not 0 < len(rows) <= most:
        raise InputError(f"{path} holds {len(rows):,} runs, and must hold from 1 to {most}.")
    ignored = tuple(
        f"Column {column!r} of {path.name} is not an option, and is ignored.{did_you_mean(column, _COLUMNS)}"
        for column in columns
        if column not in _COLUMNS
    )
    return [
        replace(_run(path, row, [each for each in columns if _is_given(row, each)]), assumed=ignored) for row in rows
    ]


def _is_given(row: CsvRow, column: str) -> bool:
    """vLLM's benchmark writes a rate of `inf` for a closed loop."""
    text = row.text(column).casefold()
    return text not in ("", "n/a", "na", "nan", "-", "–") and (_NAMES.get(column), text) != ("rate", "inf")


def _run(path: Path, row: CsvRow, columns: list[str]) -> MeasuredRun:
    measured = [row.number(column) if column in columns else None for column in _MEASURED]
    if not any(measured) or min(filter(None, measured)) < 0:
        raise row.error("it needs a measurement, and each must be above zero.")
    cells = {_NAMES.get(column, column): _cell(path, row, column) for column in columns if column in (*_NAMES, *_FILES)}
    model, gpu = cells.pop("model", None), cells.pop("gpu", None)
    try:
        model, options, _ = with_serve_command(model, typed(cells, OPTIONS))
        job = Job.of(model or "", **options)
    except InputError as error:
        raise row.error(str(error)) from error
    if (job.sizing.replicas or 1) > 1 or job.split.is_asked or job.scenarios[1:]:
        raise row.error("a run must be of one load on one replica, with no prefill workers.")
    [workload] = job.scenarios
    if not (workload.concurrency or workload.design_rate) or with_lengths(workload, None) != workload:
        raise row.error("a run needs input_len, output_len, and a concurrency or a rate.")
    server = {
        name: value for name, value in {"model": model, "gpu": gpu, "engine": options.get("engine")}.items() if value
    }
    name = row.text("name") or f"{path.name}, line {row.line}"
    return MeasuredRun(
        replace(workload, name=name), Means(*(each or None for each in measured)), job.setup.given | server
    )


def _cell(path: Path, row: CsvRow, column: str) -> Any:
    """A cell as a number, a truth value or a path where it is one, and otherwise as text for its option to parse."""
    option, text = OPTIONS.get(_NAMES.get(column, "")), row.text(column)
    if isinstance(option, Flag):
        if (value := click.BOOL.str_to_bool(text)) is None:
            raise row.error(f"{column} is {text[:40]!r}. Write true or false.")
        return value
    if isinstance(option, Amount) and not text[-1].isalpha():
        return str(row.integer(column) if isinstance(option, Count) else row.number(column))
    return path_beside(path, text) if isinstance(option, File) or _NAMES.get(column, column) in _FILES else text
