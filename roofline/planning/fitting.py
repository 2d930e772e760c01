"""Making a model fit: the smallest TP that holds it, and what to change when nothing does."""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec.structs import replace

from ...catalog.dtypes import BYTES_PER_ELEMENT, Dtype
from ...catalog.errors import InfeasibleError
from ...catalog.files import GIB
from ...catalog.models import Model
from ...catalog.models.quantization import with_weights
from ..engines.budget import Deployment, Memory, budget
from ..parallel.sharding import GPUS_PER_HOST, valid_tps

MOST_STAGES = 16
_LENGTH_STEP = 256
_LOWER_PRECISIONS: tuple[Dtype, ...] = ("fp8", "int4")


def round_length(tokens: int, model: Model) -> int:
    """The default `--max-model-len`: the next power of two, unless the trained length comes first and holds them."""
    rounded = max(_LENGTH_STEP, 1 << (tokens - 1).bit_length())
    return max(tokens, min(rounded, model.max_context or rounded))


def host_tps(deployment: Deployment) -> list[int]:
    """The degrees of tensor parallelism that the model allows within one host."""
    return [tp for tp in valid_tps(deployment.model, deployment.expert_parallel) if tp <= GPUS_PER_HOST]


def smallest_tp(deployment: Deployment) -> int | None:
    """The smallest TP within one host whose pool holds a request of `max_model_len`."""
    return next((tp for tp in host_tps(deployment) if budget(replace(deployment, tp=tp)).fits), None)


def require_fit(deployment: Deployment) -> Memory:
    """The budget, or an error that says what is lacking and which single changes would make it fit."""
    memory = budget(deployment)
    if memory.fits:
        return memory
    gpus, length = deployment.tp * deployment.pp, deployment.max_model_len
    changes = "; or ".join(remedies(deployment))
    raise InfeasibleError(
        f"{deployment.model.name} does not fit on {gpus} × {deployment.gpu.name}: each GPU is "
        f"{memory.shortfall_bytes / GIB:,.2f} GiB short, with {memory.weight_bytes / GIB:,.1f} GiB of weights and "
        f"{memory.sequence_bytes(length) / GIB:,.2f} GiB of cache for one request of {length:,} tokens. "
        + (f"It would fit with {changes}." if changes else "No single change makes it fit: choose a larger card.")
    )


def remedies(deployment: Deployment) -> Iterator[str]:
    """Each is tried before it is offered."""
    if layout := _fewest_gpus(deployment):
        pipeline = f" --pp {layout.pp}" if layout.pp > 1 or deployment.pp > 1 else ""
        yield f"more GPUs (--tp {layout.tp}{pipeline})"
    if precision := _highest_precision(deployment):
        yield f"lower precision (--weights {precision})"
    if budget(replace(deployment, kv_dtype="fp8")).fits:
        yield "an FP8 KV cache (--kv-dtype fp8)"
    if length := _longest_context(deployment):
        yield f"a shorter context (--max-model-len {length})"
    if deployment.memory_fraction and budget(replace(deployment, memory_fraction=None)).fits:
        yield "the engine's default memory fraction"
    if budget(replace(deployment, max_num_batched_tokens=None, max_num_seqs=None)).fits:
        yield "the engine's default --max-num-batched-tokens and --max-num-seqs"


def _fewest_gpus(deployment: Deployment) -> Deployment | None:
    """Tensor parallelism first, then pipeline stages of the largest TP."""
    tps = host_tps(deployment)
    depths = range(2, min(MOST_STAGES, len(deployment.model.layers)) + 1)
    layouts = [*((tp, 1) for tp in tps), *((tps[-1], pp) for pp in depths)]
    larger = (replace(deployment, tp=tp, pp=pp) for tp, pp in layouts if tp * pp > deployment.tp * deployment.pp)
    return next((layout for layout in larger if budget(layout).fits), None)


def _highest_precision(deployment: Deployment) -> Dtype | None:
    model = deployment.model
    lower = (dtype for dtype in _LOWER_PRECISIONS if BYTES_PER_ELEMENT[dtype] < BYTES_PER_ELEMENT[model.weights])
    return next((dtype for dtype in lower if budget(replace(deployment, model=with_weights(model, dtype))).fits), None)


def _longest_context(deployment: Deployment) -> int:
    lengths = range(_LENGTH_STEP, deployment.max_model_len, _LENGTH_STEP)
    return _LENGTH_STEP * bisect_left(
        lengths, True, key=lambda n: not budget(replace(deployment, max_model_len=n)).fits
    )
