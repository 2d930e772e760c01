"""The GPU time of one forward pass over a mixed batch. Nothing that the engine does on the host is in it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import msgspec

from ...catalog.dtypes import MATH_UNIT, Dtype
from ...catalog.models import Layer, Model
from ..calibration import Calibration, Provenance
from ..operations import PROBE_ROUTING_SKEW, Gemm, Moe, Operation
from ..parallel.parallelism import GPUS_PER_HOST, ONE_GPU, Parallelism
from ..parallel.sharding import Stage, shard
from .forward import Chunk, Work, chunk_work, decode_work, handover_work, head_work, token_work

__all__ = ["Batch", "Chunk", "OperationTime", "StepTimer", "Stepper"]

# Timed alone, a tiny kernel repeats with its code and parameters cached. Between others it takes about this long.
SHORTEST_KERNEL = 2.5e-6
_MUCH_BORROWED = 0.25  # of their time
_REMEMBERED = 2**15
_KIND_NAMES = {
    "gemm": "matmul",
    "moe": "MoE",
    "mla_decode": "MLA decode",
    "elementwise": "small kernels",
    "all_reduce": "all-reduce",
    "copy": "recurrent state",
}


class Batch(msgspec.Struct, frozen=True):
    """`decodes` sequences that each add a token to a mean of `context`, and the prompts that share their step."""

    decodes: int = 0
    context: int = 0
    chunks: tuple[Chunk, ...] = ()

    @property
    def tokens(self) -> int:
        return self.decodes + sum(chunk.count * chunk.tokens for chunk in self.chunks)

    @property
    def sequences(self) -> int:
        return self.decodes + sum(chunk.count for chunk in self.chunks)


class OperationTime(msgspec.Struct, frozen=True):
    name: str
    op: Operation
    count: int
    seconds: float  # of all `count` together
    source: Provenance


class StepTimer:
    """Times batches of one model on one group of GPUs. `routing_skew` is the Zipf exponent of experts' popularity.

    A pass is the sum of four remembered parts, for callers that keep tables of their own: `token_seconds`,
    `head_seconds`, `decode_seconds`, and `chunk_seconds` for each chunk.
    """

    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        parallelism: Parallelism = ONE_GPU,
        kv_dtype: Dtype | None = None,
        routing_skew: float = PROBE_ROUTING_SKEW,
        stretch: Callable[[Work], float] = lambda _: 1.0,
    ) -> None:
        """`stretch` is how much longer an engine's kernel takes than the one that was timed."""
        self._stretch = stretch
        self.model = model
        self.calibration = calibration
        self.parallelism, self.tp = parallelism, parallelism.tp
        self.routing_skew = routing_skew
        self.kv_dtype = model.cache_dtype(kv_dtype)
        self.stages = shard(model, parallelism)
        self._kinds = list(Counter(layer for stage in self.stages for layer in stage.layers).items())
        self.token_seconds = lru_cache(_REMEMBERED)(self._token_seconds)
        self.head_seconds = lru_cache(_REMEMBERED)(self._head_seconds)
        self.decode_seconds = lru_cache(_REMEMBERED)(self._decode_seconds)
        self.chunk_seconds = lru_cache(_REMEMBERED)(self._chunk_seconds)

    def seconds(self, batch: Batch) -> float:
        """Through every pipeline stage in turn."""
        attention = self.decode_seconds(batch.decodes, batch.context) + sum(map(self.chunk_seconds, batch.chunks))
        return self.token_seconds(batch.tokens) + self.head_seconds(batch.sequences) + attention

    def breakdown(self, batch: Batch) -> list[OperationTime]:
        """`seconds`, operation by operation."""
        counts: Counter[Work] = Counter()
        for layer, count in self._kinds:
            for work in self._layer_work(layer, batch):
                counts[work] += count
        counts.update(work for stage in self.stages for work in self._exit_work(stage, batch))
        seconds, source = self._in_a_step, self.calibration.source_of
        return [OperationTime(*work, count, count * seconds(work), source(work.op)) for work, count in counts.items()]

    def joules(self, batch: Batch) -> float | None:
        """Over all the GPUs while they work, if the card's power was measured."""
        energy = 0.0
        for cost in self.breakdown(batch):
            if (watts := self.calibration.watts(cost.op)) is None:
                return None
            energy += watts * cost.seconds
        return self.tp * energy

    def source(self, batch: Batch) -> Provenance:
        """That of the card's timings, unless the model's own matmuls are largely borrowed."""
        matmuls = (cost for cost in self.breakdown(batch) if isinstance(cost.op, Gemm | Moe))
        much = sum(cost.seconds * ((cost.source == "borrowed") - _MUCH_BORROWED) for cost in matmuls) > 0
        return "borrowed" if much else self.calibration.source

    def description(self, batch: Batch) -> str:
        partly = self.source(batch) != self.calibration.source
        return self.calibration.description + f", but with {self.model.weights} matmuls borrowed" * partly

    def caveats(self, batch: Batch) -> list[str]:
        """What a reader of the time should know: borrowed efficiency, and formats that the card only emulates."""
        calibration, gpu = self.calibration, self.calibration.gpu
        costs = self.breakdown(batch)
        second_hand: dict[str, dict[str, None]] = defaultdict(dict)
        for cost in costs:
            if (origin := calibration.origin_of(cost.op)) != cost.source:
                second_hand[origin][_kind(cost.op)] = None
        caveats = [f"Efficiency is {origin} for {', '.join(kinds)}." for origin, kinds in second_hand.items()]
        links = {cost.source for cost in costs if cost.name == "all-reduce"}
        if links - {"probed", "spec"} and not gpu.joins_by_nvlink(self.tp):
            bridge = " With NVLink bridges, give --link bridge." * (self.tp <= (gpu.nvlink_gpus or 0))
            caveats.append(
                f"All-reduce is timed as on a {'well-wired' if gpu.peer_to_peer else 'slow'} PCIe {gpu.pcie_generation}"
                f" host. Beyond two cards, hosts differ fivefold by their topology: probe yours.{bridge}"
            )
        if self.model.weights != "fp32" and not gpu.is_native(self.model.weights):
            caveats.append(f"{gpu.name} keeps {self.model.weights} weights small but computes on them at 16 bits.")
        if self.model.unchecked:
            caveats.append(f"The catalog's entry for {self.model.name} has not been checked against its config.")
        if self.tp > GPUS_PER_HOST:
            caveats.append(f"TP {self.tp} spans hosts, but all-reduce is timed as if within one: expect slower.")
        return caveats

    def _token_seconds(self, tokens: int) -> float:
        if not tokens:
            return 0.0
        layers = sum(count * self._total(self._token_work(layer, tokens)) for layer, count in self._kinds)
        return layers + sum(self._total(handover_work(tokens, self.model.hidden)) for _ in self.stages[1:])

    def _head_seconds(self, sequences: int) -> float:
        head = self.stages[-1].head
        return self._total(head_work(head, sequences, self.tp)) if head and sequences else 0.0

    def _decode_seconds(self, decodes: int, context: int) -> float:
        return sum(count * self._total(self._decode_work(layer, decodes, context)) for layer, count in self._kinds)

    def _chunk_seconds(self, chunk: Chunk) -> float:
        return sum(count * self._total(chunk_work(layer, chunk, self.kv_dtype)) for layer, count in self._kinds)

    def _layer_work(self, layer: Layer, batch: Batch) -> Iterator[Work]:
        yield from self._token_work(layer, batch.tokens)
        yield from self._decode_work(layer, batch.decodes, batch.context)
        for chunk in batch.chunks:
            yield from chunk_work(layer, chunk, self.kv_dtype)

    def _token_work(self, layer: Layer, tokens: int) -> Iterable[Work]:
        return token_work(layer, tokens, self.tp, self.routing_skew, self._needs_cast) if tokens else ()

    def _decode_work(self, layer: Layer, decodes: int, context: int) -> Iterable[Work]:
        return decode_work(layer, decodes, max(1, context), self.kv_dtype) if decodes else ()

    def _exit_work(self, stage: Stage, batch: Batch) -> Iterable[Work]:
        if not batch.tokens:
            return ()
        if stage.head:
            return head_work(stage.head, batch.sequences, self.tp)
        return handover_work(batch.tokens, self.model.hidden)

    def _needs_cast(self, gemm: Gemm) -> bool:
        narrow = MATH_UNIT[gemm.dtype] in ("fp8", "int8", "fp4") and self.calibration.gpu.is_native(gemm.dtype)
        return narrow and not self.calibration.includes_cast(gemm)

    def _total(self, works: Iterable[Work]) -> float:
        return sum(map(self._in_a_step, works))

    def _in_a_step(self, work: Work) -> float:
        seconds = self.calibration.seconds(work.op) * self._stretch(work)
        return seconds if self.calibration.spec else max(seconds, SHORTEST_KERNEL)


class Stepper(StepTimer):
    """For programs, with the parallelism spelt out."""

    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        tp: int = 1,
        pp: int = 1,
        expert_parallel: bool = False,
        kv_dtype: Dtype | None = None,
        routing_skew: float = PROBE_ROUTING_SKEW,
    ) -> None:
        super().__init__(model, calibration, Parallelism(tp, pp, expert_parallel), kv_dtype, routing_skew)


def _kind(op: Operation) -> str:
    name = _KIND_NAMES.get(op.name, op.name.replace("_", " "))
    return f"{op.dtype} {name}" if op.name in ("gemm", "moe", "decode_attention") else name
