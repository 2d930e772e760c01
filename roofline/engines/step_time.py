"""How long an engine's step takes: calibrated kernel time from tables, plus what the engine adds."""

from collections.abc import Sequence
from functools import cache

from ...catalog.models import Attention, Model, Recurrent
from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..parallel.parallelism import Parallelism
from ..step.stepper import Batch, ForwardPassModel
from ..step.tables import InterpolatedPassTimes, PromptChunk
from .kernel_slowdown import has_fused_experts
from .setup import Deployment

_SMALL_ALL_REDUCE_TOKENS = 128


class EngineStepModel:
    """The time of a simulated step, which yields one token a sequence. Under speculation, that is part of a step."""

    def __init__(
        self, deployment: Deployment, calibration: Calibration, overheads: Overheads, graph_tokens: int
    ) -> None:
        """A step of up to `graph_tokens` is replayed from CUDA graphs, whether or not it holds a prompt."""
        model, parallelism, speculation = deployment.model, deployment.parallelism, deployment.speculation
        self.overheads, self._graph_tokens = overheads, graph_tokens
        self._stages, self._ranks = deployment.microbatches, parallelism.dp_attention
        self._drafts, self._accepted = (speculation.tokens, speculation.acceptance_length) if speculation else (0, 1.0)
        factors = deployment.engine.kernel_factors(deployment, calibration, overheads)

        def timers(model: Model, parallelism: Parallelism) -> tuple[ForwardPassModel, ForwardPassModel]:
            shared = model, calibration, parallelism, deployment.kv_dtype, overheads.routing_skew
            decoding = ForwardPassModel(*shared, factors.decoding, deployment.network)
            return decoding, ForwardPassModel(*shared, factors.prefilling, deployment.network)

        self.decode_pass, self.prefill_pass = timers(model, parallelism)
        self._pass_times = InterpolatedPassTimes(self.decode_pass, self.prefill_pass, self._ranks, 1 + self._drafts)
        drafter = speculation and speculation.drafter
        self._drafter = drafter and InterpolatedPassTimes(*timers(drafter, deployment.draft_parallelism), self._ranks)
        self._launch_seconds = _launch_seconds(deployment, overheads)
        self._each_step = _fixed_step_seconds(deployment, overheads)
        self._each_peer = (parallelism.tp - 1) * overheads.peer_us / 1e6
        self._bubble = 1 + overheads.pipeline_bubble * (1 - 1 / parallelism.pp)
        self._overhead, self._decoding = cache(self._overhead_seconds), cache(self._decoding_line)

    def seconds(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        if self._stages > 1:
            return self._pipelined(decodes, context, chunks)
        if not chunks:
            intercept, slope = self._decoding(decodes, int(context).bit_length())
            return intercept + slope * context
        if self._ranks == 1:
            return self._pass(decodes, context, chunks)
        own = _heaviest(chunks, self._ranks)
        return self._pass(decodes, context, own, sum(n for n, _ in chunks) - sum(n for n, _ in own))

    def pass_seconds(self, batch: Batch) -> float:
        """The time of one pass over a microbatch, or over that batch on every rank."""
        chunks = [(chunk.tokens, chunk.context) for chunk in batch.chunks for _ in range(chunk.count)]
        decodes, others = batch.decodes * self._ranks, (self._ranks - 1) * sum(tokens for tokens, _ in chunks)
        if chunks:
            return self._pass(decodes, batch.context, chunks, others)
        return self._decode_pass(decodes, batch.context)

    def as_checked(self, batch: Batch) -> Batch:
        """The batch with its drafted tokens, as the model verifies it."""
        return Batch(batch.decodes, batch.context, batch.chunks, 1 + self._drafts)

    def _pipelined(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        """The time of a step that is dealt into one microbatch a stage. The slowest sets the pace, with bubbles."""
        share, bubble = -(-decodes // self._stages), self._bubble if decodes + len(chunks) > 1 else 1
        if chunks:
            return bubble * self._pass(share, context, _heaviest(chunks, self._stages))
        return bubble * self._decode_pass(share, context)

    def _decode_pass(self, decodes: int, context: float) -> float:
        intercept, slope = self._decoding(decodes, int(context).bit_length())
        return intercept + slope * context

    def _decoding_line(self, decodes: int, octave: int) -> tuple[float, float]:
        """The intercept and slope of a decode step's time against context. Most steps are such, so this is cached."""
        intercept, slope = self._pass_times.decoding(decodes, octave)
        intercept += self._overhead(-(-decodes // self._ranks))
        if self._drafts:
            drafting, growth = self._drafter.decoding(decodes, octave) if self._drafter else (0, 0)
            each_draft = drafting + (self.overheads.draft_us / 1e6 if self._drafter else 0)
            intercept += self._drafts * each_draft + self.overheads.verify_ms / 1e3
            slope += self._drafts * growth
        return intercept / self._accepted, slope / self._accepted

    def _pass(self, decodes: int, context: float, chunks: Sequence[PromptChunk], others: int = 0) -> float:
        own, device = -(-decodes // self._ranks), self._pass_times.with_prompts(decodes, context, chunks, others)
        if device < self._launch_seconds and own + sum(tokens for tokens, _ in chunks) > self._graph_tokens:
            device = self._launch_seconds
        if self._drafter:
            device += self._drafter.with_prompts(0, 0, chunks, others)
        if self._drafts and decodes:  # of the checking that this pass holds, one token's share counts
            intercept, slope = self._pass_times.decoding(decodes, int(context).bit_length())
            device += self._decode_pass(decodes, context) - intercept - slope * context - self._overhead(own)
        return device + self._overhead(own + len(chunks))

    def _overhead_seconds(self, sequences: int) -> float:
        reduced = min(sequences * (1 + self._drafts), _SMALL_ALL_REDUCE_TOKENS)
        return self._each_step + sequences * self.overheads.sequence_us / 1e6 + reduced * self._each_peer


def _launch_seconds(deployment: Deployment, overheads: Overheads) -> float:
    """The seconds in which the host can launch a pass, kernel by kernel."""
    launches = len(deployment.model.layers) * overheads.launch_us
    launches += _count_unfused_router_layers(deployment) * overheads.routing_launch_us
    if deployment.engine.spec.policy.async_scheduling:
        launches *= overheads.launch_overlap_share
    if deployment.speculation:
        launches += _count_recurrent_or_sparse_layers(deployment) * overheads.speculating_launch_us
    return launches / 1e6


def _fixed_step_seconds(deployment: Deployment, overheads: Overheads) -> float:
    model, parallelism = deployment.model, deployment.parallelism
    in_layers = _count_unfused_router_layers(deployment) * overheads.routing_us
    if parallelism.width > 2 and not deployment.gpu.joins_by_nvlink(parallelism.width):
        in_layers += len(model.layers) * overheads.pcie_us
    moe_layers = sum(count for layer, count in model.kinds if layer.experts)
    in_layers += moe_layers * (parallelism.dp_attention - 1) * overheads.lockstep_us
    return overheads.step_ms / 1e3 + in_layers / 1e6


def _count_recurrent_or_sparse_layers(deployment: Deployment) -> int:
    """The number of layers that recur or have an indexer, either of which takes dozens of small kernels."""
    mixers = (mixer for layer in deployment.model.layers for mixer in layer.mixers if not isinstance(mixer, Attention))
    return sum(isinstance(mixer, Recurrent) or mixer.index_heads > 0 for mixer in mixers)


def _count_unfused_router_layers(deployment: Deployment) -> int:
    """The number of MoE layers whose routing takes kernels of its own."""
    if has_fused_experts(deployment):
        return 0
    return sum(count for layer, count in deployment.model.kinds if layer.experts and layer.experts.biased)


def _heaviest(chunks: Sequence[PromptChunk], count: int) -> list[PromptChunk]:
    """The chunks of the busiest of `count` ranks or microbatches, when each chunk goes to the least busy."""
    if len(chunks) <= count:
        return [max(chunks)]
    lanes: list[list[PromptChunk]] = [[] for _ in range(count)]
    loads = [0] * count
    for chunk in sorted(chunks, reverse=True):
        lightest = loads.index(min(loads))
        lanes[lightest].append(chunk)
        loads[lightest] += chunk[0]
    return lanes[loads.index(max(loads))]
