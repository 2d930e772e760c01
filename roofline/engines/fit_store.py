"""Stored fits: engine overheads that were fitted to a user's own benchmarks, each in a file of its own."""

import os
from datetime import UTC, date, datetime, time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.version import InvalidVersion, Version

from ...catalog.engines import find_engine_spec
from ...catalog.errors import InputError
from ...catalog.files import home, read_json, write_atomic
from ...catalog.gpus import slug
from ...catalog.overheads import Overheads
from ..parallel.parallelism import Parallelism
from .setup import Setup

FORMAT_VERSION = 3

# Formats 1 and 2 counted these within their other constants, so they must not be added again.
_NOT_IN_FORMAT_2 = {
    "tokenise_us": 0, "detokenise_us": 0, "stream_us": 0, "loop_ms": 0, "loop_sequence_us": 0, "logit_passes": 0,
    "fp8_prefill_factor": 1,
}  # fmt: skip
_NOT_IN_FORMAT_1 = _NOT_IN_FORMAT_2 | {"delay_ms": 0, "launch_overlap_share": 1, "attention_prefill_factor": 1}


class Means(msgspec.Struct, frozen=True):
    """The three means of a benchmark, or the errors in them. One that was not measured is None."""

    ttft_ms: float | None
    tpot_ms: float | None
    output_tok_s: float | None


class FittedRun(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    input_len: int
    output_len: int
    concurrency: int | None
    rate: float | None
    requests: int | None
    measured: Means


class Subject(msgspec.Struct, frozen=True, kw_only=True):
    """The card, model and layout that the benchmarks ran on."""

    gpu: str
    model: str
    shape: str  # tells the model from others under whatever name it is given, so that a fine-tune counts as its base
    weights: str
    layout: Parallelism


class StoredFit(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    engine: str
    engine_version: str
    created: datetime
    subject: Subject | None  # None if it came from format 1 or 2, which did not record one
    run_count: int
    runs: tuple[FittedRun, ...] = ()
    # Fields of Overheads; any other keeps its shipped figure. An older format's retired constants are kept, and unused.
    constants: dict[str, float | tuple[float, ...]]
    settings: dict[str, bool | int | float | str] = {}  # the fields of Setup that `roofcast bench` found on the server
    generalises: bool  # whether it forecast the runs that were left out of it better than the shipped constants did
    error_shipped: Means | None = None
    error_left_out: Means | None = None


class Entry(NamedTuple):
    """A file in the store: a fit, or the reason that it cannot be read."""

    path: Path
    fit: StoredFit | None
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.path.stem


class _OldFit(msgspec.Struct):
    """A fit in format 1 or 2, whose file is named after its engine."""

    format_version: int
    engine_version: str
    created: date
    runs: int
    overheads: dict[str, float]
    generalises: bool = True


def new_fit_path(engine: str, subject: Subject) -> Path:
    """A path in the store that no other fit has."""
    words = slug(f"{engine} {subject.gpu} {Path(subject.model).name}")[:100]
    return home() / "fits" / f"{words}-{datetime.now(UTC):%Y%m%d}-{os.urandom(3).hex()}.json"


def save_fit(fit: StoredFit, path: Path) -> None:
    write_atomic(path, msgspec.json.format(msgspec.json.encode(fit)) + b"\n")


def stored_fits() -> list[Entry]:
    """Every file in the store: the fits, newest first, and then any that are damaged."""
    paths = [*home().glob("fits/*.json"), *home().glob("engines/*.json")]
    entries = [_read(path, path.lstat().st_mtime_ns) for path in sorted(paths)]
    return sorted(entries, key=lambda entry: -entry.fit.created.timestamp() if entry.fit else 0)


@lru_cache(maxsize=1024)
def _read(path: Path, _modified: int) -> Entry:
    try:
        document = read_json(path)
        version = document.get("format_version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            return Entry(path, None, f"{path} was written by a newer roofcast. Upgrade to use it.")
        is_old = version in (1, 2)
        fit = (
            _migrated(msgspec.convert(document, _OldFit), path.stem) if is_old else msgspec.convert(document, StoredFit)
        )
        msgspec.convert(fit.constants, Overheads)  # these two hold each value to its limits
        msgspec.convert(fit.settings, Setup)
        Version(fit.engine_version)
        return Entry(path, fit)
    except InputError as error:
        return Entry(path, None, str(error))
    except (msgspec.ValidationError, InvalidVersion) as error:
        return Entry(path, None, f"{path} is damaged: {error}.")


def _migrated(old: _OldFit, engine: str) -> StoredFit:
    return StoredFit(
        engine=find_engine_spec(engine).name,
        engine_version=old.engine_version,
        created=datetime.combine(old.created, time(), UTC),
        subject=None,
        run_count=old.runs,
        constants={**(_NOT_IN_FORMAT_1 if old.format_version == 1 else _NOT_IN_FORMAT_2), **old.overheads},
        generalises=old.generalises,
    )
