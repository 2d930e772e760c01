"""The `roofcast` command: its subcommands, and the one place where an error becomes a line and an exit code."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import click

from ..catalog.errors import InputError, RoofcastError, did_you_mean
from ..catalog.files import noting_inputs
from .terminal import INTERRUPTED, PIPE_CLOSED, note

# In the order of --help. Each is a function in the module of its name, which is imported only when it is needed.
COMMANDS = (
    "probe",
    "tune",
    "selftest",
    "calibrate",
    "show",
    "list",
    "model",
    "fits",
    "step",
    "plan",
    "simulate",
    "traffic",
    "compare",
    "check",
    "validate",
    "bench",
)
_MODULES = {"list": "listing"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command:
        if name not in COMMANDS:
            raise InputError(f"No such command {name!r}.{did_you_mean(name, COMMANDS)} `roofcast --help` lists them.")
        module = _MODULES.get(name, name)
        command: click.Command = getattr(import_module(f".commands.{module}", __package__), module)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120})
@click.version_option(package_name="roofcast", message="roofcast %(version)s", help="Print the version.")
@click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
def app() -> None:
    """Measure a GPU, and forecast how an open-weight LLM will serve on it."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code: 0 done, 1 a true "no", 2 bad input or no device."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    given = list(sys.argv[1:] if arguments is None else arguments)
    words = [word for word in given if word != "--debug"]  # so that it may stand anywhere
    try:
        with noting_inputs(), app.make_context("roofcast", words or ["--help"]) as ctx:
            exit_code = int(app.invoke(ctx))
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on the way out
        return PIPE_CLOSED
    except click.exceptions.Exit as done:
        return done.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if "--debug" in given:
            raise
        note(_explain(error), "red")
        return error.exit_code if isinstance(error, RoofcastError) else InputError.exit_code


def _explain(error: Exception) -> str:
    match error:
        case RoofcastError():
            return str(error)
        case click.ClickException():
            return " ".join(error.format_message().split())
        case click.Abort():
            return "Stopped."
    return f"Unexpected {type(error).__name__}: {error}. Add --debug for the traceback."
