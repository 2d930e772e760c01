"""Command lines in which every name stays one word."""

import shlex
from collections.abc import Mapping, Sequence

import msgspec

Flags = Mapping[str, object]  # True is a bare flag; None and False leave the flag out


def command_line(program: Sequence[str], flags: Flags) -> str:
    words = list(program)
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, f"{value:.4g}" if isinstance(value, float) else str(value)]
    return shlex.join(words)


def as_json(**settings: object) -> str | None:
    """A JSON object of the settings that are not None, or None if there are none."""
    given = {name: value for name, value in settings.items() if value is not None}
    return msgspec.json.encode(given).decode() if given else None


def as_argument(name: str) -> str:
    """The name as an argument that cannot be taken for a flag."""
    return f"./{name}" if name.startswith("-") else name


def beyond_one(count: int) -> int | None:
    return count if count > 1 else None
