"""How long an engine's step takes: calibrated kernel time from tables, plus what the engine adds."""

from collections.abc import Sequence

from ...catalog.schedulers import Overheads
from ..step import Batch, Chunk, Stepper
from . import scheduler
from .interpolation import curve, surface


class StepTimes:
    def __init__(self, stepper: Stepper, overheads: Overheads) -> None:
        self.stepper = stepper
        self.overheads = overheads
        self._tokens = curve(stepper.token_seconds)
        self._head = curve(stepper.head_seconds)
        self._decode = surface(stepper.decode_seconds)
        self._chunk = surface(lambda tokens, context: stepper.chunk_seconds(Chunk(tokens, context)))
        self._stages = len(stepper.stages)
        layers = len(stepper.model.layers)
        self._waiting_for_peers = 2 * layers * overheads.all_reduce_us / 1e6 if stepper.tp > 1 else 0.0
        self._launching = layers * overheads.launch_us / 1e6

    def seconds(self, decodes: int, context: float, chunks: Sequence[scheduler.Chunk]) -> float:
        """Under PP the step is dealt into a microbatch for each stage. They go round together, at the slowest's pace."""
        if self._stages == 1:
            return self._pass(decodes, context, chunks)
        return self._pass(-(-decodes // self._stages), context, self._heaviest_microbatch(chunks))

    def pass_seconds(self, batch: Batch) -> float:
        """Of one microbatch."""
        chunks = [(chunk.tokens, chunk.context) for chunk in batch.chunks for _ in range(chunk.count)]
        return self._pass(batch.decodes, batch.context, chunks)

    def _pass(self, decodes: int, context: float, chunks: Sequence[scheduler.Chunk]) -> float:
        overheads = self.overheads
        tokens, sequences = decodes, decodes + len(chunks)
        attention = self._decode(decodes, context) if decodes else 0.0
        for length, cached in chunks:
            tokens += length
            attention += self._chunk(length, cached)
        kernels = self._tokens(tokens) + self._head(sequences) + attention
        if chunks:  # no CUDA graph covers it, so the device can go no faster than the host launches its kernels
            device = max(kernels * overheads.prefill_factor + self._waiting_for_peers, self._launching)
        else:
            device = kernels * overheads.decode_factor + self._waiting_for_peers
        return device + overheads.step_ms / 1e3 + sequences * overheads.sequence_us / 1e6

    def _heaviest_microbatch(self, chunks: Sequence[scheduler.Chunk]) -> list[scheduler.Chunk]:
        if len(chunks) < 2:
            return list(chunks)
        lanes: list[list[scheduler.Chunk]] = [[] for _ in range(self._stages)]
        loads = [0] * self._stages
        for chunk in sorted(chunks, reverse=True):
            lightest = loads.index(min(loads))
            lanes[lightest].append(chunk)
            loads[lightest] += chunk[0]
        return lanes[loads.index(max(loads))]
