"""Following a long job on a device: its progress, and stopping it cleanly."""

import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from ...probes.harness import progress
from ..terminal import console, note

Result = TypeVar("Result")

_PIPED_UPDATES = 5


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that a job which a scheduler or torchrun ends still saves its results."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def follow(steps: Generator[progress.Progress, None, Result], heading: str, speaks: bool = True) -> Result:
    """Runs `steps` and returns its result. Progress shows as a bar on a terminal, or as a few plain lines in a log."""
    err = console(stderr=True)
    columns = TextColumn("{task.description:<34}"), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn(), "left"
    # Drawn between measurements, never during one.
    bar = Progress(*columns, console=err, auto_refresh=False, transient=True, disable=not (speaks and err.is_terminal))
    if speaks:
        note(heading)
    with closing(steps), bar:
        task, announced = bar.add_task("", total=1), 0
        while True:
            try:
                step = next(steps)
            except StopIteration as end:
                result: Result = end.value
                return result
            if speaks and step.notice:
                note(step.notice)
            if step.share_done < bar.tasks[0].completed:  # a new stage
                bar.reset(task)
            bar.update(task, description=step.doing, completed=step.share_done, refresh=True)
            before, announced = announced, int(step.share_done * _PIPED_UPDATES)
            if speaks and not err.is_terminal and announced > before:
                note(f"{step.share_done:.0%} done, about {bar.tasks[0].time_remaining or 0:.0f} s left: {step.doing}")
