"""Lets a long computation say what it is doing, to whoever cares to show it."""

from collections.abc import Callable
from contextvars import ContextVar

progress_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress_listener", default=None)


def report_progress(doing: str) -> None:
    if listener := progress_listener.get():
        listener(doing)
