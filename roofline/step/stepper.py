"""The GPU time of one forward pass over a mixed batch. Nothing that the engine does on the host is in it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import msgspec

from ...catalog.dtypes import MATH_UNIT, Dtype
from ...catalog.models import Layer, Model
from ..arguments import checked
from ..calibration import Calibration, Provenance
from ..operations import PROBE_ROUTING_SKEW, Gemm, Moe, Operation
from ..parallel.parallelism import GPUS_PER_HOST, ONE_GPU, Parallelism
from ..parallel.sharding import Stage, shard
from .forward import Chunk, Work, chunk_work, decode_work, expert_work, handover_work, head_work, token_work
from .network import USUAL_NETWORK, Network

__all__ = ["Batch", "Chunk", "ForwardPassModel", "OperationTime", "Stepper", "is_much_borrowed"]

# Timed alone, a tiny kernel repeats with its code and parameters cached. Between others it takes about this long.
_SHORTEST_KERNEL = 2.5e-6
_MUCH_BORROWED = 0.25  # of their time
_CACHE_SIZE = 2**15
_KIND_NAMES = {
    "gemm": "matmul",
    "moe": "MoE",
    "mla_decode": "MLA decode",
    "elementwise": "small kernels",
    "all_reduce": "all-reduce",
    "copy": "recurrent state",
}


class Batch(msgspec.Struct, frozen=True):
    """One step's batch: `decodes` sequences that each add `queries` tokens to a mean `context`, and prefill chunks."""

    decodes: int = 0
    context: int = 0
    chunks: tuple[Chunk, ...] = ()
    queries: int = 1

    @property
    def tokens(self) -> int:
        return self.queries * self.decodes + sum(chunk.count * chunk.tokens for chunk in self.chunks)

    @property
    def sequences(self) -> int:
        """The number of positions that need logits: each decode's queries, and the last token of each chunk."""
        return self.queries * self.decodes + sum(chunk.count for chunk in self.chunks)


class OperationTime(msgspec.Struct, frozen=True):
    name: str
    op: Operation
    count: int
    seconds: float  # of all `count` together
    source: Provenance


def is_much_borrowed(costs: Iterable[OperationTime]) -> bool:
    costs = list(costs)
    borrowed = sum(cost.seconds for cost in costs if cost.source == "borrowed")
    return borrowed > _MUCH_BORROWED * sum(cost.seconds for cost in costs)


