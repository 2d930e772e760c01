"""A request log as a plain text file, wherever it comes from: a pipe, gzip, Parquet or a spreadsheet."""

import gzip
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from ...catalog.errors import InputError
from ...catalog.files import GIB, MIB, note_input, open_bytes

MAX_BYTES = GIB
MAX_ROWS = 2_000_000
STANDARD_INPUT = Path("-")

_READERS = {".parquet": "pyarrow", ".xlsx": "openpyxl"}


@contextmanager
def as_text(path: Path) -> Iterator[Path]:
    """The path of the log as text: `path` itself, or a temporary copy, whose errors are made to name `path`."""
    suffix = path.suffix.casefold()
    if not (suffix in (".gz", *_READERS) or path == STANDARD_INPUT or path.is_fifo() or path.is_char_device()):
        yield path
        return
    if path == STANDARD_INPUT:
        note_input(Path("/dev/stdin"))  # which is the log itself if the shell redirected one
    with TemporaryDirectory() as folder:
        copy = Path(folder, _name_of(path))
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open_bytes(path, MAX_BYTES) as source:
            if suffix in _READERS:
                _convert(path, source, copy)
            else:
                _copy(path, gzip.GzipFile(fileobj=source) if suffix == ".gz" else source, copy)
        try:
            yield copy
        except InputError as error:
            shown = _name_of(path) if path == STANDARD_INPUT else str(path)
            raise InputError(str(error).replace(str(copy), shown)) from error


def _name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else path.name


def too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_ROWS:,} requests. Keep its busiest day.")


def _copy(path: Path, source: BinaryIO | BufferedIOBase, copy: Path) -> None:
    try:
        with copy.open("wb") as target:
            while piece := source.read(MIB):
                if target.write(piece) and target.tell() > MAX_BYTES:
                    raise InputError(f"{_name_of(path)} holds more than {MAX_BYTES // GIB} GiB. Keep its busiest day.")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated, or is not gzip. Compress the log again.") from error


def _convert(path: Path, source: BinaryIO, copy: Path) -> None:
    """Writes a spreadsheet as CSV, whose reader skips titles, and Parquet as JSON Lines, which can nest."""
    if not find_spec(reader := _READERS[path.suffix.casefold()]):
        raise InputError(f"Reading {path} needs {reader}. Run `pip install {reader}`, or save the log as CSV.")
    import pandas as pd

    try:
        if reader == "openpyxl":
            sheets = pd.read_excel(source, sheet_name=None, header=None, dtype=object)
            filled = {name: sheet for name, sheet in sheets.items() if len(sheet)} or sheets
            if len({tuple(sheet.head(1).astype(str).to_numpy().flat) for sheet in filled.values()}) > 1:
                names = ", ".join(filled)
                raise InputError(f"{path} has sheets with different headers: {names}. Save the log's sheet as CSV.")
            pd.concat(filled.values()).to_csv(copy, header=False, index=False)
            return
        from pyarrow import parquet

        if parquet.read_metadata(source).num_rows > MAX_ROWS:
            raise too_many_rows(path)
        table = pd.read_parquet(source)
        table = table.reset_index() if table.index.name else table
        table.to_json(copy, orient="records", lines=True, date_format="iso", date_unit="us", default_handler=repr)
    except InputError:
        raise
    except Exception as error:  # each reader raises its own
        raise InputError(f"{path} is damaged, or is not what its name says: {str(error).rstrip('.')}.") from error
