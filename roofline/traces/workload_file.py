"""Reads a workload file: TOML with a table for each scenario, under top-level keys that they all share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import read_toml
from ...catalog.tables import column_key
from ..arguments import checked
from ..options import Amount, Options, options_of
from ..workload.routes import Route
from ..workload.workload import LENGTH_FIELDS, Workload
from .log_options import LogFormat
from .read import Times

FORMAT_VERSION = 1
MAX_SCENARIOS = 20
MAX_ROUTES = 8


@checked
def read_scenarios(
    path: str | Path, overrides: Mapping[str, Any] | None = None, log: LogFormat | None = None
) -> list[Workload]:
    """A file's scenarios. `overrides` are Workload fields that replace its shared keys, but not a scenario's own."""
    path = Path(path)
    document = {key: value for key, value in read_toml(path).items() if not _holds_routes(key, value)}
    shared = {column_key(key): value for key, value in document.items() if not isinstance(value, dict | list)}
    if (version := shared.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} is in format {version}, and this roofcast reads {FORMAT_VERSION}. Upgrade roofcast.")
    tables = _scenario_tables(path, document) or [{"name": path.stem}]
    if len(tables) > MAX_SCENARIOS:
        raise InputError(f"{path} has {len(tables)} scenarios, and the limit is {MAX_SCENARIOS}.")
    if moot := [key for key in overrides or () if all(key in table for table in tables)]:
        raise InputError(f"Every scenario of {path} sets {moot[0]}, so giving it again would change nothing.")
    scenarios = []
    for table in tables:
        try:
            inherited = _typed(shared) | dict(overrides or {})
            if "trace" in table:  # which brings its own lengths
                inherited = {key: value for key, value in inherited.items() if key not in LENGTH_FIELDS}
            fields = inherited | _typed(table)
            if isinstance(name := fields.get("trace"), str):
                times: Times = "ignored" if fields.get("concurrency") else "checked"
                fields["trace"] = (log or LogFormat()).read(path.parent / Path(name).expanduser(), times)
            scenarios.append(Workload(**fields))
        except InputError as error:
            raise InputError(f"{path}, scenario {table['name']!r}: {error}") from error
    return scenarios


@checked
def read_routes(path: str | Path) -> list[Route]:
    """A file's routes, written as [routes.short], in the order in which they take requests."""
    document = read_toml(Path(path))
    named = [pair for key, value in document.items() if _holds_routes(key, value) for pair in value.items()]
    if len(named) > MAX_ROUTES:
        raise InputError(f"{path} has {len(named)} routes, and the limit is {MAX_ROUTES}.")
    routes = []
    for name, table in named:
        try:
            routes.append(Route(**_typed({"name": name} | {column_key(key): table[key] for key in table}, Route)))
        except InputError as error:
            raise InputError(f"{path}, route {name!r}: {error}") from error
    return routes


def _holds_routes(key: str, value: object) -> bool:
    """Whether this entry holds the routes. A table of plain keys named `routes` is a scenario."""
    is_table_of_tables = isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())
    return column_key(key) in ("route", "routes") and is_table_of_tables


def _scenario_tables(path: Path, document: dict[str, Any]) -> list[dict[str, Any]]:
    """The scenarios' tables, written as [normal], as [scenarios.normal], or as [[scenarios]] with a name."""
    named: list[tuple[str, Any]] = []
    for key, value in document.items():
        if isinstance(value, list):
            named += [(f"{key} {number}", table) for number, table in enumerate(value, start=1)]
        elif isinstance(value, dict):
            named += value.items() if column_key(key) in ("scenario", "scenarios") else [(key, value)]
    for name, table in named:
        if not isinstance(table, dict):
            raise InputError(f"{path}: {name!r} is not a scenario. Give each a table, such as [scenarios.normal].")
    return [{"name": name} | {column_key(key): value for key, value in table.items()} for name, table in named]


def _typed(table: dict[str, Any], holder: type[Options] = Workload) -> dict[str, Any]:
    types = {
        field.name: field.type for field in msgspec.structs.fields(holder) if field.name not in ("origin", "observed")
    }
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key not in types:
            raise InputError(f"there is no setting {key!r}.{did_you_mean(key, types)}")
        try:
            if isinstance(value, str) and isinstance(option := options_of(holder).get(key), Amount):
                value = option.parse(value)
            fields[key] = msgspec.convert(value, str if key == "trace" else types[key], strict=False)
        except (msgspec.ValidationError, ValueError) as error:
            raise InputError(f"{key} cannot be {value!r}. {str(error).rstrip('.')}.") from error
    return fields
