"""The two ways a question goes unanswered. Each message is one line that names the cause and the fix."""

import difflib
from collections.abc import Iterable


class RoofcastError(Exception):
    exit_code: int


class InputError(RoofcastError):
    """Bad input, or no device."""

    exit_code = 2


class UnsupportedError(InputError):
    """Input that is invalid for one card, though it may suit another."""


class InfeasibleError(RoofcastError):
    """A true "no": the model does not fit, or the target cannot be met."""

    exit_code = 1


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause such as ` Did you mean 'l40s'?`, or nothing when no known name is close."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
