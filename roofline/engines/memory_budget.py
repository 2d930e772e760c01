"""How an engine divides one GPU among weights, activations, its own runtime and the KV pool."""

from bisect import bisect_left
from collections.abc import Iterator
from math import ceil, floor, inf

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.errors import InfeasibleError, InputError
from ...catalog.files import GIB
from ..memory.footprint import MemoryFootprint
from ..memory.paging import Paging
from ..parallel.sharding import Stage, shard
from .setup import LENGTH_STEP, Deployment
from .support import check_support

YARN_ADVICE = (
    "If its model card allows a longer context through YaRN, add that rope_scaling to a copy of the checkpoint's"
    " config.json, and plan and serve the copy."
)

_COMFORTABLE_CARD_OVER_WEIGHTS = 1.3
_UNSTATED_CONTEXT = 2**17
_NO_REAL_COST = 0.98  # of the requests that can run at once
_MOST_OF_THE_POOL = 0.9  # for one request, since the engine will not start if the real pool turns out any smaller
_ROUND_CONTEXT = 1024


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """Bytes on each GPU of the pipeline stage that runs out first, and the settings that they follow from."""

    total_bytes: int
    weight_bytes: int
    activation_bytes: int
    runtime_bytes: int  # CUDA context, graphs, library and NCCL buffers
    kv_pool_bytes: int
    state_pool_bytes: int = 0  # where the engine sets a part aside for recurrent state
    request_state_bytes: int = 0  # one copy of one request's, in that part
    unused_bytes: int
    kv_pool_tokens: int  # in requests of the longest length, which matters where there are windows or state
    longest_bytes: int = 0  # what one request of the longest length needs, for the engine to start
    shortfall_bytes: int  # how far the pool falls short of that
    kv_dtype: Dtype
    memory_fraction: float
    max_num_seqs: int
    max_num_batched_tokens: int
    paging: Paging
    ranks: int = 1  # each has such a pool and such limits; `kv_pool_tokens` and `requests_that_fit` count them all
    has_slots: bool = False  # each sequence has a whole context set aside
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
        """How many requests of `tokens`, prompt and reply together, fit at once. None shares its last token."""
        shared_prefix = min(shared_prefix, tokens - 1)
        room = max(0, self.kv_pool_bytes - self.prefix_bytes(shared_prefix))
        count = room // self.sequence_bytes(tokens, shared_prefix)
        return self.ranks * (min(count, self.max_num_seqs) if self.state_pool_bytes or self.has_slots else count)


def memory_budget(deployment: Deployment) -> Memory:
    """The memory of the GPU that runs out first. A model that does not fit is no error here: see `Memory.fits`."""
    _check_trained_length(deployment)
    check_support(deployment)
    *stages, last = shard(deployment.model, deployment.parallelism)
    stages.append(_with_drafter(deployment, last))
    budgets = [_stage_budget(deployment, stage) for stage in dict.fromkeys(stages)]
    caching = [memory for memory in budgets if memory.sequence_bytes(1) or not memory.fits]
    tightest = min(caching, key=lambda memory: (-memory.shortfall_bytes, memory.kv_pool_tokens))
    sequences = min(memory.max_num_seqs for memory in budgets)
    if tightest.fits and deployment.engine.spec.state_in_blocks and sequences < _step_limits(deployment)[1]:
        # The command will state the lower limit, which frees some memory.
        return memory_budget(deployment.with_settings(max_num_seqs=sequences))
    tightest = replace(tightest, max_num_seqs=sequences)
    return replace(tightest, warnings=tuple(_warnings(deployment, tightest)))


def will_start(deployment: Deployment) -> bool:
    """Whether the engine supports the deployment, and has room for one request of the longest length."""
    try:
        return memory_budget(deployment).fits
    except InfeasibleError:
        return False


