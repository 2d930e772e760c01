"""What an engine will not start with."""

from ...catalog.errors import InfeasibleError
from ...catalog.models import LatentAttention
from .setup import Deployment

_FEATURE_FLAGS = {"pipeline": "--pp", "kv_offload": "--kv-offload"}


def check_support(deployment: Deployment) -> None:
    """Raises InfeasibleError, with the way out."""
    if deployment.gpu.compute_capability and (obstacle := _precision(deployment) or _attention(deployment)):
        engine = deployment.engine
        raise InfeasibleError(
            f"{engine.title} {engine.version} cannot run {deployment.model.name} on {deployment.gpu.name}: {obstacle}."
        )
    used = {"pipeline": deployment.parallelism.pp > 1, "kv_offload": deployment.setup.kv_offload}
    for feature, flag in _FEATURE_FLAGS.items():
        if used[feature] and not (engine := deployment.engine).has(feature):
            raise InfeasibleError(f"{engine.title} {engine.version} has no {flag}. {engine.sheet.arrival_of(feature)}")


def _precision(deployment: Deployment) -> str | None:
    model, sheet, capability = deployment.model, deployment.engine.sheet, deployment.gpu.compute_capability or (0, 0)
    kind = model.weights.removesuffix("-block")
    if not deployment.engine.has(kind):
        return f"it has no kernels for {model.weights} weights. {sheet.arrival_of(kind)}".removesuffix(".")
    if capability < (least := sheet.least_capability.get(kind, (0, 0))):
        return (
            f"{model.weights} weights need compute capability {least[0]}.{least[1]}, and the card has"
            f" {capability[0]}.{capability[1]}. Choose a newer card, or other --weights"
        )
    if deployment.runs_in_fp16 and model.family in sheet.refuses_fp16:
        cure = "Leave out --weights fp16" if deployment.gpu.has_bf16 else "Choose a card that has bf16"
        return f"it refuses this family in fp16, where its activations overflow. {cure}"
    return None


def _attention(deployment: Deployment) -> str | None:
    mixers = (mixer for layer, _ in deployment.model.kinds for mixer in layer.mixers)
    majors = deployment.engine.sheet.sparse_attention_on
    if majors is None or not any(isinstance(mixer, LatentAttention) and mixer.index_top_k for mixer in mixers):
        return None
    if (major := (deployment.gpu.compute_capability or (0, 0))[0]) in majors:
        return None
    return f"it has no sparse attention kernel for compute capability {major}.x. Choose a later version or another card"
