"""Reading files as people save them, and writing files so that a crash loses nothing."""

import codecs
import io
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from .errors import InputError

MIB = 2**20
GIB = 2**30
DEFAULT_LIMIT = 64 * MIB

_inputs: ContextVar[set[Path] | None] = ContextVar("inputs", default=None)


def home() -> Path:
    """The folder that holds the user's profiles and fitted constants."""
    if chosen := os.environ.get("ROOFCAST_HOME"):
        return Path(chosen).expanduser()
    from platformdirs import user_data_path

    return user_data_path("roofcast", appauthor=False)


def is_file(path: Path) -> bool:
    """`Path.is_file` for a name that a user typed, which may be too long or lead through a locked folder."""
    try:
        return path.is_file()
    except OSError:
        return False


@contextmanager
def noting_inputs() -> Iterator[None]:
    """Records every file that the block reads, so that `refuse_an_input` can keep it from being overwritten."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: Path) -> None:
    if (inputs := _inputs.get()) is not None:
        inputs.add(path)


def refuse_an_input(path: Path) -> None:
    """Raises InputError if `path` is, under any name, a file that was read."""
    if is_file(path) and any(is_file(read) and path.samefile(read) for read in _inputs.get() or ()):
        raise InputError(f"{path} is one of this command's inputs, and would be lost. Name another file for -o.")


@contextmanager
def open_bytes(path: Path, limit: int = DEFAULT_LIMIT) -> Iterator[io.BufferedReader]:
    """Opens a file of at most `limit` bytes."""
    note_input(path)
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise InputError(f"{path} is too large: {size / MIB:,.1f} MiB, and the limit is {limit / MIB:,g} MiB.")
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {_reason(error)}.") from error


@contextmanager
def open_text(path: Path, limit: int = DEFAULT_LIMIT) -> Iterator[TextIO]:
    """Stream a UTF-8 or UTF-16 file of at most `limit` bytes, with any line ending.

    Bytes of a legacy code page become U+FFFD: they occur in titles and comments, never in numbers or keys.
    """
    with open_bytes(path, limit) as raw:
        head = raw.peek(2)
        wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and b"\0" in head[:512]:
            raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
        with io.TextIOWrapper(raw, encoding="utf-16" if wide else "utf-8-sig", errors="replace") as text:
            yield text


def read_text(path: Path, limit: int = DEFAULT_LIMIT) -> str:
    with open_text(path, limit) as file:
        text = file.read(limit + 1)  # a pipe has no size to check beforehand
    if len(text) > limit:
        raise InputError(f"{path} is too large: the limit is {limit / MIB:,g} MiB.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def read_json(path: Path, limit: int = DEFAULT_LIMIT) -> Any:
    """Parse JSON, including the bare `Infinity` and `NaN` that Python programs write."""
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise InputError(f"{path} is truncated: its JSON stops short at line {error.lineno}.") from error
        raise InputError(f"{path} is not valid JSON: {error.msg} (line {error.lineno}).") from error
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path} is not usable JSON: it nests too deeply or holds a number with too many digits."
        ) from error


def read_toml(path: Path, limit: int = MIB) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit))
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


@cache
def read_data(name: str) -> dict[str, Any]:
    """One of the catalog's own TOML files. It is shared, so leave it unchanged."""
    return tomllib.loads((Path(__file__).parent / name).read_text(encoding="utf-8"))


def write_atomic(path: Path, content: str | bytes) -> None:
    """Write beside `path`, then rename: a reader sees the old file or the new one, never a part."""
    data = content.encode() if isinstance(content, str) else content
    with _writing(path):
        if _is_stream(path):
            path.write_bytes(data)
            return
        target = path.resolve()
        with _scratch_beside(target) as scratch:
            with scratch.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(target)


def append(path: Path, content: bytes) -> None:
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)


def log_beside(path: Path) -> Path:
    """The log of the job that writes `path`. A pipe has nothing beside it, so its log goes to the user's folder."""
    return home() / "worker.log" if _is_stream(path) else path.with_name(f"{path.name}.log")


def check_writable(path: Path) -> None:
    """Fail now, before the long job, if `write_atomic(path, ...)` would fail after it."""
    with _writing(path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if not _is_stream(path):
            with _scratch_beside(path.resolve()) as scratch:
                scratch.touch()


def _is_stream(path: Path) -> bool:
    """A pipe or /dev/stdout must be written to, not replaced."""
    return path.is_char_device() or path.is_fifo()


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise InputError(f"Cannot write {path}: {error.filename} is not a folder.") from error
    except OSError as error:
        raise InputError(f"Cannot write {path}: {_reason(error)}.") from error


def _reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
