"""Shows at a terminal what a long computation is doing."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..roofline.api import progress_listener
from .terminal import console, plain

QUIET_SECONDS = 1.0  # an answer that comes sooner is shown without any
_REFRESH_SECONDS = 0.1


@contextmanager
def working(task: str) -> Iterator[None]:
    """Once the block has run for a while, shows a spinner with `task` and what the planner last reported."""
    if not sys.stderr.isatty() or progress_listener.get():  # a listener means that there is a spinner already
        yield
        return
    done, doing = threading.Event(), [""]

    def show() -> None:
        if not done.wait(QUIET_SECONDS):
            with console(stderr=True).status(plain(task)) as status:
                while not done.wait(_REFRESH_SECONDS):
                    status.update(plain(f"{task}. {doing[-1]}"))

    listening, spinner = progress_listener.set(doing.append), threading.Thread(target=show, daemon=True)
    spinner.start()
    try:
        yield
    finally:
        done.set()
        spinner.join()
        progress_listener.reset(listening)
