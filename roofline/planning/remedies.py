"""What to change when a model does not fit."""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec.structs import replace

from ...catalog.dtypes import BYTES_PER_ELEMENT, Dtype
from ...catalog.errors import InfeasibleError
from ...catalog.files import GIB
from ...catalog.models.quantization import with_weights
from ..engines.budget import Memory, budget, fits
from ..engines.setup import LENGTH_STEP, Deployment
from ..parallel.parallelism import Parallelism, parallelisms

_SMALL_STEP = 2048
_LOWER_PRECISIONS: tuple[Dtype, ...] = ("fp8", "int4")


def require_fit(deployment: Deployment) -> Memory:
    """The budget, or an error that says what is lacking and which single changes would make it fit."""
    memory = budget(deployment)
    if memory.fits:
        return memory
    gpus, length = deployment.parallelism.gpus, deployment.max_model_len
    changes = "; or ".join(remedies(deployment))
    raise InfeasibleError(
        f"{deployment.model.name} does not fit on {gpus} × {deployment.gpu.name}: each GPU is "
        f"{memory.shortfall_bytes / GIB:,.2f} GiB short, with {memory.weight_bytes / GIB:,.1f} GiB of weights and "
        f"{memory.longest_bytes / GIB:,.2f} GiB of cache for one request of {length:,} tokens. "
        + (f"It would fit with {changes}." if changes else "No single change makes it fit: choose a larger card.")
    )


def remedies(deployment: Deployment) -> Iterator[str]:
    """Each is tried before it is offered."""
    if deployment.gpu.has_peers and (layout := _fewest_gpus(deployment)):
        pipeline = f" --pp {layout.pp}" if layout.pp > 1 or deployment.parallelism.pp > 1 else ""
        yield f"more GPUs (--tp {layout.tp}{pipeline})"
    if precision := _highest_precision(deployment):
        yield f"lower precision (--weights {precision})"
    if fits(deployment.set(kv_dtype="fp8")):
        yield "an FP8 KV cache (--kv-dtype fp8)"
    if length := _longest_context(deployment):
        yield f"a shorter context (--max-model-len {length})"
    if deployment.setup.memory_fraction and fits(deployment.set(memory_fraction=None)):
        yield "the engine's default memory fraction"
    if not (deployment.setup.max_num_batched_tokens or deployment.setup.max_num_seqs) and fits(
        deployment.set(max_num_batched_tokens=_SMALL_STEP)
    ):
        yield f"smaller steps (--max-num-batched-tokens {_SMALL_STEP})"
    if fits(deployment.set(max_num_batched_tokens=None, max_num_seqs=None)):
        yield "the engine's default --max-num-batched-tokens and --max-num-seqs"


def _fewest_gpus(deployment: Deployment) -> Parallelism | None:
    """Tensor parallelism first, then pipeline stages of the largest TP."""
    present = deployment.parallelism
    allowed = parallelisms(deployment.model, expert_parallel=present.expert_parallel, dp_attention=present.dp_attention)
    larger = (way for way in allowed if way.gpus > present.gpus and (way.pp == 1 or way.tp == allowed[-1].tp))
    return next((way for way in larger if fits(deployment.under(way))), None)


def _highest_precision(deployment: Deployment) -> Dtype | None:
    model = deployment.model
    lower = (dtype for dtype in _LOWER_PRECISIONS if BYTES_PER_ELEMENT[dtype] < BYTES_PER_ELEMENT[model.weights])
    return next((dtype for dtype in lower if fits(replace(deployment, model=with_weights(model, dtype)))), None)


def _longest_context(deployment: Deployment) -> int:
    lengths = range(LENGTH_STEP, deployment.max_model_len, LENGTH_STEP)
    return LENGTH_STEP * bisect_left(lengths, True, key=lambda n: not fits(replace(deployment, max_model_len=n)))
