"""One forward pass, operation by operation, with no engine overhead."""

from typing import Any, Literal

import msgspec

from ...catalog.errors import InputError
from ...catalog.files import GIB
from ...catalog.models import load_model
from ..calibration import Calibration
from ..engines.setup import Setup
from ..frames import Rows
from ..operations import Collective
from ..profiles.datasheet import ideal_seconds, ideal_times
from ..step.network import Network
from ..step.stepper import Batch, Chunk, OperationTime, StepTimer

Phase = Literal["decode", "prefill"]


def time_step(
    model: str, calibration: Calibration, phase: Phase, batch: int, context: int, setup: Setup | None = None
) -> dict[str, Any]:
    """What `step --json` prints. `context` is the tokens that each sequence has cached, or has in its prompt."""
    setup = setup or Setup()
    calibration = calibration.of(setup.install(calibration.gpu))
    stepper = StepTimer(
        load_model(model, setup.weights),
        calibration,
        setup.parallelism,
        setup.kv_dtype,
        network=Network(setup.network_gbps),
    )
    if stepper.model.gguf_type:
        raise InputError("`step` adds up kernels that the probes time, and GGUF's are not among them. Use `plan`.")
    work = Batch(batch, context) if phase == "decode" else Batch(chunks=(Chunk(context, count=batch),))
    costs = stepper.breakdown(work)
    seconds = sum(cost.seconds for cost in costs)
    return {
        "model": stepper.model.name,
        "gpu": calibration.gpu.id,
        "phase": phase,
        "batch": batch,
        "context": context,
        "tp": stepper.tp,
        "dp_attention": stepper.parallelism.dp_attention,
        "pp": len(stepper.stages),
        "weights": stepper.model.weights,
        "kv_dtype": stepper.kv_dtype,
        "step_ms": seconds * 1e3,
        "spec_ms": sum(cost.count * ideal_seconds(cost.op, calibration.gpu) for cost in costs) * 1e3,
        "tokens_per_s": work.tokens * stepper.parallelism.dp_attention / seconds,
        "joules": stepper.joules(work),
        "estimated": stepper.model.estimated is not None,
        "calibration": {"source": stepper.source(work), "description": stepper.description(work)},
        "ops": Rows(_describe(cost, stepper) for cost in costs),
        "warnings": [*calibration.warnings, *stepper.caveats(work), *_doubts(stepper, batch, context)],
    }


def _describe(cost: OperationTime, stepper: StepTimer) -> dict[str, Any]:
    memory, compute = ideal_times(cost.op, stepper.calibration.gpu)
    return {
        "name": cost.name,
        **msgspec.to_builtins(cost.op),
        "count": cost.count,
        "ms": cost.seconds * 1e3,
        "spec_ms": cost.count * max(memory, compute) * 1e3,
        "flops": cost.count * cost.op.flops,
        "traffic_bytes": cost.count * cost.op.traffic,
        "bound": "link" if isinstance(cost.op, Collective) else "memory" if memory >= compute else "compute",
        "source": cost.source,
    }


def _doubts(stepper: StepTimer, batch: int, context: int) -> list[str]:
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
        doubts.append(
            f"This does not fit: weights and cache need {needed / GIB:,.2f} GiB"
            f" on a GPU that has {memory / GIB:,.2f} GiB."
        )
    return doubts
