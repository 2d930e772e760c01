"""How long an engine's step takes: calibrated kernel time from tables, plus what the engine and its host add."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from ...catalog.overheads import BATCH_KNOTS, PROMPT_KNOTS, Overheads
from ..calibration import Calibration
from ..operations import PROBE_ROUTING_SKEW
from ..step.stepper import Batch, ForwardPassModel
from ..step.tables import InterpolatedPassTimes, PromptChunk
from .host import Host, HostPart
from .kernel_slowdown import unfused_router_layers
from .setup import Deployment

_LOGIT_BYTES = 4


class Slowdown(NamedTuple):
    """Factors on the three parts of a step, which turn a server into a slower or a faster one."""

    decode: float = 1.0
    prefill: float = 1.0  # on the time that prompts add
    host: float = 1.0


class _DecodeLine(NamedTuple):
    """The seconds of a decode step against its mean context, and the least that the host allows."""

    intercept: float
    slope: float
    floor: float


class EngineStepModel:
    """The time of a simulated step, which yields one token a sequence. Under speculation, that is part of a step."""

    def __init__(
        self, deployment: Deployment, calibration: Calibration, overheads: Overheads, graph_tokens: int
    ) -> None:
        """A step of up to `graph_tokens` is replayed from CUDA graphs, whether or not it holds a prompt."""
        parallelism, speculation = deployment.parallelism, deployment.speculation
        self._deployment, self.overheads, self._graph_tokens = deployment, overheads, graph_tokens
        self._stages, self._ranks = deployment.microbatches, parallelism.dp_attention
        self._drafts, self._accepted = (speculation.tokens, speculation.acceptance_length) if speculation else (0, 1.0)
        factors = deployment.engine.kernel_factors(deployment, calibration, overheads)
        shared = deployment.kv_dtype, PROBE_ROUTING_SKEW, factors, deployment.network
        self.forward_pass = ForwardPassModel(deployment.model, calibration, parallelism, *shared)
        self._pass_times = InterpolatedPassTimes(self.forward_pass, self._ranks, 1 + self._drafts)
        self._drafter = None
        if speculation and speculation.drafter:
            drafter = ForwardPassModel(speculation.drafter, calibration, deployment.draft_parallelism, *shared)
            self._drafter = InterpolatedPassTimes(drafter, self._ranks)
        self._each_step = _fixed_step_seconds(deployment, overheads)
        logits = _LOGIT_BYTES * deployment.model.vocab / deployment.gpu.bandwidth
        self._each_sequence = overheads.sequence_us / 1e6 + overheads.logit_passes * logits
        self._bubble = 1 + overheads.pipeline_bubble * (1 - 1 / parallelism.pp)
        self._by_batch = _correction(BATCH_KNOTS, overheads.by_batch)
        self._by_prompt = _correction(PROMPT_KNOTS, overheads.by_prompt)
        self._on_gpu = cache(self._gpu_line)
        self._slow_down(Slowdown())

    def slowed(self, slowdown: Slowdown) -> Self:
        """The steps of a server that is so much slower. It shares this one's tables."""
        other = copy(self)
        other._slow_down(slowdown)
        return other

    def _slow_down(self, slowdown: Slowdown) -> None:
        self.slowdown, self._decoding = slowdown, cache(self._decoding_line)
        self.host = Host(self._deployment, self.overheads, self._graph_tokens, slowdown.host)

    def seconds(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        if self._stages > 1:
            return self._pipelined(decodes, context, chunks)
        if not chunks:
            intercept, slope, floor = self._decoding(decodes, int(context).bit_length())
            return seconds if (seconds := intercept + slope * context) > floor else floor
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

    def held_up_by(self, batch: Batch) -> HostPart | None:
        """The part of the host that sets the time of this pass, if the GPU does not."""
        prompt_tokens = sum(chunk.count * chunk.tokens for chunk in batch.chunks)
        floors: dict[HostPart, float] = {
            "engine loop": self.host.loop_seconds(batch.decodes, prompt_tokens),
            "API server": self.host.streaming_seconds(batch.decodes * self._ranks * self._stages),
        }
        slowest = max(floors, key=lambda part: floors[part])
        return (
            slowest if floors[slowest] / (1 if prompt_tokens else self._accepted) >= self.pass_seconds(batch) else None
        )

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
        intercept, slope, floor = self._decoding(decodes, int(context).bit_length())
        return max(intercept + slope * context, floor)

    def _gpu_line(self, decodes: int, octave: int) -> tuple[float, float]:
        """The GPU's seconds for a pass that only decodes or checks drafts, as an intercept and a slope."""
        intercept, slope = self._pass_times.decoding(decodes, octave)
        return intercept + self._overhead(-(-decodes // self._ranks)), slope

    def _decoding_line(self, decodes: int, octave: int) -> _DecodeLine:
        """A whole decode step, for each token that it yields. Most steps are such, so this is cached."""
        (intercept, slope), own = self._on_gpu(decodes, octave), -(-decodes // self._ranks)
        if self._drafts:
            drafting, growth = self._drafter.decoding(decodes, octave) if self._drafter else (0, 0)
            intercept += self._drafts * drafting + self.overheads.verify_ms / 1e3
            slope += self._drafts * growth
        factor = self.slowdown.decode * self._by_batch(decodes)
        line = factor * intercept + self.host.idle_seconds(own), factor * slope, self._floor(decodes, 0)
        return _DecodeLine(*(each / self._accepted for each in line))

    def _pass(self, decodes: int, context: float, chunks: Sequence[PromptChunk], others: int = 0) -> float:
        """One pass runs the decodes and the prompts through the same matmuls, so a prompt costs only what it adds."""
        own, decoding = -(-decodes // self._ranks), 0.0
        if decodes:
            intercept, slope = self._on_gpu(decodes, int(context).bit_length())
            decoding = intercept + slope * context
        tokens = chunks[0][0] if len(chunks) == 1 else sum(tokens for tokens, _ in chunks)
        added = self._pass_times.with_prompts(decodes, context, chunks, others) + self._overhead(own + len(chunks))
        added += (self._drafter.with_prompts(0, 0, chunks, others) if self._drafter else 0) - decoding
        decoding = self.slowdown.decode * self._by_batch(decodes) * decoding + self.host.idle_seconds(own)
        seconds = max(decoding + self.slowdown.prefill * self._by_prompt(tokens) * added, self._floor(decodes, tokens))
        if self._drafts and decodes:  # of the checking that this pass holds, one token's share counts
            seconds += self._decode_pass(decodes, context) - decoding
        return seconds

    def _floor(self, decodes: int, prompt_tokens: int) -> float:
        loop = self.host.loop_seconds(-(-decodes // self._ranks), prompt_tokens)
        return max(loop, self.host.streaming_seconds(decodes * self._stages))

    def _overhead(self, sequences: int) -> float:
        return self._each_step + sequences * self._each_sequence


def _correction(knots: Sequence[int], factors: Sequence[float]) -> Callable[[int], float]:
    """A fit's factor at any load, interpolated over the load's logarithm."""
    if not factors:
        return lambda load: 1.0
    return cache(lambda load: float(np.interp(np.log(max(load, 1)), np.log(knots), factors)))


def _fixed_step_seconds(deployment: Deployment, overheads: Overheads) -> float:
    model, parallelism = deployment.model, deployment.parallelism
    in_layers = unfused_router_layers(deployment) * overheads.routing_us
    moe_layers = sum(count for layer, count in model.kinds if layer.experts)
    in_layers += moe_layers * (parallelism.dp_attention - 1) * overheads.lockstep_us
    return overheads.step_ms / 1e3 + in_layers / 1e6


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
