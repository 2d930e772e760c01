import io
import threading

from rich.console import Console

from roofcast.cli import waiting
from roofcast.roofline.progress import report_progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.shown = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "Planning. Sizing [a] fleet" in text:
            self.shown.set()
        return super().write(text)


def at_a_terminal(monkeypatch, quiet_seconds):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(waiting, "console", lambda stderr: Console(file=terminal, _environ={"TERM": "xterm"}))
    monkeypatch.setattr(waiting, "QUIET_SECONDS", quiet_seconds)
    return terminal


def test_a_long_wait_shows_what_the_planner_is_doing(monkeypatch):
    terminal = at_a_terminal(monkeypatch, 0)
    with waiting.working("Planning"), waiting.working("A part of it"):
        report_progress("Sizing [a] fleet")
        assert terminal.shown.wait(60)


def test_a_short_wait_shows_nothing(monkeypatch):
    terminal = at_a_terminal(monkeypatch, 3600)
    with waiting.working("Planning"):
        report_progress("Sizing [a] fleet")
    assert terminal.getvalue() == ""
