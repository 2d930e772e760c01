"""Shows at a terminal what a long computation is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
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


@contextmanager
def timed(seconds: float) -> Iterator[Callable[[str], None]]:
    """Shows a bar that fills in about `seconds`. It yields the function that says what is being done."""
    from rich.progress import BarColumn, Progress, Task, TextColumn, TimeElapsedColumn
    from rich.progress_bar import ProgressBar

    class Clock(BarColumn):
        def render(self, task: Task) -> ProgressBar:
            return ProgressBar(seconds, min(time.monotonic() - began, 0.99 * seconds), width=40)

    began, out = time.monotonic(), console(stderr=True)
    columns = Clock(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=out, transient=True, refresh_per_second=2, disable=not out.is_terminal) as bar:
        task = bar.add_task("")
        yield lambda doing: bar.update(task, description=plain(doing).plain)
