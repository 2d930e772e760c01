"""The engine overheads in force: those that the user fitted to their own benchmarks, or else the catalog's."""

from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...catalog.errors import InputError
from ...catalog.files import home, read_json, write_atomic
from ...catalog.overheads import Overheads
from .engine import Engine

FORMAT_VERSION = 1


class Fitted(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    engine_version: str
    created: date
    runs: int
    overheads: Overheads
    generalises: bool = True  # whether they forecast the runs that were left out of the fit


class Constants(NamedTuple):
    overheads: Overheads
    origin: str
    warnings: tuple[str, ...] = ()


def fitted_path(engine: Engine) -> Path:
    return home() / "engines" / f"{engine.name}.json"


def save_fitted(engine: Engine, overheads: Overheads, runs: int, generalises: bool) -> None:
    fitted = Fitted(
        engine_version=str(engine.version),
        created=date.today(),
        runs=runs,
        overheads=overheads,
        generalises=generalises,
    )
    write_atomic(fitted_path(engine), msgspec.json.format(msgspec.json.encode(fitted)) + b"\n")


def engine_constants(engine: Engine) -> Constants:
    path = fitted_path(engine)
    shipped = Constants(engine.sheet.overheads, "fitted to published benchmarks")
    if not path.exists():
        return shipped
    try:
        fitted = _load(path)
    except InputError as error:
        return shipped._replace(warnings=(f"Your fitted engine constants are not used: {error}",))
    origin = f"fitted to your {fitted.runs} benchmarks of {engine.title} {fitted.engine_version} on {fitted.created}"
    doubt = f"Your fitted engine constants forecast their own benchmarks poorly. Fit them again, or delete {path}."
    return Constants(fitted.overheads, f"{origin} ({path})", () if fitted.generalises else (doubt,))


def _load(path: Path) -> Fitted:
    try:
        fitted = msgspec.convert(read_json(path), Fitted)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if fitted.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer roofcast.")
    return fitted
