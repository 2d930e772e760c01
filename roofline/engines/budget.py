"""How an engine divides one GPU among weights, activations, its own runtime and the KV pool."""

from collections.abc import Iterator
from math import ceil, inf

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.engines import Engine
from ...catalog.errors import InputError
from ...catalog.files import GIB, MIB
from ...catalog.gpus import Gpu
from ...catalog.models import Model
from ...catalog.schedulers import find_policy
from ..memory.claims import CUDA_CONTEXT_BYTES, activation_bytes, copied_expert_bytes, graph_bytes, rotary_bytes
from ..memory.paging import Paging, paging
from ..parallel.sharding import Stage, cut_group, shard

_COMFORTABLE_CARD_OVER_WEIGHTS = 1.3


class Deployment(msgspec.Struct, frozen=True):
    """One replica as it would be launched. None leaves a setting to the engine."""

    model: Model
    gpu: Gpu
    engine: Engine
    max_model_len: int
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    kv_dtype: Dtype | None = None
    memory_fraction: float | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """Bytes on each GPU of the pipeline stage that runs out first, and the settings that they follow from."""

    total_bytes: int
    weight_bytes: int
    activation_bytes: int
    runtime_bytes: int  # CUDA context, graphs, library and NCCL buffers
    kv_pool_bytes: int
    unused_bytes: int
    kv_pool_tokens: int  # in requests of the longest length, which matters where there are windows or state
    shortfall_bytes: int  # what the pool lacks to hold one request of the longest length
    kv_dtype: Dtype
    memory_fraction: float
    max_num_seqs: int
    max_num_batched_tokens: int
    paging: Paging
    warnings: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return not self.shortfall_bytes

    @property
    def block_size(self) -> int:
        return self.paging.block_size

    def sequence_bytes(self, tokens: int, shared_prefix: int = 0) -> int:
        return self.paging.sequence_bytes(tokens, shared_prefix)

    def prefix_bytes(self, shared_prefix: int) -> int:
        return self.paging.prefix_bytes(shared_prefix)

    def requests_that_fit(self, tokens: int, shared_prefix: int = 0) -> int:
        """Of `tokens` each, prompt and reply together. A request always has at least its last token to itself."""
        shared_prefix = min(shared_prefix, tokens - 1)
        room = max(0, self.kv_pool_bytes - self.prefix_bytes(shared_prefix))
        return room // self.sequence_bytes(tokens, shared_prefix)


class _Claims(msgspec.Struct, frozen=True):
    """Everything on a GPU but the pool."""

    weights: int
    activations: int
    context: int
    buffers: int
    graphs: int

    @property
    def runtime(self) -> int:
        return self.context + self.buffers + self.graphs

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.runtime


def budget(deployment: Deployment) -> Memory:
    """A model that does not fit is no error here: see `Memory.fits`."""
    _check(deployment)
    stages = shard(deployment.model, deployment.tp, deployment.pp, deployment.expert_parallel)
    budgets = [_stage_budget(deployment, stage) for stage in dict.fromkeys(stages)]
    caching = [memory for memory in budgets if memory.sequence_bytes(1) or not memory.fits]
    tightest = min(caching, key=lambda memory: (-memory.shortfall_bytes, memory.kv_pool_tokens))
    return msgspec.structs.replace(tightest, warnings=tuple(_warnings(deployment, tightest)))


def _check(deployment: Deployment) -> None:
    model, length, fraction = deployment.model, deployment.max_model_len, deployment.memory_fraction
    if fraction is not None and not 0 < fraction <= 1:
        raise InputError(f"--memory-fraction must be above 0 and at most 1, not {fraction}.")
    for setting in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"):
        if (value := getattr(deployment, setting)) is not None and value < 1:
            raise InputError(f"--{setting.replace('_', '-')} must be at least 1, not {value}.")
    if model.max_context and length > model.max_context:
        raise InputError(
            f"{length:,} tokens is beyond the {model.max_context:,} that {model.name} was trained for. "
            "Shorten the requests or --max-model-len, or give a config that extends the length."
        )


def _step_limits(deployment: Deployment) -> tuple[int, int]:
    """The most tokens and sequences in a step. A default gives way to what was asked for, so that the engine starts."""
    engine, sequences = deployment.engine, deployment.max_num_seqs
    tier, policy = engine.tier(deployment.gpu), find_policy(engine)
    tokens = deployment.max_num_batched_tokens or tier.max_num_batched_tokens
    if not policy.chunks:
        tokens = max(tokens, deployment.max_model_len)
    if not policy.mixes:
        return tokens, sequences or tier.max_num_seqs
    if not sequences:
        return tokens, min(tier.max_num_seqs, tokens)
    if deployment.max_num_batched_tokens and tokens < sequences:
        raise InputError(
            f"Each running request takes a token of every step, so {engine.title} needs --max-num-batched-tokens"
            f" ({tokens:,}) to be at least --max-num-seqs ({sequences:,})."
        )
    return max(tokens, sequences), sequences


