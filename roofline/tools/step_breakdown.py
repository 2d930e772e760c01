"""One forward pass, operation by operation, with no engine overhead."""

from typing import Any, Literal

import msgspec

from ...catalog.errors import InputError
from ...catalog.files import GIB
from ...catalog.models import load_model
from ..arguments import FilePath, checked
from ..cards.lookup import GpuName, calibrate
from ..engines.setup import Setup
from ..frames import Rows
from ..operations import Collective
from ..profiles.datasheet import ideal_seconds, ideal_times
from ..step.network import Network
from ..step.stepper import Batch, Chunk, ForwardPassModel, OperationTime

Phase = Literal["decode", "prefill"]


@checked
def time_step(
    model: FilePath, calibration: GpuName, phase: Phase, batch: int, context: int, setup: Setup | None = None
) -> dict[str, Any]:
    """What `step --json` prints. `context` is the tokens that each sequence has cached, or has in its prompt."""
    if min(batch, context) < 1:
        raise InputError("A step needs a batch and a context of at least 1.")
    setup, calibration = setup or Setup(), calibrate(calibration)
    calibration = calibration.of(setup.apply_link_and_ecc(calibration.gpu))
    loaded, network = load_model(model, setup.weights), Network(setup.network_gbps)
    forward_pass = ForwardPassModel(loaded, calibration, setup.parallelism, setup.kv_dtype, network=network)
    if loaded.gguf_type:
        raise InputError("`step` adds up kernels that the probes time, and they time no GGUF kernels. Use `plan`.")
    work = Batch(batch, context) if phase == "decode" else Batch(chunks=(Chunk(context, count=batch),))
    costs = forward_pass.breakdown(work)
    seconds = sum(cost.seconds for cost in costs)
    return {
        "model": forward_pass.model.name,
        "gpu": calibration.gpu.id,
        "phase": phase,
        "batch": batch,
        "context": context,
        "tp": forward_pass.tp,
        "dp_attention": forward_pass.parallelism.dp_attention,
        "pp": len(forward_pass.stages),
        "weights": forward_pass.model.weights,
        "kv_dtype": forward_pass.kv_dtype,
        "step_ms": seconds * 1e3,
        "spec_ms": sum(cost.count * ideal_seconds(cost.op, calibration.gpu) for cost in costs) * 1e3,
        "tokens_per_s": work.tokens * forward_pass.parallelism.dp_attention / seconds,
        "joules": forward_pass.joules(work),
        "estimated": forward_pass.model.estimated is not None,
        "calibration": {"source": forward_pass.source(work), "description": forward_pass.description(work)},
        "ops": Rows(_describe(cost, forward_pass) for cost in costs),
        "warnings": [*calibration.warnings, *forward_pass.caveats(work), *_warnings(forward_pass, batch, context)],
    }


def _describe(cost: OperationTime, forward_pass: ForwardPassModel) -> dict[str, Any]:
    memory, compute = ideal_times(cost.op, forward_pass.calibration.gpu)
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


def _warnings(forward_pass: ForwardPassModel, batch: int, context: int) -> list[str]:
    model = forward_pass.model
    warnings = [f"The architecture is estimated: {model.estimated}"] if model.estimated else []
    if model.max_context and context > model.max_context:
        warnings.append(f"{context:,} tokens is beyond the trained length, {model.max_context:,}.")
    needed = max(
        stage.weight_bytes
        + batch
        * sum(n * (layer.kv_bytes(context, forward_pass.kv_dtype) + layer.state_bytes) for layer, n in stage.kinds)
        for stage in forward_pass.stages
    )
    if needed > (memory := forward_pass.calibration.gpu.memory_bytes):
        warnings.append(
            f"This does not fit: weights and cache need {needed / GIB:,.2f} GiB"
            f" on a GPU that has {memory / GIB:,.2f} GiB."
        )
    return warnings
