"""`roofcast step`: one forward pass, operation by operation."""

from collections import defaultdict
from typing import Annotated, Any, get_args

from ...roofline.api import OPTIONS, Calibration, Choice, Count, Phase, Setup, Text, calibrate, time_step
from ..options.cases import Answer, question
from ..options.command import among
from ..options.common import GPU_HELP, ModelName
from ..terminal import duration, figure, percent, print_table, say

MOST_SEQUENCES = 65_536
MOST_TOKENS = 2**24
_AS_IN_A_PLAN = (
    *("spec", "tp", "pp", "expert_parallel", "dp_attention"),
    *("weights", "kv_dtype", "link", "ecc", "network_gbps"),
)


@question(among(OPTIONS, *_AS_IN_A_PLAN))
def step(
    model: ModelName,
    gpu: Annotated[str, Text("--gpu", metavar="GPU", help=GPU_HELP)],
    phase: Annotated[
        Phase, Choice("--phase", among=get_args(Phase), help="The kind of pass; decode by default.")
    ] = "decode",
    batch: Annotated[int, Count("--batch", help="Sequences in the pass; 1 by default.", most=MOST_SEQUENCES)] = 1,
    context: Annotated[
        int,
        Count(
            "--context",
            help="Tokens per sequence: cached for decode, or the prompt for prefill; 1,024 by default.",
            most=MOST_TOKENS,
        ),
    ] = 1024,
    spec: bool = False,
    **options: Any,
) -> Answer:
    """Forecast one forward pass, operation by operation.

    The times are the GPU's alone, with no engine overhead.
    """
    calibration = calibrate(gpu, spec)
    data = time_step(model, calibration, phase, batch, context, Setup(**options))
    headline = {
        "Step": duration(data["step_ms"] / 1e3),
        "Tokens/s": figure(data["tokens_per_s"]),
        "Source": data["calibration"]["source"],
    }
    return Answer(data, lambda: _show(data, calibration), headline, data["warnings"])


def _show(data: dict[str, Any], calibration: Calibration) -> None:
    by_name = defaultdict(list)
    for op in data["ops"]:
        by_name[op["name"]].append(op)
    layout = "".join(f", {name.upper()} {data[name]}" for name in ("tp", "pp") if data[name] > 1)
    say(f"{data['model']} ({data['weights']} weights, {data['kv_dtype']} KV) on {calibration.gpu.name}{layout}", "bold")
    say(f"Calibration: {data['calibration']['description']}\n")
    rows = [_row(name, ops, data["step_ms"]) for name, ops in by_name.items()]
    print_table(
        "", ["Operation", "Bound by", "Timings", "Calls", "At datasheet peak", "Forecast", "Share"], rows, left=3
    )
    at_peak = f" ({duration(data['spec_ms'] / 1e3)} at {calibration.datasheet().description})"
    ceiling = "" if calibration.spec else at_peak
    say(
        f"{data['phase'].capitalize()} of {data['batch']:,} × {data['context']:,} tokens: "
        f"{duration(data['step_ms'] / 1e3)}{ceiling}, {figure(data['tokens_per_s'])} tokens/s",
        "bold",
    )


def _row(name: str, ops: list[dict[str, Any]], step_ms: float) -> list[str]:
    calls, spec_ms, ms = (sum(op[key] for op in ops) for key in ("count", "spec_ms", "ms"))
    longest = max(ops, key=lambda op: op["ms"])
    times = duration(spec_ms / 1e3), duration(ms / 1e3)
    return [name, longest["bound"], longest["source"], f"{calls:,}", *times, percent(ms / step_ms)]
