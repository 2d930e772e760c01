"""Simulates a fleet of like replicas, and keeps each result, since a search asks for the same run many times."""

import math
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from ..simulation.event_loop import EventLoop
from ..simulation.router import RouterName
from ..simulation.scheduler import SchedulerConfig, SchedulerStats
from ..workload.arrivals import ReplicaGroup, Traffic, TrafficGenerator
from ..workload.lengths import GOLDEN_RATIO
from ..workload.metrics import Metrics
from ..workload.slo import Targets
from ..workload.workload import Workload
from .estimate import SteadyState

# A group of a large fleet's replicas stands for all of them. It holds so many requests in flight, within these sizes.
_REQUESTS_IN_A_GROUP = 192
_GROUP_SIZES = 3, 32
_REPLICAS_SHARING_A_LOG = 64  # more, because a log's rows cannot be told that their last turn ran outside the group
_SAMPLE_SIZES = 1, 2, 4  # a run that is too close to a target gets the next sample of traffic
_UNLOADED_REQUESTS = 200
_BACKLOG = 1.25  # clients, over the requests that can run at once
_QUEUED_SHARE = 0.05  # of their wait for a reply, which shows that there was a queue

_Run = tuple[Workload, int, float]  # with its replicas and its headroom


class SimulationResult(Metrics):
    def __init__(self, loop: EventLoop, *samples: Traffic) -> None:
        super().__init__(*samples)
        self.stats, self.replicas = loop.stats, len(loop.replicas)


