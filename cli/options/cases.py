"""Commands that answer a question: in words, as JSON, or once for each row of a `--cases` table."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ...catalog.errors import InputError, RoofcastError, did_you_mean
from ...catalog.files import MIB, is_file
from ...catalog.tables import Row, column_key, open_table
from ..terminal import note, print_json, print_table, warn
from .common import Json

MOST_CASES = 10_000
_MAY_NAME_FILES = ("model", "gpu", "trace", "workload")  # relative to the table, if not to the working folder
_GIVEN = "roofcast.given"
_NUMERIC_METAVARS = {"N": Row.integer, "X": Row.number}
_MAYBE_NUMERIC_METAVARS = ("TIME", "PRICE")  # which may instead have a unit, or be a list

Cases = Annotated[
    Path | None,
    typer.Option("--cases", metavar="FILE", help="Answer each row of a CSV that has a column for each option."),
]


@dataclass(frozen=True)
class Answer:
    data: object  # what --json prints
    show: Callable[[], None]
    headline: Mapping[str, str] = field(default_factory=dict)  # its cells in the table of cases
    exit_code: int = 0


class Question(TyperCommand):
    """A command whose function returns an `Answer`. It gains `--json` and `--cases`."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._by_column = {column_key(name): param for param in self.params for name in (param.name or "", *param.opts)}
        self.params += _shared_options()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, extra, _ = self.make_parser(ctx).parse_args(list(args))
        if "cases" not in given or "help" in given or extra:
            return super().parse_args(ctx, args)
        if "report" in given:
            raise InputError("-o writes the report of one question, so it does not go with --cases.")
        # A required option may come from the table, so the checks wait for each row.
        ctx.params = {"cases": Path(given.pop("cases")), "as_json": given.pop("as_json", False)}
        ctx.meta[_GIVEN] = {name: value for name, value in given.items() if value is not None}
        return []

    def invoke(self, ctx: Any) -> None:
        if ctx.params["cases"]:
            self._answer_cases(ctx.params["cases"], ctx.meta[_GIVEN], ctx.params["as_json"])
            return
        as_json = ctx.params["as_json"]
        answer = self._answer(ctx)
        if as_json:
            print_json(answer.data)
        else:
            answer.show()
        raise typer.Exit(answer.exit_code)

    def _answer(self, ctx: Any) -> Answer:
        del ctx.params["cases"], ctx.params["as_json"]
        answer: Answer = super().invoke(ctx)
        return answer

    def _answer_cases(self, path: Path, given: dict[str, Any], as_json: bool) -> None:
        columns, rows = self._read_cases(path)
        outcomes = [self._outcome(path, row, columns, given) for row in rows]
        if as_json:
            print_json([outcome.data if isinstance(outcome, Answer) else {"error": outcome} for outcome in outcomes])
        else:
            _print_outcomes(columns, rows, outcomes)
        if failed := sum(isinstance(outcome, str) for outcome in outcomes):
            note(f"{failed} of {len(rows)} cases have no answer.")

    def _read_cases(self, path: Path) -> tuple[list[str], list[Row]]:
        with open_table(path, self._by_column, limit=16 * MIB) as table:
            columns = [column for column in table.columns if column in self._by_column]
            rows = list(table)
        if not columns:
            raise InputError(f"{path} has no header of option names, such as `model`.")
        if not 0 < len(rows) <= MOST_CASES:
            raise InputError(f"{path} has {len(rows):,} cases, but must have from 1 to {MOST_CASES:,}.")
        for column in table.columns:
            if column not in columns:
                hint = did_you_mean(column, self._by_column)
                warn(f"Column {column!r} is no option of `{self.name}`, and is ignored.{hint}")
        return columns, rows

    def _outcome(self, path: Path, row: Row, columns: list[str], given: dict[str, Any]) -> Answer | str:
        """Each row goes through the command line's own parser, with the command line as its defaults."""
        try:
            cells = dict(self._cell(path, row, column) for column in columns if row.text(column))
            return self._answer(self.make_context(self.name, [], default_map=given | cells))
        except RoofcastError as error:
            return str(error)
        except typer.TyperException as error:
            return error.format_message()

    def _cell(self, path: Path, row: Row, column: str) -> tuple[str | None, object]:
        param = self._by_column[column]
        text = row.text(column)
        if read := _NUMERIC_METAVARS.get(param.metavar or ""):
            return param.name, read(row, column)
        if param.metavar in _MAYBE_NUMERIC_METAVARS:
            with suppress(InputError):
                text = f"{row.number(column):f}"
        if param.name in _MAY_NAME_FILES and not _names_a_file(Path(text)) and _names_a_file(path.parent / text):
            text = str(path.parent / text)
        return param.name, [text] if param.multiple else text


def _names_a_file(path: Path) -> bool:
    return is_file(path) or is_file(path / "config.json")


def _shared_options() -> list[Any]:
    def declared(cases: Cases = None, as_json: Json = False) -> None:
        """Typer builds options only from a function's signature."""

    holder = typer.Typer(add_completion=False)
    holder.command()(declared)
    return typer.main.get_command(holder).params


def _print_outcomes(columns: list[str], rows: list[Row], outcomes: list[Answer | str]) -> None:
    cells = [outcome.headline if isinstance(outcome, Answer) else {"Error": outcome} for outcome in outcomes]
    results = sorted(dict.fromkeys(name for row in cells for name in row), key=lambda name: name == "Error")
    lines = [
        [*map(row.text, columns), *(found.get(name, "") for name in results)]
        for row, found in zip(rows, cells, strict=True)
    ]
    print_table("", [*columns, *results], lines, left=len(columns))