def longest_context(deployment: Deployment) -> int:
    """The longest context that fits, in round steps up to the trained length, or 0 if none does."""
    trained = deployment.model.max_context or _UNSTATED_CONTEXT
    lengths = [*range(LENGTH_STEP, trained, LENGTH_STEP), trained]
    fitting = bisect_left(lengths, True, key=lambda n: not will_start(replace(deployment, max_model_len=n)))
    return lengths[fitting - 1] if fitting else 0


def free_context(deployment: Deployment, request_tokens: int) -> int:
    """The longest context that costs a deployment no real capacity for requests of that mean length.

    That is the trained length, unless one such request would not fit, would enlarge a step, or would take up slots.
    """
    before, least = memory_budget(deployment), deployment.max_model_len

    def is_costly(length: int) -> bool:
        try:
            after = memory_budget(replace(deployment, max_model_len=length))
        except InfeasibleError:
            return True
        return (
            not after.fits
            or (not after.has_slots and after.longest_bytes > _MOST_OF_THE_POOL * after.kv_pool_bytes)
            or after.max_num_batched_tokens > before.max_num_batched_tokens
            or after.requests_that_fit(request_tokens) < _NO_REAL_COST * before.requests_that_fit(request_tokens)
        )

    if (trained := deployment.model.max_context or least) <= least or not is_costly(trained):
        return max(trained, least)
    lengths = range(least - least % _ROUND_CONTEXT + _ROUND_CONTEXT, trained, _ROUND_CONTEXT)
    return [least, *lengths][bisect_left(lengths, True, key=is_costly)]


def _check_trained_length(deployment: Deployment) -> None:
    model, length = deployment.model, deployment.max_model_len
    if model.max_context and length > model.max_context:
        raise InputError(
            f"{length:,} tokens is beyond the {model.max_context:,} that {model.name} was trained for. "
            f"Shorten the requests or --max-model-len. {YARN_ADVICE}"
        )


def _with_drafter(deployment: Deployment, stage: Stage) -> Stage:
    if not (deployment.speculation and (drafter := deployment.speculation.drafter)):
        return stage
    [own] = shard(drafter, deployment.draft_parallelism)
    borrowed = own.head.bytes if own.head and deployment.speculation.method == "mtp" else 0
    return Stage(stage.layers + own.layers, stage.head, stage.weight_bytes + own.weight_bytes - borrowed)