class ForwardPassModel:
    """Times batches of one model on one group of GPUs. `routing_skew` is the Zipf exponent of experts' popularity.

    A batch is that of each rank of data-parallel attention. A pass is the sum of five cached parts, for callers
    that keep tables of their own: the `_seconds` of tokens, experts, head, decoding, and each chunk.
    """

    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        parallelism: Parallelism = ONE_GPU,
        kv_dtype: Dtype | None = None,
        routing_skew: float = PROBE_ROUTING_SKEW,
        stretch: Callable[[Work], float] = lambda _: 1.0,
        network: Network = USUAL_NETWORK,
    ) -> None:
        """`stretch` is how much longer an engine's kernel takes than the one that was timed."""
        self._stretch, self._network = stretch, network
        self.model = model
        self.calibration = calibration
        self.parallelism, self.tp = parallelism, parallelism.tp
        self.routing_skew = routing_skew
        self.kv_dtype = model.cache_dtype(kv_dtype)
        self.stages = shard(model, parallelism)
        self._kinds = list(Counter(layer for stage in self.stages for layer in stage.layers).items())
        self.token_seconds = lru_cache(_CACHE_SIZE)(self._token_seconds)
        self.expert_seconds = lru_cache(_CACHE_SIZE)(self._expert_seconds)
        self.head_seconds = lru_cache(_CACHE_SIZE)(self._head_seconds)
        self.decode_seconds = lru_cache(_CACHE_SIZE)(self._decode_seconds)
        self.chunk_seconds = lru_cache(_CACHE_SIZE)(self._chunk_seconds)

    def seconds(self, batch: Batch) -> float:
        """The time of one pass, through every pipeline stage in turn."""
        parts = (
            self.token_seconds(batch.tokens),
            self.expert_seconds(batch.tokens * self.parallelism.dp_attention),
            self.head_seconds(batch.sequences),
            self.decode_seconds(batch.decodes, batch.context, batch.queries),
            *map(self.chunk_seconds, batch.chunks),
        )
        return sum(parts)

    def breakdown(self, batch: Batch) -> list[OperationTime]:
        """The time of one pass, operation by operation."""
        counts: Counter[Work] = Counter()
        for layer, count in self._kinds:
            for work in self._layer_work(layer, batch):
                counts[work] += count
        counts.update(work for stage in self.stages for work in self._exit_work(stage, batch))
        seconds, source = self._work_seconds, self.calibration.source_of
        return [OperationTime(*work, count, count * seconds(work), source(work.op)) for work, count in counts.items()]

    def joules(self, batch: Batch) -> float | None:
        """The energy of one pass over all the GPUs, if the card's power was measured."""
        energy = 0.0
        for cost in self.breakdown(batch):
            if (watts := self.calibration.watts(cost.op)) is None:
                return None
            energy += watts * cost.seconds
        return self.parallelism.width * energy

    def source(self, batch: Batch) -> Provenance:
        """The source of the card's timings, or `borrowed` if the model's own matmuls largely are."""
        if self.model.gguf_type and not self.calibration.spec:
            return "borrowed"
        matmuls = (cost for cost in self.breakdown(batch) if isinstance(cost.op, Gemm | Moe))
        return "borrowed" if is_much_borrowed(matmuls) else self.calibration.source

    def description(self, batch: Batch) -> str:
        if self.source(batch) == self.calibration.source:
            return self.calibration.description
        return f"{self.calibration.description}, but with {self.model.precision} matmuls borrowed"

    def caveats(self, batch: Batch) -> list[str]:
        """Warnings about the pass's time, such as borrowed efficiency and formats that the card only emulates."""
        gpu, width = self.calibration.gpu, self.parallelism.width
        costs = self.breakdown(batch)
        second_hand: dict[str, dict[str, None]] = defaultdict(dict)
        for cost in costs:
            if (origin := self.calibration.origin_of(cost.op)) != cost.source:
                second_hand[origin][_kind(cost.op)] = None
        caveats = [f"Efficiency is {origin} for {', '.join(kinds)}." for origin, kinds in second_hand.items()]
        links = {cost.source for cost in costs if cost.name in ("all-reduce", "dispatch")}
        if links - {"probed", "spec"} and not gpu.joins_by_nvlink(width):
            bridge = " With NVLink bridges, give --link bridge." if width <= (gpu.nvlink_gpus or 0) else ""
            caveats.append(
                f"All-reduce is timed as on a {'well-wired' if gpu.peer_to_peer else 'slow'} PCIe {gpu.pcie_generation}"
                f" host. With more than two cards, its speed differs fivefold between hosts, depending on their PCIe"
                f" topology, so measure yours with `roofcast probe`.{bridge}"
            )
        if self.model.gguf_type:
            caveats = ["No probe times GGUF kernels. Their speed is a formula, fitted to llama.cpp of February 2025."]
        elif self.model.weights != "fp32" and not gpu.is_native(self.model.weights):
            caveats.append(f"{gpu.name} keeps {self.model.weights} weights small but computes on them at 16 bits.")
        if self.model.unchecked:
            caveats.append(f"The catalog's entry for {self.model.name} has not been checked against its config.")
        if width > GPUS_PER_HOST:
            caveats.append(f"Each layer spans hosts, whose network is taken to be {self._network} (--network).")
        return caveats

    def _token_seconds(self, tokens: int) -> float:
        if not tokens:
            return 0.0
        layers = self._over_layers(lambda layer: token_work(layer, tokens, self.tp, self._needs_cast))
        return layers + sum(self._total(handover_work(tokens, self.model.hidden)) for _ in self.stages[1:])

    def _expert_seconds(self, tokens: int) -> float:
        if not tokens:
            return 0.0
        return self._over_layers(lambda layer: expert_work(layer, tokens, self.parallelism, self.routing_skew))

    def _head_seconds(self, sequences: int) -> float:
        head = self.stages[-1].head
        return self._total(head_work(head, sequences, self.tp)) if head and sequences else 0.0

    def _decode_seconds(self, decodes: int, context: int, queries: int = 1) -> float:
        if not decodes:
            return 0.0
        return self._over_layers(lambda layer: decode_work(layer, decodes, max(1, context), self.kv_dtype, queries))

    def _chunk_seconds(self, chunk: Chunk) -> float:
        return self._over_layers(lambda layer: chunk_work(layer, chunk, self.kv_dtype))

    def _over_layers(self, work_of: Callable[[Layer], Iterable[Work]]) -> float:
        return sum(count * self._total(work_of(layer)) for layer, count in self._kinds)

    def _layer_work(self, layer: Layer, batch: Batch) -> Iterator[Work]:
        if tokens := batch.tokens:
            yield from token_work(layer, tokens, self.tp, self._needs_cast)
            yield from expert_work(layer, tokens * self.parallelism.dp_attention, self.parallelism, self.routing_skew)
        if batch.decodes:
            yield from decode_work(layer, batch.decodes, max(1, batch.context), self.kv_dtype, batch.queries)
        for chunk in batch.chunks:
            yield from chunk_work(layer, chunk, self.kv_dtype)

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
        return sum(map(self._work_seconds, works))

    def _work_seconds(self, work: Work) -> float:
        seconds = self.calibration.seconds(work.op) * self._stretch(work) + self._network.added_to(work.op)
        return seconds if self.calibration.spec else max(seconds, _SHORTEST_KERNEL)


class Stepper(ForwardPassModel):
    """A ForwardPassModel for the API, which takes the sizes of its parallelism one by one."""

    @checked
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
