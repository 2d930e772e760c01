"""Checks that an engine supports a deployment's model, card, layout and features."""

from collections.abc import Iterator

from ...catalog.errors import InfeasibleError
from ...catalog.models import LatentAttention, Model
from ..options import options_of
from ..parallel.sharding import cut_group
from .setup import Deployment, Setup


def check_support(deployment: Deployment) -> None:
    """Raises InfeasibleError, with the cause and the fix, if the engine would not start."""
    engine, model, gpu = deployment.engine, deployment.model, deployment.gpu
    obstacle = (
        engine.why_not_loadable(model)
        or _layout_problem(deployment)
        or (gpu.compute_capability and (_precision_problem(deployment) or _attention_problem(deployment)))
    )
    if obstacle:
        raise InfeasibleError(f"{engine.label} cannot run {model.name} on {gpu.name}: {obstacle}.")
    for feature, flags in _features(deployment):
        if not engine.has(feature):
            raise InfeasibleError(f"{engine.label} has no {flags}. {engine.spec.arrival_of(feature)}")
    if deployment.parallelism.pp > 1 and (deployment.speculation or deployment.parallelism.dp_attention > 1):
        raise InfeasibleError("roofcast does not model --pp with --speculative or --dp-attention. Use more --tp.")
    if deployment.speculation and (drafter := deployment.speculation.drafter):
        _check_drafter(deployment, drafter)


def _features(deployment: Deployment) -> Iterator[tuple[str, str]]:
    """The engine features that the deployment uses, each with the options that ask for it."""
    method, has_dp_attention = deployment.setup.speculative, deployment.parallelism.dp_attention > 1
    if deployment.parallelism.pp > 1:
        yield "pipeline", "--pp"
    if deployment.parallelism.tp > 1:
        yield "tensor_parallel", "--tp; it splits a model by layers, as --pp does"
    if deployment.kv_dtype == "fp8":
        yield "fp8_cache", "FP8 cache; its 8-bit one is --kv-dtype q8_0"
    if deployment.kv_dtype == "int8":
        yield "int8_cache", "flag for an INT8 cache; --kv-dtype fp8 is the same size"
    if deployment.setup.kv_offload:
        yield "kv_offload", "--kv-offload"
    if has_dp_attention:
        yield "dp_attention", "--dp-attention"
    if has_dp_attention and deployment.parallelism.tp > 1:
        yield "tp_within_ranks", "--tp above 1 with --dp-attention"
    if deployment.setup.language_model_only:
        yield "text_only", "--language-model-only"
    for name in ("enforce_eager", "no_async_scheduling", "no_prefix_caching", "api_server_count", "stream_interval"):
        if getattr(deployment.setup, name):
            yield name, options_of(Setup)[name].flags[0]
    if deployment.role:
        yield "disaggregation", "separate prefill workers"
    if method:
        yield method, f"--speculative {method}"
    if method and has_dp_attention:
        yield f"{method}_with_dp_attention", f"--speculative {method} with --dp-attention"


def _check_drafter(deployment: Deployment, drafter: Model) -> None:
    engine, model, is_draft_model = deployment.engine, deployment.model, deployment.setup.speculative == "draft"
    if is_draft_model and drafter.vocab != model.vocab and not engine.has("unlike_vocabularies"):
        raise InfeasibleError(
            f"{engine.title} needs a draft model with the same vocabulary, but {drafter.name} has {drafter.vocab:,}"
            f" tokens and {model.name} {model.vocab:,}. Choose another --draft-model."
        )
    if obstacle := deployment.draft_parallelism.obstacle(drafter):
        raise InfeasibleError(f"TP {deployment.parallelism.tp} {obstacle} of {drafter.name}. Lower --tp.")


def _layout_problem(deployment: Deployment) -> str | None:
    model, spec, way = deployment.model, deployment.engine.spec, deployment.parallelism
    way.check(model)
    if group := cut_group(model, way):
        return (
            f"TP {way.tp} cuts through its quantisation groups of {group}, so the weights would not load. Lower --tp"
            " and add --pp, or leave both out"
        )
    if (deployment.setup.max_num_seqs or 0) > spec.most_sequences:
        return f"it starts with at most {spec.most_sequences:,} slots. Lower --max-num-seqs"
    if model.family in spec.forces_fp8_cache and deployment.kv_dtype != "fp8":
        return "it keeps this family's cache in FP8. Leave out --kv-dtype"
    return None


def _precision_problem(deployment: Deployment) -> str | None:
    model, spec, capability = deployment.model, deployment.engine.spec, deployment.gpu.compute_capability or (0, 0)
    kind = model.weights.removesuffix("-block")
    if not deployment.engine.has(kind):
        return f"it has no kernels for {model.weights} weights. {spec.arrival_of(kind)}".removesuffix(".")
    if capability < (least := spec.least_capability.get(kind, (0, 0))):
        return (
            f"{model.weights} weights need compute capability {least[0]}.{least[1]}, and the card has"
            f" {capability[0]}.{capability[1]}. Choose a newer card, or other --weights"
        )
    majors = spec.block_fp8_experts_on if model.is_moe else spec.block_fp8_on
    if model.weights == "fp8-block" and majors and capability[0] not in majors:
        return (
            f"it has no block-FP8 kernel for {'experts' if model.is_moe else 'matmuls'} on compute capability"
            f" {capability[0]}.{capability[1]}. Choose another --engine, or other --weights"
        )
    if deployment.runs_in_fp16 and model.family in spec.refuses_fp16:
        cure = "Leave out --weights fp16" if deployment.gpu.has_bf16 else "Choose a card that has bf16"
        return f"it refuses this family in fp16, where its activations overflow. {cure}"
    return None


def _attention_problem(deployment: Deployment) -> str | None:
    mixers = (mixer for layer, _ in deployment.model.kinds for mixer in layer.mixers)
    majors = deployment.engine.spec.sparse_attention_on
    if majors is None or not any(isinstance(mixer, LatentAttention) and mixer.index_top_k for mixer in mixers):
        return None
    if (major := (deployment.gpu.compute_capability or (0, 0))[0]) in majors:
        return None
    return f"it has no sparse attention kernel for compute capability {major}.x. Choose a later version or another card"
