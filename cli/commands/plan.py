"""`roofcast plan`: how a model would serve on a card."""

from pathlib import Path
from typing import Annotated, Any

from ...catalog.errors import InfeasibleError
from ...catalog.files import is_file
from ...roofline.api import OPTIONS, Job, Plan, Text, solve
from ..options.cases import Answer, question
from ..options.command import Positional
from ..options.common import GPU_HELP, MODEL_HELP
from ..report.output import ChartName, ReportFile, check_output, write_report
from ..terminal import figure, gib


def _cards(text: str) -> list[str]:
    return [text] if "," not in text or is_file(Path(text)) else [name.strip() for name in text.split(",")]


Gpus = Annotated[
    list[str] | None,
    Text(
        "--gpu",
        metavar="GPU",
        parse=_cards,
        help=f"{GPU_HELP} Separate several with commas to pick the best. By default, the GPU probed last.",
    ),
]


@question(OPTIONS)
def plan(
    model: Annotated[str | None, Positional(metavar="MODEL", help=MODEL_HELP)] = None,
    gpu: Gpus = None,
    report: ReportFile = None,
    chart: ChartName = None,
    **options: Any,
) -> Answer:
    """Forecast memory, latency and throughput, and size a fleet.

    With --rate or a latency target, it finds how many GPUs are needed, and with a price, what they cost. With
    --replicas and a target but no load, it finds the highest rate. It also prints the command that launches the server.
    """
    check_output(report, chart)
    job = Job.of(model, **options | ({"sweep": True} if report else {}))
    solution = solve(job, gpu)
    if report:
        from ..report.reports import plan_report

        write_report(report, chart, *plan_report(job, solution))
    result = solution.plan
    headline = {
        "GPUs": f"{result.fleet.gpus:,}",
        **({"Highest rate": figure(result.fleet.max_rate)} if result.fleet.max_rate else {}),
        "KV pool": gib(result.memory.kv_pool_bytes),
        "TTFT ms": figure(result.ttft_ms.mean),
        "TPOT ms": figure(result.tpot_ms.mean),
        "Tokens/s": figure(result.output_tok_s.mean),
        **({"Hours": figure(result.batch.hours)} if result.batch else {}),
        **({"Cost an hour": figure(result.cost.per_hour)} if result.cost else {}),
        "Source": result.calibration.source,
        **({"Requests queue for": f"the {result.limit}"} if result.limit in ("KV pool", "sequence limit") else {}),
        **({"Fails": "; ".join(result.problems)} if result.problems else {}),
    }
    exit_code = InfeasibleError.exit_code if result.problems else 0
    return Answer(result, lambda: _show(result), headline, result.warnings, exit_code)


def _show(result: Plan) -> None:
    from ..report.plan_view import show_plan

    show_plan(result)
