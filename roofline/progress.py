"""Lets a long computation say what it is doing, to whoever cares to show it."""

from collections.abc import Callable
from contextvars import ContextVar

progress_listener: ContextVar[Callable[[str], None]] = ContextVar("progress_listener", default=lambda _: None)


def report_progress(doing: str) -> None:
    progress_listener.get()(doing)
