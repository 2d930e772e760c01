"""Finds the columns of a request log that hold each role: input length, output length, time and so on."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...catalog.errors import InputError, did_you_mean
from ...catalog.files import read_data
from ...catalog.tables import column_key
from .timestamps import TimeKind, kind_of, moves_with_the_rows

Samples = Mapping[str, Sequence[Any]]  # some cells of each column

NONE = "none"  # as the column of a role, says that the log has none

_NAMES: dict[str, list[str]] = read_data("field_names.toml")["log"]["columns"]
_TIME_SUFFIXES = ("", "_s", "_sec", "_seconds", "_ms", "_us", "_ns", "_utc")
_MAY_BE_DURATIONS = ("time", "request_time", "requesttime")
_QUALIFIERS = frozenset(read_data("field_names.toml")["log"]["qualifiers"])
_OTHER_THINGS = frozenset({"user", "account", "org", "project", "key", "model", "session"})  # that have dates too
_OF_THE_REQUEST = re.compile(r"(request|response|body|metadata|attributes)_(id|model|cache_hit)$")
_ONLY_FOR_CHECKS = "thinking", "total", "model", "id", "gateway_hit"  # a note says so wherever they count
_MAY_BE_A_LIMIT = "contexttokens"


class LogColumns:
    def __init__(self, path: Path, chosen: Mapping[str, str], timed: bool) -> None:
        """`chosen` are the user's own names, by role."""
        for role in chosen.keys() - _NAMES.keys():
            raise InputError(f"A trace's columns are {', '.join(_NAMES)}, not {role!r}.")
        self._path, self._timed = path, timed
        self._chosen = {role: column_key(name) for role, name in chosen.items()}
        self._names = _NAMES | {"time": [name + suffix for name in _NAMES["time"] for suffix in _TIME_SUFFIXES]}
        self.found: dict[str, str] = {}
        self.unread_cache: str | None = None  # a column that seems to count cached tokens

    @property
    def spellings(self) -> list[str]:
        names = (name for names in self._names.values() for name in names)
        return [*self._chosen.values(), *(form for name in names for form in (name, _joined(name)))]

    @property
    def is_mooncake(self) -> bool:
        return (self.found.get("time"), self.found["input"]) == ("timestamp", "input_length")

    def __str__(self) -> str:
        shown = ((role, column) for role, column in self.found.items() if role not in _ONLY_FOR_CHECKS)
        return ", ".join(f"{role.replace('_', ' ')} = {column}" for role, column in shown)

    def assign(self, samples: Samples) -> dict[str, str]:
        """The column of each role that has one."""
        self.found = {}
        for role in [role for role in _NAMES if role not in ("time", "date")]:
            if column := self._named(role, samples):
                self.found[role] = column
            elif role in ("input", "output"):
                raise self._missing_column(role, self._names[role][0], samples)
        if "cached" not in self.found.keys() | self._chosen.keys():
            unread = (name for name in samples if name not in self.found.values())
            self.unread_cache = next((name for name in unread if "cache" in name and "token" in name), None)
        if self._timed and (time := self._named("time", samples) if "time" in self._chosen else self._time(samples)):
            self.found["time"] = time
            if kind_of(samples[time]) is TimeKind.CLOCK and (date := self._date(samples)):
                self.found["date"] = date
        return self.found

    def _named(self, role: str, samples: Samples) -> str | None:
        """The column that has one of the role's names, either alone or after a prefix such as `usage.`."""
        if (chosen := self._chosen.get(role)) == NONE and NONE not in samples:
            return None
        names = [chosen] if chosen else self._names[role]
        exact = _exactly(names, samples)
        if exact and (chosen or _joined(exact[0]) != _MAY_BE_A_LIMIT):
            return exact[0]
        barred = frozenset() if chosen or role.startswith(("cache", "thinking")) else _QUALIFIERS
        prefixed = exact[:1] + _after_a_prefix(names, samples, barred)
        if role == "requests" and not chosen:  # `retry_count` is no count of requests
            prefixed = _after_a_prefix(names[:3], samples, _QUALIFIERS)
        if role in ("id", "model", "gateway_hit") and not chosen:  # `user_id` and `draft_model` are other things
            prefixed = [name for name in _after_a_prefix(names, samples, _QUALIFIERS) if _OF_THE_REQUEST.search(name)]
        if role in ("input", "output") and len({tuple(samples[column]) for column in prefixed}) > 1:
            raise InputError(
                f"{self._path}: the {role} length could be {' or '.join(prefixed)}. Say which with --trace-columns"
                f" {role}=NAME."
            )
        if chosen and not prefixed:
            raise self._missing_column(role, chosen, samples)
        return next(iter(prefixed), None)

    def _time(self, samples: Samples) -> str | None:
        """The best of the columns that are named like a time, by what they hold."""
        names, kinds, doubtful = self._names["time"], {}, None
        for column in _exactly(names, samples):
            kinds[column] = kind = kind_of(samples[column])
            may_be_a_duration = column.startswith(_MAY_BE_DURATIONS) and not column.startswith("timestamp")
            if kind is TimeKind.NUMBER and may_be_a_duration and not moves_with_the_rows(samples[column]):
                doubtful = column
                del kinds[column]
        for column in _after_a_prefix(names, samples, _QUALIFIERS | _OTHER_THINGS):
            if kind_of(samples[column]) is TimeKind.MOMENT and all(kind >= TimeKind.DAY for kind in kinds.values()):
                kinds[column] = TimeKind.MOMENT
        if doubtful and not kinds:
            raise InputError(
                f"{self._path}: {doubtful} does not rise with the rows, so it may be a latency. Say with"
                f" --trace-columns time={doubtful} that it is the time of arrival, or give time={NONE} and --rate."
            )
        return min(kinds, key=kinds.__getitem__, default=None)

    def _date(self, samples: Samples) -> str | None:
        if "date" in self._chosen:
            return self._named("date", samples)
        names = self._names["date"]
        named = _exactly(names, samples) + _after_a_prefix(names, samples, _QUALIFIERS)
        return next((column for column in named if kind_of(samples[column]) is TimeKind.DAY), None)

    def _missing_column(self, role: str, name: str, samples: Samples) -> InputError:
        hint = did_you_mean(name, set(samples) - set(self.found.values())) if role in self._chosen else ""
        return InputError(
            f"{self._path} has no {role} column among {', '.join(samples)[:200]}.{hint}"
            " Name them with --trace-columns input=NAME,output=NAME,time=NAME."
        )


def _joined(name: str) -> str:
    """The name without underscores, so that `PromptTokens` matches `prompt_tokens`."""
    return name.replace("_", "")


def _exactly(names: Sequence[str], columns: Samples) -> list[str]:
    return [column for name in names for column in columns if _joined(column) == _joined(name)]


def _after_a_prefix(names: Sequence[str], columns: Samples, barred: frozenset[str]) -> list[str]:
    endings = {}
    for column in columns:
        words = column.split("_")
        endings[column] = {"".join(words[cut:]) for cut in range(1, len(words)) if barred.isdisjoint(words[:cut])}
    return list(dict.fromkeys(column for name in names for column in columns if _joined(name) in endings[column]))
