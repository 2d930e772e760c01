"""The `roofcast` command: its subcommands, and the one place where an error becomes a line and an exit code."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ..catalog.errors import InputError, RoofcastError
from .commands.calibrate import calibrate
from .commands.check import check
from .commands.compare import compare
from .commands.listing import list_known
from .commands.model import model
from .commands.plan import plan
from .commands.probe import probe
from .commands.selftest import selftest
from .commands.show import show
from .commands.step import step
from .commands.tune import tune
from .commands.validate import validate
from .options.cases import Question
from .terminal import note, say

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)

# One line a command, in the order of --help. Each module leaves its heavy imports until it runs.
app.command()(probe)
app.command()(tune)
app.command()(selftest)
app.command()(calibrate)
app.command()(show)
app.command("list")(list_known)
app.command(cls=Question)(model)
app.command(cls=Question)(step)
app.command(cls=Question)(plan)
app.command()(compare)
app.command()(check)
app.command()(validate)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"roofcast {version('roofcast')}")
        raise typer.Exit


@app.callback()
def _roofcast(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Measure a GPU, and forecast how an open-weight LLM will serve on it."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code: 0 done, 1 a true "no", 2 bad input or no device."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    given = list(sys.argv[1:] if arguments is None else arguments)
    words = [word for word in given if word != "--debug"]  # so that it may stand anywhere
    try:
        return int(app(words or ["--help"], prog_name="roofcast", standalone_mode=False) or 0)
    except Exception as error:
        if "--debug" in given:
            raise
        message, exit_code = _explain(error)
        note(message, "red")
        return exit_code


def _explain(error: Exception) -> tuple[str, int]:
    match error:
        case RoofcastError():
            return str(error), error.exit_code
        case typer.TyperException():
            return " ".join(error.format_message().split()), InputError.exit_code
        case typer.Abort():
            return "Stopped.", InputError.exit_code
    return f"Unexpected {type(error).__name__}: {error}. Add --debug for the traceback.", InputError.exit_code
