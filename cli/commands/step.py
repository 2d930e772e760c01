"""`roofcast step`: one forward pass, operation by operation."""

from collections import defaultdict
from typing import Annotated, Any

import msgspec

from ...catalog.models import load_model
from ...roofline.calibration import Calibration, calibrate
from ...roofline.profiles.datasheet import ideal_seconds, ideal_times
from ...roofline.step.stepper import Batch, Chunk, Cost, Stepper
from ..options.cases import Answer
from ..options.common import ExpertParallel, GpuName, KvDtype, ModelName, Pp, Spec, Tp, Weights, choice, count
from ..terminal import duration, figure, gib, percent, print_table, say, warn

MOST_SEQUENCES = 65_536
MOST_TOKENS = 2**24


def step(
    model: ModelName,
    gpu: GpuName,
    phase: Annotated[str, choice("--phase", among=("decode", "prefill"), help="Which kind of pass.")] = "decode",
    batch: Annotated[int, count("--batch", help="Sequences in the pass.", most=MOST_SEQUENCES)] = 1,
    context: Annotated[int, count("--context", help="Tokens cached, or in each prompt.", most=MOST_TOKENS)] = 1024,
    spec: Spec = False,
    tp: Tp = None,
    pp: Pp = None,
    expert_parallel: ExpertParallel = False,
    weights: Weights = None,
    kv_dtype: KvDtype = None,
) -> Answer:
    """Time one forward pass, operation by operation, with no engine overhead."""
    calibration = calibrate(gpu, spec)
    stepper = Stepper(load_model(model, weights), calibration, tp or 1, pp or 1, expert_parallel, kv_dtype)
    work = Batch(batch, context) if phase == "decode" else Batch(chunks=(Chunk(context, count=batch),))
    costs = stepper.breakdown(work)
    seconds = sum(cost.seconds for cost in costs)
    data = {
        "model": stepper.model.name,
        "gpu": calibration.gpu.id,
        "phase": phase,
        "batch": batch,
        "context": context,
        "tp": stepper.tp,
        "pp": len(stepper.stages),
        "weights": stepper.model.weights,
        "kv_dtype": stepper.kv_dtype,
        "step_ms": seconds * 1e3,
        "spec_ms": sum(cost.count * ideal_seconds(cost.op, calibration.gpu) for cost in costs) * 1e3,
        "tokens_per_s": work.tokens / seconds,
        "joules": stepper.joules(work),
        "estimated": stepper.model.estimated is not None,
        "calibration": {"source": calibration.source, "description": calibration.description},
        "ops": [_describe(cost, stepper) for cost in costs],
        "warnings": [*calibration.warnings, *stepper.caveats(work), *_doubts(stepper, batch, context)],
    }
    headline = {"Step": duration(seconds), "Tokens/s": figure(work.tokens / seconds), "Source": calibration.source}
    return Answer(data, lambda: _show(data, calibration), headline)


def _describe(cost: Cost, stepper: Stepper) -> dict[str, Any]:
    memory, compute = ideal_times(cost.op, stepper.calibration.gpu)
    return {
        "name": cost.name,
        **msgspec.to_builtins(cost.op),
        "count": cost.count,
        "ms": cost.seconds * 1e3,
        "spec_ms": cost.count * max(memory, compute) * 1e3,
        "flops": cost.count * cost.op.flops,
        "traffic_bytes": cost.count * cost.op.traffic,
        "bound": "link" if cost.op.name == "all_reduce" else "memory" if memory >= compute else "compute",
        "source": cost.source,
    }


def _doubts(stepper: Stepper, batch: int, context: int) -> list[str]:
    model = stepper.model
    doubts = [f"The architecture is estimated: {model.estimated}"] if model.estimated else []
    if model.max_context and context > model.max_context:
        doubts.append(f"{context:,} tokens is beyond the trained length, {model.max_context:,}.")
    needed = max(
        stage.weight_bytes
        + batch * sum(n * (layer.kv_bytes(context, stepper.kv_dtype) + layer.state_bytes) for layer, n in stage.kinds)
        for stage in stepper.stages
    )
    if needed > (memory := stepper.calibration.gpu.memory_bytes):
        doubts.append(f"This does not fit: weights and cache need {gib(needed)} on a GPU that has {gib(memory)}.")
    return doubts


def _show(data: dict[str, Any], calibration: Calibration) -> None:
    by_name = defaultdict(list)
    for op in data["ops"]:
        by_name[op["name"]].append(op)
    layout = "".join(f", {name.upper()} {data[name]}" for name in ("tp", "pp") if data[name] > 1)
    say(f"{data['model']} ({data['weights']} weights, {data['kv_dtype']} KV) on {calibration.gpu.name}{layout}", "bold")
    say(f"Calibration: {calibration.description}\n")
    rows = [_row(name, ops, data["step_ms"]) for name, ops in by_name.items()]
    print_table("", ["Operation", "Bound", "Source", "Calls", "At peak", "Time", "Share"], rows, left=3)
    at_peak = f" ({duration(data['spec_ms'] / 1e3)} at {calibration.datasheet().description})"
    ceiling = "" if calibration.spec else at_peak
    say(
        f"{data['phase'].capitalize()} of {data['batch']:,} × {data['context']:,} tokens: "
        f"{duration(data['step_ms'] / 1e3)}{ceiling}, {figure(data['tokens_per_s'])} tokens/s",
        "bold",
    )
    for warning in data["warnings"]:
        warn(warning)


def _row(name: str, ops: list[dict[str, Any]], step_ms: float) -> list[str]:
    calls, spec_ms, ms = (sum(op[key] for op in ops) for key in ("count", "spec_ms", "ms"))
    longest = max(ops, key=lambda op: op["ms"])
    times = duration(spec_ms / 1e3), duration(ms / 1e3)
    return [name, longest["bound"], longest["source"], f"{calls:,}", *times, percent(ms / step_ms)]