class FleetSimulator:
    """In every method, `headroom` multiplies the rate of an open loop."""

    def __init__(
        self,
        config: SchedulerConfig,
        max_length: int,
        router: RouterName,
        prefill_only: bool = False,
        acceptance_jitter: float = 0.0,
    ) -> None:
        """Under speculative decoding, a reply's steps differ from their mean by up to `acceptance_jitter`."""
        self.config, self.max_length, self.router = config, max_length, router
        self.prefill_only, self.acceptance_jitter = prefill_only, acceptance_jitter
        self.requests_simulated = 0
        self._results: dict[_Run, SimulationResult] = {}
        self._paused: dict[_Run, EventLoop] = {}
        self.run_unloaded = cache(self._run_unloaded)
        self._max_throughput_uncached = cache(self._measure_uncached)
        self._max_throughput_with_hits = cache(self._measure_with_hits)

    def run(self, workload: Workload, replicas: int, headroom: float = 1.0) -> SimulationResult:
        """The result of every sample of traffic that has been simulated for this run, which is at least one."""
        if (key := (workload, replicas, headroom)) not in self._results:
            self._add_sample(*key)
        return self._results[key]

    def run_until_significant(
        self, targets: Targets, workload: Workload, replicas: int, headroom: float = 1.0
    ) -> SimulationResult:
        """The result once the targets are clearly met or missed, or once the last sample has been added."""
        result = self.run(workload, replicas, headroom)
        while _can_resample(workload) and len(result.samples) < len(_SAMPLE_SIZES) and targets.is_close(result):
            self._add_sample(workload, replicas, headroom)
            result = self.run(workload, replicas, headroom)
        return result

    def passes_once(self, targets: Targets, workload: Workload, replicas: int, headroom: float = 1.0) -> bool:
        """Whether one sample meets the targets. The run is paused as soon as too many requests have missed one."""
        if (key := (workload, replicas, headroom)) not in self._results and key not in self._paused:
            self._add_sample(*key, targets)
        return key in self._results and not targets.misses(self._results[key])

    def max_throughput(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        """The requests a second that saturate one replica. For chats, that depends on the fleet's cache hits."""
        if workload.has_chats and workload.design_rate:
            return self._max_throughput_with_hits(workload, replicas, headroom)
        return self.max_throughput_uncached(workload)

    def max_throughput_uncached(self, workload: Workload) -> float:
        """The same if no chat were ever found in a cache, which does not depend on how the requests arrive."""
        return self._max_throughput_uncached(workload.as_closed_loop(1, think_time=0, seed=0, conversations=None))

    def is_saturated(self, workload: Workload, replicas: int, headroom: float) -> bool:
        each = (workload.design_rate or 0) * headroom / replicas
        if not each or each <= self.max_throughput_uncached(workload):
            return False
        return each > self.max_throughput(workload, replicas, headroom)

    def max_throughput_as_in(self, result: SimulationResult, workload: Workload) -> float:
        """The requests a second that saturate one replica if requests get the cache hits that they got in `result`."""
        sample = result.samples[0]
        requests = sorted(sample.requests[sample.scored], key=lambda request: request.replica)

        def replayed(clients: int) -> Traffic:
            scored = slice(clients, clients + math.ceil(2 * clients / len(requests)) * len(requests))
            places = range(-clients, scored.stop + 2 * clients)
            return Traffic([requests[place % len(requests)].with_known_hit() for place in places], scored, clients)

        return self._saturate(workload, replayed)

    def cache_tokens(self, workload: Workload, simulated: int, replicas: int) -> float:
        """The tokens that the prefix caches of the simulated replicas hold between them."""
        pool, tokens = self.config.pool, workload.mean_length
        token_bytes = pool.sequence_bytes(math.ceil(tokens / pool.block_size), 0) / tokens
        return simulated * max(pool.capacity, pool.host_capacity) / token_bytes

    def _event_loop(self, traffic: Traffic, simulated: int, replicas: int, stats: SchedulerStats | None) -> EventLoop:
        return EventLoop(self.config, self._prepared(traffic), simulated, self.router, stats)

    def _prepared(self, traffic: Traffic) -> Traffic:
        """The traffic, with each reply's length turned into the steps that this kind of replica spends on it."""
        self.requests_simulated += len(traffic.requests)
        for request in traffic.requests if self.prefill_only else ():
            request.output_len = 1
        for place, request in enumerate(traffic.requests if self.acceptance_jitter else ()):
            room = self.max_length - request.input_len - request.output_len
            most = min(self.acceptance_jitter * request.output_len, room)
            request.output_len += round(most * (2 * (place * GOLDEN_RATIO % 1) - 1))
        return traffic

    def _add_sample(self, workload: Workload, replicas: int, headroom: float, targets: Targets | None = None) -> None:
        before = self._results.get(key := (workload, replicas, headroom))
        samples = before.samples if before else ()
        if not (loop := self._paused.pop(key, None)):
            simulated, traffic = self._traffic(workload, replicas, headroom, len(samples))
            loop = self._event_loop(traffic, simulated, replicas, before.stats if before else None)
        if loop.run(targets.watch(loop.traffic.requests) if targets else None):
            self._results[key] = SimulationResult(loop, *samples, loop.traffic)
        else:
            self._paused[key] = loop

    def _traffic(self, workload: Workload, replicas: int, headroom: float, sample: int) -> tuple[int, Traffic]:
        """The number of replicas to simulate, and the traffic that they get."""
        rate = headroom * (workload.design_rate or 0) / replicas
        in_flight = self._estimate(workload).in_flight(rate) if rate else workload.clients / replicas
        simulated = min(replicas, self._group_size(workload, in_flight, replicas))
        keeps_chats = self.router == "prefix" and workload.has_chats
        group = ReplicaGroup(
            share=simulated / replicas,
            is_dealt_evenly=self.router != "random" and not keeps_chats,
            keeps_chats=keeps_chats,
            cache_tokens=self.cache_tokens(workload, simulated, replicas),
        )
        if simulated == 1 < replicas:
            group = ReplicaGroup(share=1 / replicas)
        generator = TrafficGenerator(workload, self.max_length, group, sample, _SAMPLE_SIZES[sample])
        if rate:
            return simulated, generator.open_loop(rate * simulated, in_flight * simulated)
        return simulated, generator.closed_loop(math.ceil(workload.clients * simulated / replicas))

    def _estimate(self, workload: Workload) -> SteadyState:
        return SteadyState(self.config, workload, workload.shared_prefix, self.prefill_only)

    def _group_size(self, workload: Workload, in_flight: float, replicas: int) -> int:
        if workload.follows_ids and workload.has_chats:
            return _REPLICAS_SHARING_A_LOG
        # A client that sends again at once finds its own replica the least busy, so replicas do not interact.
        if not (workload.design_rate or workload.think_time) and self.router in ("least-busy", "prefix"):
            return 1
        return usual_group_size(in_flight)

    def _run_unloaded(self, workload: Workload) -> SimulationResult:
        """The result of sending one request at a time, which no number of replicas can improve on."""
        generator = TrafficGenerator(replace(workload, think_time=0), self.max_length, ReplicaGroup())
        traffic = generator.benchmark_loop(1, workload.turns * math.ceil(_UNLOADED_REQUESTS / workload.turns))
        return _finished(self._event_loop(traffic, 1, 1, None))

    def _measure_uncached(self, workload: Workload) -> float:
        generator = TrafficGenerator(workload, self.max_length, ReplicaGroup())

        def uncached(clients: int) -> Traffic:
            traffic = generator.steady_loop(clients, in_step=False)
            for request in traffic.requests if workload.has_chats else ():
                request.content, request.has_history = traffic.common, False
            return traffic

        return self._saturate(workload, uncached)

    def _measure_with_hits(self, workload: Workload, replicas: int, headroom: float) -> float:
        return self.max_throughput_as_in(self.run(workload, replicas, headroom), workload)

    def _saturate(self, workload: Workload, traffic_of: Callable[[int], Traffic]) -> float:
        """The requests a second of one replica with enough clients to keep a queue."""
        running, most = self._estimate(workload).max_batch, self.config.max_sequences
        while True:
            traffic = traffic_of(clients := min(math.ceil(_BACKLOG * running), most) + 1)
            # The first replies are cut to all lengths, as if the run had long been under way.
            for place, request in enumerate(traffic.requests[:clients], start=1):
                request.output_len = math.ceil(request.output_len * place / clients)
            result = _finished(EventLoop(self.config, self._prepared(traffic)))
            queued = result.statistic("queue_ms", "mean") / result.statistic("latency_ms", "mean")
            if queued > _QUEUED_SHARE or clients > most:
                return result.requests_per_s
            running *= 2  # they share more blocks than was foreseen


def usual_group_size(in_flight: float) -> int:
    return min(max(_GROUP_SIZES[0], math.ceil(_REQUESTS_IN_A_GROUP / in_flight)), _GROUP_SIZES[1])


def _finished(loop: EventLoop) -> SimulationResult:
    loop.run()
    return SimulationResult(loop, loop.traffic)


def _can_resample(workload: Workload) -> bool:
    """Whether another sample would differ. A benchmark or a log is fixed, as are equal requests in a closed loop."""
    if workload.requests or (workload.trace and workload.trace.rate and workload.design_rate):
        return False
    return bool(workload.design_rate) or workload.is_varied
