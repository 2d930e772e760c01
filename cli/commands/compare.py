"""`roofcast compare`: cards side by side, and with a model, which of them serves it best."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from ...catalog.errors import InfeasibleError, InputError
from ...roofline import api
from ...roofline.api import OPTIONS, File, Flag, Text
from ..options.command import Positional, command
from ..options.common import GPU_HELP, Json
from ..report import records, reports, text
from ..report.output import ChartName, check_output, save, write_report
from ..terminal import warn
from ..waiting import working

_TEXT_FILES = (".md", ".csv", ".json")
_ONLY_FOR_PLAN = ("spec", "sweep", "replicas", "ranges")


@command({name: option for name, option in OPTIONS.items() if name not in _ONLY_FOR_PLAN})
def compare(
    gpus: Annotated[
        Sequence[str],
        Positional(
            metavar="GPU...",
            help=f"{GPU_HELP} With --model, 2xl40s fixes the fleet at two GPUs. A folder means its profiles.",
        ),
    ],
    baseline: Annotated[
        str | None,
        Text("--baseline", metavar="GPU", help="The card that ratios are relative to; the first by default."),
    ] = None,
    as_json: Json = False,
    as_csv: Annotated[bool, Flag("--csv", help="Print CSV: a row for each figure and card.")] = False,
    as_markdown: Annotated[bool, Flag("--markdown", "--md", help="Print Markdown.")] = False,
    report: Annotated[
        Path | None,
        File("--output", "-o", help="Also write the comparison to a .html, .png, .svg, .md, .csv or .json file."),
    ] = None,
    chart: ChartName = None,
    model: Annotated[str | None, Text("--model", metavar="MODEL", help="Also plan this model on each card.")] = None,
    **options: Any,
) -> int:
    """Compare GPUs, by themselves or at serving a model.

    With --model and a workload, it plans a fleet on each card and says which serves it best.
    """
    printed = [suffix for suffix, asked in zip(_TEXT_FILES, (as_markdown, as_csv, as_json), strict=True) if asked]
    if len(printed) > 1:
        raise InputError("Choose one of --json, --csv and --markdown.")
    check_output(report, chart, also=_TEXT_FILES)
    charted = report is not None and report.suffix.casefold() not in _TEXT_FILES
    serves = model or "serve_command" in options
    with working("Comparing the cards"):
        result = api.compare(
            gpus, model, baseline=baseline, **options, **({"sweep": True} if serves and charted else {})
        )
    document = reports.comparison_report(result)
    formats: dict[str, Callable[[], str]] = {
        ".md": lambda: text.markdown(document),
        ".csv": lambda: records.as_csv(result),
        ".json": lambda: records.as_json(document.sentence, result),
    }
    if report and charted:
        write_report(report, chart, document, reports.comparison_charts(result))
    elif report:
        save(report, formats[report.suffix.casefold()]())
    if printed:
        sys.stdout.write(formats[printed[0]]())
    else:
        text.print_report(document)
    warn(*document.warnings)
    return InfeasibleError.exit_code if serves and not result.ranked else 0
