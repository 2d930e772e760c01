"""How long an engine's step takes: calibrated kernel time from tables, plus what the engine adds."""

from collections.abc import Sequence
from functools import cache, partial

from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..step.interpolation import curve, lines
from ..step.stepper import Batch, Chunk, StepTimer
from .kernels import KernelFactors
from .setup import Deployment

PromptChunk = tuple[int, int]  # the tokens to compute, and those already cached before them

_SMALL_ALL_REDUCE_TOKENS = 128


class StepTimes:
    def __init__(
        self, deployment: Deployment, calibration: Calibration, overheads: Overheads, graph_tokens: int
    ) -> None:
        """A step of up to `graph_tokens` is replayed from CUDA graphs, whether or not it holds a prompt."""
        model, gpu, parallelism = deployment.model, deployment.gpu, deployment.parallelism
        self.overheads, self._graph_tokens, self._stages = overheads, graph_tokens, parallelism.pp
        biased = sum(count for layer, count in model.kinds if layer.experts and layer.experts.biased)
        factors = KernelFactors(deployment, overheads)
        timer = partial(StepTimer, model, calibration, parallelism, deployment.setup.kv_dtype, overheads.routing_skew)
        self.stepper, prefilling = timer(factors.decoding), timer(factors.prefilling)
        self._tokens, self._tokens_with_prompts = curve(self.stepper.token_seconds), curve(prefilling.token_seconds)
        self._head = curve(self.stepper.head_seconds)
        self._decode = lines(self.stepper.decode_seconds)
        self._chunk = lines(lambda tokens, context: prefilling.chunk_seconds(Chunk(tokens, context)))
        self._overhead = cache(self._overhead_seconds)
        self._decode_only = cache(self._decode_only_terms)
        launches = len(model.layers) * overheads.launch_us + biased * overheads.routing_launch_us
        overlaps = deployment.engine.sheet.policy.overlaps
        self._launching = launches / 1e6 * (overheads.launch_overlap_share if overlaps else 1)
        self._each_peer = (parallelism.tp - 1) * overheads.peer_us / 1e6
        over_pcie = parallelism.tp > 2 and not gpu.joins_by_nvlink(parallelism.tp)
        self._each_step = (biased * overheads.routing_us + over_pcie * len(model.layers) * overheads.pcie_us) / 1e6
        self._bubble = 1 + overheads.pipeline_bubble * (1 - 1 / parallelism.pp)

    def seconds(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        if self._stages > 1:
            return self._pipelined(decodes, context, chunks)
        return self._pass(decodes, context, chunks) if chunks else self._decode_pass(decodes, context)

    def pass_seconds(self, batch: Batch) -> float:
        """Of one microbatch."""
        chunks = [(chunk.tokens, chunk.context) for chunk in batch.chunks for _ in range(chunk.count)]
        return (
            self._pass(batch.decodes, batch.context, chunks)
            if chunks
            else self._decode_pass(batch.decodes, batch.context)
        )

    def _pipelined(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        """A step is dealt into one microbatch a stage. They go round at the pace of the slowest, with gaps."""
        share, bubble = -(-decodes // self._stages), self._bubble if decodes + len(chunks) > 1 else 1
        if chunks:
            return bubble * self._pass(share, context, self._heaviest_microbatch(chunks))
        return bubble * self._decode_pass(share, context)

    def _decode_pass(self, decodes: int, context: float) -> float:
        others, intercept, slope, overhead = self._decode_only(decodes, int(context).bit_length())
        return others + intercept + slope * context + overhead

    def _pass(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        tokens, sequences = decodes, decodes + len(chunks)
        decoding = prompts = 0.0
        if decodes:
            intercept, slope = self._decode(decodes, int(context).bit_length())
            decoding = intercept + slope * context
        for length, cached in chunks:
            tokens += length
            intercept, slope = self._chunk(length, cached.bit_length())
            prompts += intercept + slope * cached
        device = self._tokens_with_prompts(tokens) + self._head(sequences) + decoding + prompts
        if tokens > self._graph_tokens and device < self._launching:
            device = self._launching
        return device + self._overhead(sequences)

    def _decode_only_terms(self, decodes: int, octave: int) -> tuple[float, float, float, float]:
        """Most steps hold no prompt, so all that would be looked up for them is kept together."""
        return self._tokens(decodes) + self._head(decodes), *self._decode(decodes, octave), self._overhead(decodes)

    def _overhead_seconds(self, sequences: int) -> float:
        host = self.overheads.step_ms / 1e3 + sequences * self.overheads.sequence_us / 1e6
        return host + self._each_step + min(sequences, _SMALL_ALL_REDUCE_TOKENS) * self._each_peer

    def _heaviest_microbatch(self, chunks: Sequence[PromptChunk]) -> list[PromptChunk]:
        if len(chunks) <= self._stages:
            return [max(chunks)]
        lanes: list[list[PromptChunk]] = [[] for _ in range(self._stages)]
        loads = [0] * self._stages
        for chunk in sorted(chunks, reverse=True):
            lightest = loads.index(min(loads))
            lanes[lightest].append(chunk)
            loads[lightest] += chunk[0]
        return lanes[loads.index(max(loads))]
