"""What to change when a model does not fit."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError
from ...catalog.files import GIB
from ...catalog.models.quantization import with_weights
from ..parallel.parallelism import GPUS_PER_HOST, Parallelism
from .memory_budget import Memory, longest_context, memory_budget, will_start
from .setup import Deployment

_SMALL_STEP = 2048
_MUCH_SMALLER = 0.9


def require_fit(deployment: Deployment) -> Memory:
    """The budget, or an error that says what is lacking and which single changes would make it fit."""
    memory = memory_budget(deployment)
    if memory.fits:
        return memory
    gpus, length = deployment.parallelism.gpus, deployment.max_model_len
    changes = "; or ".join(changes_that_fit(deployment))
    raise InfeasibleError(
        f"{deployment.model.name} does not fit on {gpus} × {deployment.gpu.name}: each GPU is "
        f"{memory.shortfall_bytes / GIB:,.2f} GiB short, with {memory.weight_bytes / GIB:,.1f} GiB of weights and "
        f"{memory.longest_bytes / GIB:,.2f} GiB of cache for one request of {length:,} tokens. "
        + (f"It would fit with {changes}." if changes else "No single change makes it fit: choose a larger card.")
    )


def changes_that_fit(deployment: Deployment) -> Iterator[str]:
    """A phrase for each single change that was tried and makes the model fit."""
    if deployment.gpu.has_peers and (layout := _fewest_gpus(deployment)):
        pipeline = f" --pp {layout.pp}" if layout.pp > 1 or deployment.parallelism.pp > 1 else ""
        yield f"more GPUs (--tp {layout.tp}{pipeline})"
    if precision := highest_precision(deployment):
        yield f"lower precision (--weights {precision})"
    if will_start(deployment.with_settings(kv_dtype="fp8")):
        yield "an FP8 KV cache (--kv-dtype fp8)"
    if deployment.reads_media and deployment.engine.has("text_only"):
        text = deployment.with_settings(language_model_only=True)
        if will_start(replace(text, model=text.engine.as_loaded(text.model, text.setup))):
            yield "its encoder turned off (--language-model-only)"
    if length := longest_context(deployment):
        yield f"a shorter context (--max-model-len {length})"
    if deployment.setup.memory_fraction and will_start(deployment.with_settings(memory_fraction=None)):
        yield "the engine's default memory fraction"
    has_step_limits = deployment.setup.max_num_batched_tokens or deployment.setup.max_num_seqs
    if not has_step_limits and will_start(deployment.with_settings(max_num_batched_tokens=_SMALL_STEP)):
        yield f"smaller steps (--max-num-batched-tokens {_SMALL_STEP})"
    if will_start(deployment.with_settings(max_num_batched_tokens=None, max_num_seqs=None)):
        yield "the engine's default --max-num-batched-tokens and --max-num-seqs"


def _fewest_gpus(deployment: Deployment) -> Parallelism | None:
    """The smallest larger layout that fits. It tries TP first, and then pipeline stages of the largest TP."""
    present = deployment.parallelism
    allowed = replace(deployment.setup, tp=None, pp=None).parallelisms(deployment.model, GPUS_PER_HOST)
    larger = (way for way in allowed if way.gpus > present.gpus and (way.pp == 1 or way.tp == allowed[-1].tp))
    return next((way for way in larger if will_start(deployment.with_parallelism(way))), None)


def highest_precision(deployment: Deployment) -> str | None:
    """The highest precision below the model's own at which it fits."""
    model = deployment.model
    for name in deployment.engine.lower_precisions:
        smaller = with_weights(model, name)
        if smaller.weight_bytes < _MUCH_SMALLER * model.weight_bytes and will_start(replace(deployment, model=smaller)):
            return name
    return None