def _stage_budget(deployment: Deployment, stage: Stage) -> Memory:
    gpu, engine, length = deployment.gpu, deployment.engine, deployment.max_model_len
    tokens, sequences = _step_limits(deployment)
    fraction = deployment.memory_fraction or engine.memory.memory_fraction or _reserve_fraction(deployment, tokens)
    kv_dtype = deployment.model.cache_dtype(deployment.kv_dtype)
    claims = _claims(deployment, stage, tokens, sequences)
    room = round(_pool(engine, fraction, gpu.memory_bytes, claims))
    pool, pages = max(0, room), paging(stage, kv_dtype, engine.memory.block_size)
    longest = pages.sequence_bytes(length)
    return Memory(
        total_bytes=gpu.memory_bytes,
        weight_bytes=claims.weights,
        activation_bytes=claims.activations,
        runtime_bytes=claims.runtime,
        kv_pool_bytes=pool,
        unused_bytes=max(0, gpu.memory_bytes - claims.total - pool),
        kv_pool_tokens=pool * ceil(length / pages.block_size) // max(1, longest) * pages.block_size,
        shortfall_bytes=max(0, longest - room),
        kv_dtype=kv_dtype,
        memory_fraction=fraction,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        paging=pages,
    )


def _claims(deployment: Deployment, stage: Stage, tokens: int, sequences: int) -> _Claims:
    model, engine = deployment.model, deployment.engine
    weights = stage.weight_bytes + rotary_bytes(model) + copied_expert_bytes(model, stage, engine, deployment.tp)
    activations = activation_bytes(model, stage, engine, tokens=tokens, sequences=sequences, pp=deployment.pp)
    if deployment.gpu.compute_capability is None:
        return _Claims(weights, activations, context=0, buffers=0, graphs=0)
    buffers = engine.memory.buffers_gib + (deployment.tp > 1) * engine.memory.collectives_gib
    return _Claims(weights, activations, CUDA_CONTEXT_BYTES, round(buffers * GIB), graph_bytes(stage))


def _pool(engine: Engine, fraction: float, card: int, claims: _Claims) -> float:
    """Each engine's own meaning of its memory fraction. Negative where the other claims already exceed it."""
    within_fraction = fraction * card - claims.weights - claims.activations - claims.buffers
    match engine.memory.fraction_of:
        case "card":
            return within_fraction
        case "card_with_graphs":
            return within_fraction - claims.graphs
        case "card_with_margin":
            margin = max(GIB, 0.75 * claims.activations)
            return min(within_fraction - claims.graphs, card - claims.total - margin)
        case "free_before_weights":
            return fraction * (card - claims.context - claims.buffers) - claims.weights
        case "free_after_warm_up":
            return min(fraction * (card - claims.total), card - claims.total)


def _reserve_fraction(deployment: Deployment, tokens: int) -> float:
    """SGLang's default: all of the card but a reserve for activations and graphs."""
    tier = deployment.engine.tier(deployment.gpu)
    prefill_graphs = 1536 if deployment.model.has_latent_attention else 8 * tier.prefill_graphs
    graphs = 2 * tier.graph_batches[deployment.tp >= 4] + prefill_graphs
    reserve = max(512 + 1.5 * tokens + 128 * deployment.tp * deployment.pp + graphs, tier.least_reserve_mib)
    return max(0.001, round(1 - reserve * MIB / deployment.gpu.memory_bytes, 3))


def _warnings(deployment: Deployment, memory: Memory) -> Iterator[str]:
    if not memory.fits:
        return
    claimed = memory.weight_bytes + memory.activation_bytes + memory.runtime_bytes + memory.kv_pool_bytes
    if (excess := claimed - memory.total_bytes) > 0:
        yield (
            f"A memory fraction of {memory.memory_fraction:g} leaves {excess / GIB:.1f} GiB too little for activations "
            f"and the runtime, so {deployment.engine.title} may run out of memory. Lower --memory-fraction."
        )
    if memory.max_num_batched_tokens > (deployment.max_num_batched_tokens or inf):
        yield (
            f"{deployment.engine.title} runs each prompt whole, so its token budget is raised to --max-model-len,"
            f" {memory.max_num_batched_tokens:,}."
        )
    if group := cut_group(deployment.model, deployment.tp, deployment.expert_parallel):
        instead = "--expert-parallel" if deployment.model.is_moe else "--pp"
        yield (
            f"TP {deployment.tp} cuts through the checkpoint's quantisation groups of {group}, "
            f"which {deployment.engine.title} may refuse to load. Lower --tp, or use {instead}."
        )
    if memory.weight_bytes * _COMFORTABLE_CARD_OVER_WEIGHTS > memory.total_bytes:
        yield (
            f"The weights fill {memory.weight_bytes / memory.total_bytes:.0%} of each GPU, which leaves little for "
            f"the KV pool. As a rule of thumb, {_COMFORTABLE_CARD_OVER_WEIGHTS} times the weights should fit."
        )
