"""The engine overheads in force: those that the user fitted to their own benchmarks, or else the catalog's."""

from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import home, read_json, write_atomic
from ...catalog.overheads import Overheads
from .engine import Engine

FORMAT_VERSION = 2

_IN_FORMAT_1 = (
    "step_ms", "sequence_us", "peer_us", "launch_us", "request_ms", "kernel_factor", "fp8_factor", "prefill_factor",
    "moe_prefill_factor", "routing_skew",
)  # fmt: skip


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
        fitted = _load(path, engine.sheet.overheads)
    except InputError as error:
        return shipped._replace(warnings=(f"Your fitted engine constants are not used: {error}",))
    origin = f"fitted to your {fitted.runs} benchmarks of {engine.title} {fitted.engine_version} on {fitted.created}"
    doubt = f"Your fitted engine constants forecast their own benchmarks poorly. Fit them again, or delete {path}."
    return Constants(fitted.overheads, f"{origin} ({path})", () if fitted.generalises else (doubt,))


def _load(path: Path, shipped: Overheads) -> Fitted:
    try:
        fitted = msgspec.convert(read_json(path), Fitted)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if fitted.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer roofcast.")
    return fitted if fitted.format_version == FORMAT_VERSION else _from_format_1(fitted, shipped)


def _from_format_1(fitted: Fitted, shipped: Overheads) -> Fitted:
    """Every figure is kept, and `launch_us` now spares steps that run in CUDA graphs.

    What the old figures stood for is not charged again. Causes that they left out take the shipped figures.
    """
    stored = {name: getattr(fitted.overheads, name) for name in _IN_FORMAT_1}
    covered = {"delay_ms": 0, "launch_overlap_share": 1, "attention_prefill_factor": stored["prefill_factor"]}
    return replace(fitted, format_version=FORMAT_VERSION, overheads=replace(shipped, **stored, **covered))
