"""How long an engine's step takes: calibrated kernel time from tables, plus what the engine adds."""

from collections.abc import Sequence
from functools import cache

from ...catalog.overheads import Overheads
from ..step.interpolation import curve, lines
from ..step.stepper import Batch, Chunk, StepTimer

PromptChunk = tuple[int, int]  # the tokens to compute, and those already cached before them

_SMALL_ALL_REDUCE_TOKENS = 128


class StepTimes:
    def __init__(self, stepper: StepTimer, overheads: Overheads) -> None:
        self.stepper = stepper
        self.overheads = overheads
        self._tokens = curve(stepper.token_seconds)
        self._head = curve(stepper.head_seconds)
        self._decode = lines(stepper.decode_seconds)
        self._chunk = lines(lambda tokens, context: stepper.chunk_seconds(Chunk(tokens, context)))
        self._overhead = cache(self._overhead_seconds)
        self._decode_only = cache(self._decode_only_terms)
        self._stages = len(stepper.stages)
        model = stepper.model
        self._launching = len(model.layers) * overheads.launch_us / 1e6
        self._each_peer = (stepper.tp - 1) * overheads.peer_us / 1e6
        casts = model.weights == "fp8" and stepper.calibration.gpu.is_native("fp8")
        self._decode_factor = overheads.kernel_factor * (overheads.fp8_factor if casts else 1)
        self._prefill_factor = self._decode_factor * overheads.prefill_factor
        self._prefill_factor *= overheads.moe_prefill_factor if model.is_moe else 1

    def seconds(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        """Under PP a step is dealt into one microbatch a stage, and they go round at the pace of the slowest."""
        decodes = -(-decodes // self._stages)
        if chunks:
            return self._pass(decodes, context, chunks if self._stages == 1 else self._heaviest_microbatch(chunks))
        others, intercept, slope, overhead = self._decode_only(decodes, int(context).bit_length())
        return (others + (intercept + slope * context)) * self._decode_factor + overhead

    def pass_seconds(self, batch: Batch) -> float:
        """Of one microbatch."""
        chunks = [(chunk.tokens, chunk.context) for chunk in batch.chunks for _ in range(chunk.count)]
        return self._pass(batch.decodes, batch.context, chunks)

    def _pass(self, decodes: int, context: float, chunks: Sequence[PromptChunk]) -> float:
        tokens, sequences = decodes, decodes + len(chunks)
        attention = 0.0
        if decodes:
            intercept, slope = self._decode(decodes, int(context).bit_length())
            attention = intercept + slope * context
        for length, cached in chunks:
            tokens += length
            intercept, slope = self._chunk(length, cached.bit_length())
            attention += intercept + slope * cached
        kernels = self._tokens(tokens) + self._head(sequences) + attention
        # No one CUDA graph covers a step with a prompt in it, so it goes no faster than its kernels are launched.
        device = max(kernels * self._prefill_factor, self._launching) if chunks else kernels * self._decode_factor
        return device + self._overhead(sequences)

    def _decode_only_terms(self, decodes: int, octave: int) -> tuple[float, float, float, float]:
        """Most steps hold no prompt, so all that `_pass` would look up for them is kept together."""
        return self._tokens(decodes) + self._head(decodes), *self._decode(decodes, octave), self._overhead(decodes)

    def _overhead_seconds(self, sequences: int) -> float:
        peers = min(sequences, _SMALL_ALL_REDUCE_TOKENS) * self._each_peer
        return peers + self.overheads.step_ms / 1e3 + sequences * self.overheads.sequence_us / 1e6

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
