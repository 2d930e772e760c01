"""Profiles on disk: the user's store, and those that ship with roofcast."""

import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import msgspec

from ... import catalog
from ...catalog.errors import InputError
from ...catalog.files import home, read_json, read_text, write_atomic
from ...catalog.gpus import slug
from ..arguments import FilePath, checked
from .profile import FORMAT_VERSION, Device, Profile
from .validity import device_problem, measurement_problem

_SHIPPED = Path(catalog.__file__).with_name("profiles")


class Stored(msgspec.Struct, frozen=True):
    """A file in the store: a profile, or the reason that it cannot be read."""

    path: Path
    profile: Profile | None = None
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.path.stem


class _Versioned(msgspec.Struct):
    format_version: int


class _Heading(msgspec.Struct):
    created: datetime
    device: Device


@checked
def load_profile(path: FilePath) -> Profile:
    text = read_text(path := Path(path))
    try:
        version = msgspec.json.decode(text, type=_Versioned, strict=False).format_version
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, newer than {FORMAT_VERSION}. Upgrade roofcast.")
        profile = msgspec.json.decode(text, type=Profile, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        read_json(path)  # which names the line, if the fault is in the syntax
        raise InputError(f"{path} is not a roofcast profile: {error}.") from error
    if problem := device_problem(profile.device):
        raise InputError(f"{path}: {problem}")
    for number, measurement in enumerate(profile.measurements, start=1):
        if problem := measurement_problem(measurement):
            raise InputError(f"{path}, measurement {number}: {problem}")
    profile.created = _with_time_zone(profile.created)
    return profile


@checked
def save_profile(profile: Profile, path: FilePath) -> None:
    """Write atomically, with one measurement to a line so that two profiles can be compared with `diff`."""

    def entry(key: str, value: object) -> bytes:
        encoded = msgspec.json.encode(value)
        if isinstance(value, list) and value:
            encoded = b"[\n" + b",\n".join(map(msgspec.json.encode, value)) + b"\n]"
        return b'"%s": %s' % (key.encode(), encoded)

    entries = [entry(key, value) for key, value in msgspec.structs.asdict(profile).items()]
    write_atomic(Path(path), b"{\n" + b",\n".join(entries) + b"\n}\n")


def store_folder() -> Path:
    return home() / "profiles"


def new_profile_path(device: Device) -> Path:
    """A name in the store that no other probe will pick, even one started in the same second on another host."""
    card = device.gpu_id or ("cpu" if device.kind == "cpu" else slug(device.name)[:60] or "gpu")
    return store_folder() / f"{card}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}.json"


def stored_profiles() -> list[Stored]:
    """Every stored profile, newest first, and then the files that are damaged."""
    return sorted(search_store(lambda device: True), key=lambda stored: stored.profile is None)


def search_store(wanted: Callable[[Device], bool]) -> Iterator[Stored]:
    """The files too damaged to say what they are of, then the wanted profiles, newest first and read on demand."""
    found = []
    for path in sorted(store_folder().glob("*.json")):
        try:
            heading = msgspec.json.decode(read_text(path), type=_Heading, strict=False)
            if wanted(heading.device):
                found.append((_with_time_zone(heading.created), path.stat().st_mtime_ns, path))
        except (InputError, OSError, RecursionError, msgspec.DecodeError):
            yield _load_stored(path)
    yield from (_load_stored(path) for *_, path in sorted(found, reverse=True))


def shipped_ids() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


@cache
def shipped_profile(gpu_id: str) -> Profile | None:
    """The profile that ships for a card. It is shared, so leave it unchanged. The tests check its values."""
    path = _SHIPPED / f"{gpu_id}.json"
    return msgspec.json.decode(path.read_bytes(), type=Profile) if gpu_id in shipped_ids() else None


def _with_time_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _load_stored(path: Path) -> Stored:
    try:
        return Stored(path, load_profile(path))
    except InputError as error:
        return Stored(path, problem=str(error))