def _step_limits(deployment: Deployment) -> tuple[int, int]:
    """The most tokens and sequences in a step. A default gives way to what was asked for, so that the engine starts."""
    engine, sequences = deployment.engine, deployment.setup.max_num_seqs
    policy, per_sequence = engine.spec.policy, 1 + (deployment.speculation.tokens if deployment.speculation else 0)
    usual_tokens, usual_sequences = engine.default_limits(deployment)
    tokens = deployment.setup.max_num_batched_tokens or usual_tokens
    if not policy.chunked_prefill:
        tokens = max(tokens, deployment.max_model_len)
    if not policy.mixed_batches:
        return tokens, sequences or usual_sequences
    if not sequences:
        return tokens, max(1, min(usual_sequences, tokens // per_sequence))
    if deployment.setup.max_num_batched_tokens and tokens < sequences:
        raise InputError(
            f"Each running request takes a token of every step, so {engine.title} needs --max-num-batched-tokens"
            f" ({tokens:,}) to be at least --max-num-seqs ({sequences:,})."
        )
    return (tokens if deployment.setup.max_num_batched_tokens else max(tokens, per_sequence * sequences)), sequences


def _memory_fraction(deployment: Deployment, footprint: MemoryFootprint, step_tokens: int) -> float:
    """The fraction that was given, or else the engine's default, lowered if activations would have too little room."""
    engine, card, given = deployment.engine, deployment.gpu.memory_bytes, deployment.setup.memory_fraction
    fraction = given or min(engine.default_fraction(deployment, step_tokens), deployment.gpu.memory_fraction or 1)
    pool = engine.pool_bytes(fraction, card, footprint)
    if pool <= 0 or (excess := round(pool) + footprint.total - card) <= 0:
        return fraction
    safe = max(floor(100 * (fraction - excess / card) - 0.5) / 100, 0.01)
    if given and footprint.total < card:
        raise InfeasibleError(
            f"A memory fraction of {given:g} leaves activations and the runtime {excess / GIB:.1f} GiB short,"
            f" so {engine.title} would run out of memory. Give --memory-fraction {safe:g}, or leave it out."
        )
    return safe


def _stage_budget(deployment: Deployment, stage: Stage) -> Memory:
    gpu, engine, length = deployment.gpu, deployment.engine, deployment.max_model_len
    (tokens, sequences), ranks = _step_limits(deployment), deployment.parallelism.dp_attention
    footprint = engine.footprint(deployment, stage, tokens, sequences)
    fraction = _memory_fraction(deployment, footprint, tokens)
    room = round(engine.pool_bytes(fraction, gpu.memory_bytes, footprint))
    if reported := deployment.setup.kv_pool_tokens:
        whole_card = engine.kv_layout(deployment, stage, gpu.memory_bytes, tokens, sequences)
        if not whole_card.has_slots:  # whose pool follows from the limits
            room = ceil(gpu.memory_bytes / whole_card.bytes * _bytes_of(reported / ranks, whole_card.paging, length))
    pool = engine.kv_layout(deployment, stage, max(0, room), tokens, sequences)
    pages, shortfall = pool.paging, max(0, pool.required_bytes - pool.bytes - min(0, room))
    if pool.most_running == 0:
        shortfall = max(shortfall, 1)
    limit = pool.max_num_seqs_limit
    if not shortfall and limit and (deployment.setup.max_num_seqs or 0) > limit:
        raise InfeasibleError(
            f"{engine.title} will not start with --max-num-seqs {sequences:,}: each sequence needs a block for its"
            f" recurrent state, and the pool has {limit:,}. Give at most {pool.most_running:,}, or leave it out."
        )
    if pool.most_running and not (limit and deployment.setup.max_num_seqs):
        sequences = min(sequences, pool.most_running)
    blocks = pool.bytes * ceil(length / pages.block_size) // max(1, pages.sequence_bytes(length))
    return Memory(
        total_bytes=gpu.memory_bytes,
        weight_bytes=footprint.weights,
        activation_bytes=footprint.activations,
        runtime_bytes=footprint.runtime,
        kv_pool_bytes=pool.bytes,
        state_pool_bytes=pool.state_bytes,
        request_state_bytes=pool.request_state_bytes,
        unused_bytes=max(0, gpu.memory_bytes - footprint.total - pool.bytes - pool.state_bytes),
        kv_pool_tokens=ranks * blocks * pages.block_size,
        shortfall_bytes=shortfall,
        longest_bytes=pool.required_bytes,
        kv_dtype=deployment.kv_dtype,
        memory_fraction=fraction,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        paging=pages,
        ranks=ranks,
        has_slots=pool.has_slots,
    )


def _bytes_of(pool_tokens: float, pages: Paging, length: int) -> float:
    """The size of a pool that holds so many tokens, in requests of that length."""
    return ceil(pool_tokens / pages.block_size) * pages.sequence_bytes(length) / ceil(length / pages.block_size)


def _warnings(deployment: Deployment, memory: Memory) -> Iterator[str]:
    if not memory.fits:
        return
    if memory.max_num_batched_tokens > (deployment.setup.max_num_batched_tokens or inf):
        yield (
            f"{deployment.engine.title} runs each prompt whole, so its token budget is raised to --max-model-len,"
            f" {memory.max_num_batched_tokens:,}."
        )
    if memory.weight_bytes * _COMFORTABLE_CARD_OVER_WEIGHTS > memory.total_bytes:
        yield (
            f"The weights fill {memory.weight_bytes / memory.total_bytes:.0%} of each GPU, which leaves little for "
            f"the KV pool. As a rule of thumb, {_COMFORTABLE_CARD_OVER_WEIGHTS} times the weights should fit."
        )
