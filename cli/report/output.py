"""The `-o` and `--chart` options: a report as a page, or its charts as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ...catalog.errors import InputError
from ...catalog.files import check_writable, refuse_an_input, write_atomic
from ...roofline.api import Choice, File
from ..terminal import note
from ..waiting import working

if TYPE_CHECKING:
    from .document import Chart, Report

PAGES = (".html", ".htm")
PICTURES = (".png", ".svg")
CHARTS = ("roofline", "bandwidth", "matmul", "attention", "burst", "latency", "step", "memory", "load", "frontier")

_NEEDS_A_MODEL = "it needs a model that the card can serve"
_NEEDS = {
    "load": "it needs several cards compared with --model and --rate",
    "latency": "it needs a model that the card can serve, and no batch job",
    "frontier": "it needs --optimize",
}

ReportFile = Annotated[Path | None, File("--output", "-o", help="Also write a report (.html) or a chart (.png, .svg).")]
ChartName = Annotated[
    str | None,
    Choice(
        "--chart",
        among=(*CHARTS, "all"),
        metavar="NAME",
        help=f"The chart that -o FILE.png or FILE.svg holds: {', '.join(CHARTS)}. `all` writes each to its own file.",
    ),
]


PageFile = Annotated[Path | None, File("--output", "-o", help="Also write a page (.html).")]


def check_page(path: Path | None, also: Sequence[str] = ()) -> None:
    if path and path.suffix.casefold() not in (*PAGES, *also):
        raise InputError(f"Cannot tell what to write in {path}: end its name with {' or '.join([PAGES[0], *also])}.")
    check_output(path, None, also)


def check_output(path: Path | None, chart: str | None, also: Sequence[str] = ()) -> None:
    """Raises InputError for a bad `-o` or `--chart`, before any time is spent on the answer."""
    suffix, known = path.suffix.casefold() if path else "", (PAGES[0], *PICTURES, *also)
    if path and suffix not in (*known, *PAGES):
        raise InputError(f"Cannot tell what to write in {path}: end its name with one of {', '.join(known)}.")
    if chart and suffix not in PICTURES:
        raise InputError("--chart picks the chart for a picture: add -o FILE.png or -o FILE.svg.")
    if path:
        check_writable(path)


@working("Drawing the report")
def write_report(path: Path, chart: str | None, report: "Report", charts: "Sequence[Chart]") -> None:
    from .drawing import draw
    from .page import render_page

    suffix, drawable = path.suffix.casefold(), {each.name: each for each in charts if each.plots}
    if suffix in PAGES:
        save(path, render_page(report, list(drawable.values())))
    elif chart == "all" and drawable:
        for name, each in drawable.items():
            save(path.with_stem(f"{path.stem}-{name}"), draw(each.plots, suffix[1:], each.title))
    elif (name := chart or CHARTS[0]) in drawable:
        save(path, draw(drawable[name].plots, suffix[1:], drawable[name].title))
    else:
        is_empty = any(each.name == name for each in charts)
        cause = "this report has no timings for it" if is_empty else _NEEDS.get(name, _NEEDS_A_MODEL)
        raise InputError(f"There is no {name} chart: {cause}. Available charts: {', '.join(drawable) or 'none'}.")


def save(path: Path, content: str | bytes) -> None:
    refuse_an_input(path)
    write_atomic(path, content)
    note(f"Wrote {path}")
