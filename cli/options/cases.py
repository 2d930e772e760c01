"""Commands that answer a question: in words, as JSON, or once for each row of a `--cases` table."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ...catalog.errors import InputError, RoofcastError, did_you_mean
from ...catalog.files import MIB
from ...roofline.api import Amount, Count, File, Files, Flag, Option, report_progress
from ..terminal import note, print_json, print_table, to_json, warn
from ..waiting import working
from .command import Command, given

if TYPE_CHECKING:
    from ...catalog.tables import CsvRow

MOST_CASES = 10_000

# These, like any File option, may name a file relative to the table rather than to the working folder.
_MAY_NAME_FILES = ("model", "draft_model", "gpu", "prefill_gpu", "trace")
_OUTPUT_OPTIONS = {
    "cases": File("--cases", help="Run once for each row of a CSV file whose columns are named after options."),
    "as_json": Flag("--json", help="Print JSON."),
    "as_csv": Flag("--csv", help="With --cases, print CSV: each input row, followed by its results."),
}


class Answer(NamedTuple):
    data: object  # what --json prints
    show: Callable[[], None]
    headline: Mapping[str, str]  # its cells in the table of cases
    warnings: Sequence[str] = ()
    exit_code: int = 0


_Printer = Callable[[list[str], list["CsvRow"], list[Answer | str]], None]


class Question(Command):
    def invoke(self, ctx: click.Context) -> int:
        values = given(ctx)
        cases, as_json, as_csv = (values.pop(name, None) for name in _OUTPUT_OPTIONS)
        if as_csv and (as_json or not cases):
            raise InputError("--csv prints the answers to --cases FILE, in place of a table or --json.")
        if cases:
            self._answer_cases(ctx, cases, values, _print_json if as_json else _print_csv if as_csv else _print_table)
            return 0
        with working(f"Running {self.name}"):
            answer: Answer = self.call(ctx, values)
        if as_json:
            print_json(answer.data)
        else:
            answer.show()
            warn(*answer.warnings)
        return answer.exit_code

    def _answer_cases(self, ctx: click.Context, path: Path, defaults: dict[str, Any], print_all: "_Printer") -> None:
        if "report" in defaults:
            raise InputError("-o writes the report of one question, so it does not go with --cases.")
        columns, rows = self._read_cases(path)
        outcomes = []
        with working(f"Answering {len(rows):,} cases"):
            for number, row in enumerate(rows, start=1):
                report_progress(f"This is number {number:,}")
                outcomes.append(self._answer_case(ctx, path, defaults, columns, row))
        print_all(list(columns), rows, outcomes)
        if failed := sum(isinstance(outcome, str) for outcome in outcomes):
            note(f"{failed} of {len(rows)} cases have no answer.")
        if missed := sum(isinstance(outcome, Answer) and bool(outcome.exit_code) for outcome in outcomes):
            note(f"{missed} of {len(rows)} cases are overloaded or miss a target.")

    def _answer_case(
        self,
        ctx: click.Context,
        path: Path,
        defaults: dict[str, Any],
        columns: dict[str, click.Parameter],
        row: "CsvRow",
    ) -> Answer | str:
        """The row's answer, or the reason that it has none."""
        try:
            cells = {each.name: self._cell(ctx, path, row, key, each) for key, each in columns.items() if row.text(key)}
            answer: Answer = self.call(ctx, defaults | cells)
        except RoofcastError as error:
            return str(error)
        except click.ClickException as error:
            return error.format_message()
        return answer

    def _read_cases(self, path: Path) -> tuple[dict[str, click.Parameter], list["CsvRow"]]:
        from ...catalog.tables import column_key, open_table

        asked = (each for each in self.params if each.name not in _OUTPUT_OPTIONS)
        known = {column_key(name): each for each in asked for name in (each.name, *each.opts)}
        with open_table(path, known, limit=16 * MIB) as table:
            columns = {column: known[column] for column in table.columns if column in known}
            rows = list(table)
        if not columns:
            raise InputError(f"{path} has no header of option names, such as `model`.")
        if not 0 < len(rows) <= MOST_CASES:
            raise InputError(f"{path} has {len(rows):,} cases, but must have from 1 to {MOST_CASES:,}.")
        for column in table.columns:
            if column not in columns:
                warn(
                    f"Column {column!r} is not an option of `{self.name}`, and is ignored.{did_you_mean(column, known)}"
                )
        return columns, rows

    def _cell(self, ctx: click.Context, path: Path, row: "CsvRow", column: str, parameter: click.Parameter) -> object:
        """A cell's value, from its option's own parser. Numbers are first converted from the table's notation."""
        from ...catalog.tables import path_beside

        option, text = self.options[parameter.name], row.text(column)
        if isinstance(option, Files):
            return tuple(Path(path_beside(path, name)) for name in text.split())
        if option.metavar == "PRICE":  # for several cards, commas separate a list
            if "," not in (row.text("gpu") or ",".join(ctx.params.get("gpu") or ())):
                with suppress(InputError):
                    text = str(row.number(column))
        elif isinstance(option, Amount) and not text[-1].isalpha():  # 32k and 2s are the flag's to read
            text = str(row.integer(column) if isinstance(option, Count) else row.number(column))
        elif isinstance(option, File) or parameter.name in _MAY_NAME_FILES:
            text = path_beside(path, text)
        return parameter.type.convert(text, parameter, ctx)


def question(shared: Mapping[str, Option]) -> Callable[[Callable[..., Answer]], Question]:
    """A decorator that makes a command with the `shared` options, `--json`, `--cases` and `--csv`."""
    return lambda function: Question(function, {**shared, **_OUTPUT_OPTIONS})


def _print_json(_columns: list[str], _rows: list["CsvRow"], outcomes: list[Answer | str]) -> None:
    print_json([outcome.data if isinstance(outcome, Answer) else {"error": outcome} for outcome in outcomes])


def _print_csv(columns: list[str], rows: list["CsvRow"], outcomes: list[Answer | str]) -> None:
    """Prints each row's own cells, then its answer's JSON fields under dotted names."""
    from ...catalog.tables import to_csv

    answers = [
        dict(_scalars(json.loads(to_json(each.data)))) if isinstance(each, Answer) else {"error": each}
        for each in outcomes
    ]
    fields = dict.fromkeys(name for answer in answers for name in answer if name != "error")
    asked = [{column: text for column in columns if (text := row.text(column))} for row in rows]
    names = list(dict.fromkeys([*columns, *fields, "error"]))
    sys.stdout.write(to_csv(names, (answer | cells for answer, cells in zip(answers, asked, strict=True))))


def _scalars(record: dict[str, Any], above: str = "") -> Iterator[tuple[str, object]]:
    """A record's values under dotted names. Lists of strings are joined, and other lists left out."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{above}{key}.")
        elif not isinstance(value, list):
            yield above + key, value
        elif value and all(isinstance(each, str) for each in value):
            yield above + key, " ".join(value)


def _print_table(columns: list[str], rows: list["CsvRow"], outcomes: list[Answer | str]) -> None:
    cells = [outcome.headline if isinstance(outcome, Answer) else {"Error": outcome} for outcome in outcomes]
    results = sorted(dict.fromkeys(name for row in cells for name in row), key=lambda name: name == "Error")
    lines = [
        [*map(row.text, columns), *(found.get(name, "") for name in results)]
        for row, found in zip(rows, cells, strict=True)
    ]
    print_table("", [*columns, *results], lines, left=len(columns))
    warn(*(warning for each in outcomes if isinstance(each, Answer) for warning in each.warnings))
