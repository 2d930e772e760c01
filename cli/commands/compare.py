"""`roofcast compare`: cards side by side, and with a model, which of them serves it best."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...catalog.errors import InfeasibleError, InputError, did_you_mean
from ...catalog.files import is_file
from ...catalog.gpus import lookup_gpu, slug
from ...roofline.cards.card import Card
from ..options.common import GPU_HELP, Json
from ..options.job import Price, parse_prices
from ..report.output import ChartName, check_output, save, write_report
from ..terminal import warn
from .plan import job_from, plan

if TYPE_CHECKING:
    from ...roofline.planning.across_cards import Contender

MOST_CARDS = 16
MOST_OF_A_CARD = 1024
_SO_MANY = re.compile(r"(\d{1,9})\s*[x×]\s*(.+)", re.IGNORECASE)
_TEXT_FILES = (".md", ".csv", ".json")
_ONLY_FOR_PLAN = ("gpu", "spec", "sweep", "replicas", "api_output", "api_input")

Gpus = Annotated[
    list[str], typer.Argument(metavar="GPU...", help=f"{GPU_HELP} With --model, 2xl40s means exactly two.")
]
Baseline = Annotated[
    str | None, typer.Option("--baseline", metavar="GPU", help="The card that ratios refer to; the first by default.")
]
Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Also plan this model on each card.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV: a row for each figure and card.")]
Markdown = Annotated[bool, typer.Option("--markdown", "--md", help="Print Markdown.")]
ReportFile = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Also write .html, .png, .svg, .md, .csv or .json."),
]


def _with_options_of_plan(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from a signature, so this spells out the command's `**workload` as `plan` has it."""
    *own, _ = inspect.signature(command).parameters.values()
    taken = {*_ONLY_FOR_PLAN, *(option.name for option in own)}
    shared = [option for name, option in inspect.signature(plan).parameters.items() if name not in taken]
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    return command


@_with_options_of_plan
def compare(
    gpus: Gpus,
    baseline: Baseline = None,
    price: Price = None,
    as_json: Json = False,
    as_csv: Csv = False,
    as_markdown: Markdown = False,
    report: ReportFile = None,
    chart: ChartName = None,
    model: Model = None,
    **workload: Any,
) -> None:
    """Put cards side by side; with --model and a workload, say which serves it best."""
    from ...roofline.cards.compare import compare as compare_cards
    from ..report import records, reports, text

    printed = [suffix for suffix, asked in zip(_TEXT_FILES, (as_markdown, as_csv, as_json), strict=True) if asked]
    if len(printed) > 1:
        raise InputError("Choose one of --json, --csv and --markdown.")
    check_output(report, chart, also=_TEXT_FILES)
    contenders = _contenders(gpus, price)
    if report and any(_is_profile(report, name) for name in gpus):
        raise InputError(f"{report} is one of the profiles being compared. Name another file.")
    given = any(value is not None and value is not False for value in workload.values())
    if not model and (given or any(contender.count for contender in contenders)):
        raise InputError("A workload, an engine's set-up or a count such as 2xl40s needs a model: add --model.")
    prices = {contender.card.name: contender.price for contender in contenders}
    cards = list({contender.card.name: contender.card for contender in contenders}.values())
    comparison = compare_cards(cards, list(prices.values()), _baseline(baseline, gpus, contenders))
    job = job_from({**workload, "model": model}) if model else None
    charted = report is not None and report.suffix.casefold() not in _TEXT_FILES
    outcomes = [job.run_on(contender, sweep=charted) for contender in contenders] if job else []
    ranked = job.ranked(outcomes) if job else []
    document = reports.comparison_report(comparison, job, outcomes)
    formats: dict[str, Callable[[], str]] = {
        ".md": lambda: text.markdown(document),
        ".csv": lambda: records.as_csv(comparison, outcomes),
        ".json": lambda: records.as_json(document.answer, comparison, outcomes, ranked),
    }
    if report and charted:
        write_report(report, chart, document, reports.comparison_charts(cards, job, outcomes))
    elif report:
        save(report, formats[report.suffix.casefold()]())
    if printed:
        sys.stdout.write(formats[printed[0]]())
    else:
        text.print_report(document)
    for warning in document.warnings:
        warn(warning)
    raise typer.Exit(InfeasibleError.exit_code if job and not ranked else 0)


def _contenders(arguments: Sequence[str], price: str | None) -> "list[Contender]":
    from ...roofline.planning.across_cards import Contender
    from ...roofline.planning.goals import Prices

    if len(arguments) > MOST_CARDS:
        raise InputError(f"That is {len(arguments):,} cards, and a comparison holds at most {MOST_CARDS}.")
    counts, names = zip(*map(_count_and_name, arguments), strict=True)
    cards = _told_apart({name: Card.named(name) for name in names})
    prices = Prices(gpu_hour=parse_prices(price) if price else None).for_cards(len(arguments))
    return [Contender(cards[name], count, each) for name, count, each in zip(names, counts, prices, strict=True)]


def _count_and_name(argument: str) -> tuple[int | None, str]:
    if not (parts := _SO_MANY.fullmatch(argument)) or is_file(Path(argument)):
        return None, argument
    if not 0 < int(parts[1]) <= MOST_OF_A_CARD:
        raise InputError(f"{argument!r} must ask for 1 to {MOST_OF_A_CARD:,} cards.")
    return int(parts[1]), parts[2]


def _is_profile(path: Path, argument: str) -> bool:
    profile = Path(_count_and_name(argument)[1])
    return is_file(path) and is_file(profile) and path.samefile(profile)


def _told_apart(cards: dict[str, Card]) -> dict[str, Card]:
    """Two profiles of one kind of card are known by their files' names, or failing that by their paths."""
    kinds, stems = Counter(card.name for card in cards.values()), Counter(Path(given).stem for given in cards)
    for given, card in cards.items():
        if kinds[card.name] > 1:
            stem = Path(given).stem
            cards[given] = replace(card, name=f"{card.name} [{stem if stems[stem] == 1 else given}]")
    return cards


def _baseline(name: str | None, arguments: Sequence[str], contenders: "Sequence[Contender]") -> Card | None:
    if name is None:
        return None
    cards = [contender.card for contender in contenders]
    given = [_count_and_name(argument)[1] for argument in arguments]
    known = lookup_gpu(name)
    for spellings, wanted in (
        (given, name),
        (arguments, name),
        ([Path(each).stem for each in given], name),
        ([card.gpu.id for card in cards], known.id if known else slug(name)),
    ):
        if wanted in spellings:
            return cards[spellings.index(wanted)]
    raise InputError(f"--baseline {name!r} is not among the cards compared.{did_you_mean(name, given)}")
