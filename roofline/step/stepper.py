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
    """`decodes` sequences that each add `queries` tokens to a mean of `context`, and the prompts in their step."""

    decodes: int = 0
    context: int = 0
    chunks: tuple[Chunk, ...] = ()
    queries: int = 1

    @property
    def tokens(self) -> int:
        return self.queries * self.decodes + sum(chunk.count * chunk.tokens for chunk in self.chunks)

    @property
    def sequences(self) -> int:
        """Or rather, the tokens that are sampled from."""
        return self.queries * self.decodes + sum(chunk.count for chunk in self.chunks)


class OperationTime(msgspec.Struct, frozen=True):
    name: str
    op: Operation
    count: int
    seconds: float  # of all `count` together
    source: Provenance


def is_much_borrowed(costs: Iterable[OperationTime]) -> bool:
    return sum(cost.seconds * ((cost.source == "borrowed") - _MUCH_BORROWED) for cost in costs) > 0


class ForwardPassModel:
    """Times batches of one model on one group of GPUs. `routing_skew` is the Zipf exponent of experts' popularity.

    A batch is that of each rank of data-parallel attention. A pass is the sum of five remembered parts, for callers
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
        self.token_seconds = lru_cache(_REMEMBERED)(self._token_seconds)
        self.expert_seconds = lru_cache(_REMEMBERED)(self._expert_seconds)
        self.head_seconds = lru_cache(_REMEMBERED)(self._head_seconds)
        self.decode_seconds = lru_cache(_REMEMBERED)(self._decode_seconds)
        self.chunk_seconds = lru_cache(_REMEMBERED)(self._chunk_seconds)

    def seconds(self, batch: Batch) -> float:
        """Through every pipeline stage in turn."""
        return sum(
            (
                self.token_seconds(batch.tokens),
                self.expert_seconds(batch.tokens * self.parallelism.dp_attention),
                self.head_seconds(batch.sequences),
                self.decode_seconds(batch.decodes, batch.context, batch.queries),
                *map(self.chunk_seconds, batch.chunks),
            )
        )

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
        return self.parallelism.width * energy

    def source(self, batch: Batch) -> Provenance:
        """That of the card's timings, unless the model's own matmuls are largely borrowed."""
        if self.model.gguf_type and not self.calibration.spec:
            return "borrowed"
        matmuls = (cost for cost in self.breakdown(batch) if isinstance(cost.op, Gemm | Moe))
        return "borrowed" if is_much_borrowed(matmuls) else self.calibration.source

    def description(self, batch: Batch) -> str:
        partly = self.source(batch) != self.calibration.source
        return self.calibration.description + f", but with {self.model.precision} matmuls borrowed" * partly

    def caveats(self, batch: Batch) -> list[str]:
        """What a reader of the time should know: borrowed efficiency, and formats that the card only emulates."""
        calibration, gpu = self.calibration, self.calibration.gpu
        costs = self.breakdown(batch)
        second_hand: dict[str, dict[str, None]] = defaultdict(dict)
        for cost in costs:
            if (origin := calibration.origin_of(cost.op)) != cost.source:
                second_hand[origin][_kind(cost.op)] = None
        caveats = [f"Efficiency is {origin} for {', '.join(kinds)}." for origin, kinds in second_hand.items()]
        links, width = (
            {cost.source for cost in costs if cost.name in ("all-reduce", "dispatch")},
            self.parallelism.width,
        )
        if links - {"probed", "spec"} and not gpu.joins_by_nvlink(width):
            bridge = " With NVLink bridges, give --link bridge." * (width <= (gpu.nvlink_gpus or 0))
            caveats.append(
                f"All-reduce is timed as on a {'well-wired' if gpu.peer_to_peer else 'slow'} PCIe {gpu.pcie_generation}"
                f" host. Beyond two cards, hosts differ fivefold by their topology: probe yours.{bridge}"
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
        layers = sum(count * self._total(self._token_work(layer, tokens)) for layer, count in self._kinds)
        return layers + sum(self._total(handover_work(tokens, self.model.hidden)) for _ in self.stages[1:])

    def _expert_seconds(self, tokens: int) -> float:
        return sum(count * self._total(self._expert_work(layer, tokens)) for layer, count in self._kinds)

    def _head_seconds(self, sequences: int) -> float:
        head = self.stages[-1].head
        return self._total(head_work(head, sequences, self.tp)) if head and sequences else 0.0

    def _decode_seconds(self, decodes: int, context: int, queries: int = 1) -> float:
        batch = Batch(decodes, context, queries=queries)
        return sum(count * self._total(self._decode_work(layer, batch)) for layer, count in self._kinds)

    def _chunk_seconds(self, chunk: Chunk) -> float:
        return sum(count * self._total(chunk_work(layer, chunk, self.kv_dtype)) for layer, count in self._kinds)

    def _layer_work(self, layer: Layer, batch: Batch) -> Iterator[Work]:
        yield from self._token_work(layer, batch.tokens)
        yield from self._expert_work(layer, batch.tokens * self.parallelism.dp_attention)
        yield from self._decode_work(layer, batch)
        for chunk in batch.chunks:
            yield from chunk_work(layer, chunk, self.kv_dtype)

    def _token_work(self, layer: Layer, tokens: int) -> Iterable[Work]:
        return token_work(layer, tokens, self.tp, self._needs_cast) if tokens else ()

    def _expert_work(self, layer: Layer, tokens: int) -> Iterable[Work]:
        return expert_work(layer, tokens, self.parallelism, self.routing_skew) if tokens else ()

    def _decode_work(self, layer: Layer, batch: Batch) -> Iterable[Work]:
        if not batch.decodes:
            return ()
        return decode_work(layer, batch.decodes, max(1, batch.context), self.kv_dtype, batch.queries)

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
        seconds = self.calibration.seconds(work.op) * self._stretch(work) + self._network.added_to(work.op)
        return seconds if self.calibration.spec else max(seconds, SHORTEST_KERNEL)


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
