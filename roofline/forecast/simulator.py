"""Simulated runs of a fleet of like replicas. Each is remembered, since a search asks for the same one many times."""

import math
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from ..simulation.event_loop import Clock
from ..simulation.router import RouterName
from ..simulation.scheduler import Server, Totals
from ..workload.arrivals import FleetCell, Source, Traffic
from ..workload.lengths import GOLDEN_RATIO
from ..workload.metrics import Metrics
from ..workload.request import Request
from ..workload.slo import Targets
from ..workload.workload import Workload

# A large fleet is simulated as a cell of its replicas: enough to hold so many requests in flight, within these bounds.
_IN_A_CELL = 192
_CELL_REPLICAS = 3, 32
_REPLICAS_SHARING_A_LOG = 64  # its rows cannot be told that their last turn ran elsewhere
_DRAW_SIZES = 1, 2, 4  # a verdict that is not clear gets the next draw
_CLEAR_BY = 3.0  # standard errors
_SERVED_ALONE = 200
_BACKLOG = 1.25  # clients, over the requests that can run at once
_QUEUED_SHARE = 0.05  # of their wait for a reply, which shows that there was a queue
_LEAST_IDLE_SHARE = 0.05


class Served(Metrics):
    def __init__(self, clock: Clock, *draws: Traffic) -> None:
        super().__init__(*draws)
        self.totals, self.replicas = clock.totals, len(clock.replicas)


class Trials:
    """`headroom` multiplies the rate of an open loop."""

    def __init__(
        self, server: Server, max_length: int, router: RouterName, only_prompts: bool = False, luck: float = 0.0
    ) -> None:
        """With `only_prompts`, each request ends at its first token. A reply takes within `luck` of its usual steps."""
        self.server, self.max_length, self.router = server, max_length, router
        self._only_prompts, self.luck = only_prompts, luck
        self._served: dict[tuple[Workload, int, float], Served] = {}
        self._given_up: dict[tuple[Workload, int, float], Clock] = {}
        self.serve_alone = cache(self._serve_alone)
        self.cold_capacity = cache(self._cold_capacity)
        self._capacity_with_hits = cache(self._measure_with_hits)

    def serve(self, workload: Workload, replicas: int, headroom: float = 1.0) -> Served:
        """All that has been drawn of this run so far."""
        if (key := (workload, replicas, headroom)) not in self._served:
            self._add_a_draw(*key)
        return self._served[key]

    def seems_to_meet(self, targets: Targets, workload: Workload, replicas: int, headroom: float = 1.0) -> bool:
        """On one draw, which is put aside as soon as too many requests have missed a target."""
        if (key := (workload, replicas, headroom)) not in self._served and key not in self._given_up:
            self._add_a_draw(*key, targets)
        return key in self._served and not targets.misses(self._served[key])

    def settle(self, targets: Targets, workload: Workload, replicas: int, headroom: float = 1.0) -> Served:
        """Draws more traffic until the verdict is clear, or is known to be too close to call."""
        served = self.serve(workload, replicas, headroom)
        while _can_be_redrawn(workload) and len(served.draws) < len(_DRAW_SIZES) and is_close(targets, served):
            self._add_a_draw(workload, replicas, headroom)
            served = self.serve(workload, replicas, headroom)
        return served

    def capacity(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        """Requests a second that saturate one replica. With chats, that depends on what the fleet finds cached."""
        if workload.has_chats and workload.design_rate:
            return self._capacity_with_hits(workload, replicas, headroom)
        return self.cold_capacity(workload)

    def is_saturated(self, workload: Workload, replicas: int, headroom: float) -> bool:
        each = (workload.design_rate or 0) * headroom / replicas
        return bool(each) and each > self.cold_capacity(workload) and each > self.capacity(workload, replicas, headroom)

    def _clock(self, traffic: Traffic, simulated: int, replicas: int, totals: Totals | None) -> Clock:
        return Clock(self.server, self._as_run(traffic), simulated, self.router, totals)

    def _as_run(self, traffic: Traffic) -> Traffic:
        for request in traffic.requests if self._only_prompts else ():
            request.reply = 1
        for place, request in enumerate(traffic.requests if self.luck else ()):
            most = min(self.luck * request.reply, self.max_length - request.prompt - request.reply)
            request.reply += round(most * (2 * (place * GOLDEN_RATIO % 1) - 1))
        return traffic

    def _add_a_draw(self, workload: Workload, replicas: int, headroom: float, targets: Targets | None = None) -> bool:
        before = self._served.get(key := (workload, replicas, headroom))
        draws = before.draws if before else ()
        if not (clock := self._given_up.pop(key, None)):
            simulated, traffic = self._traffic(workload, replicas, headroom, len(draws))
            clock = self._clock(traffic, simulated, replicas, before.totals if before else None)
        traffic = clock.traffic
        if ended := clock.run(targets.watch(traffic.requests) if targets else None):
            self._served[key] = Served(clock, *draws, traffic)
        else:
            self._given_up[key] = clock
        return ended

    def _traffic(self, workload: Workload, replicas: int, headroom: float, draw: int) -> tuple[int, Traffic]:
        """How many replicas to simulate, and what comes to them."""
        rate = headroom * (workload.design_rate or 0) / replicas
        in_flight = self._in_flight(workload, rate) if rate else workload.clients / replicas
        simulated = min(replicas, self._cell_replicas(workload, in_flight, replicas))
        sticks = self.router == "prefix" and workload.has_chats
        cell = FleetCell(
            share=simulated / replicas,
            is_dealt_evenly=self.router != "random" and not sticks,
            keeps_chats=sticks,
            cache_tokens=self._cache_tokens(workload, simulated, replicas),
        )
        if simulated == 1 < replicas:
            cell = FleetCell(share=1 / replicas)
        source = Source(workload, self.max_length, cell, draw, _DRAW_SIZES[draw])
        if rate:
            return simulated, source.open_loop(rate * simulated, in_flight * simulated)
        return simulated, source.closed_loop(-(-workload.clients * simulated // replicas))

    def _cache_tokens(self, workload: Workload, simulated: int, replicas: int) -> float:
        pool, token_bytes = self.server.pool, self._bytes(workload.mean_length) / workload.mean_length
        return simulated * max(pool.capacity, pool.host_capacity) / token_bytes

    def _cell_replicas(self, workload: Workload, in_flight: float, replicas: int) -> int:
        if workload.follows_ids and workload.has_chats:
            return _REPLICAS_SHARING_A_LOG
        # A client that sends again at once finds its own replica the least busy, so replicas do not interact.
        if not (workload.design_rate or workload.think_time) and self.router in ("least-busy", "prefix"):
            return 1
        return self._crowd_replicas(in_flight)

    def _crowd_replicas(self, in_flight: float) -> int:
        return min(max(_CELL_REPLICAS[0], math.ceil(_IN_A_CELL / in_flight)), _CELL_REPLICAS[1])

    def _in_flight(self, workload: Workload, rate: float) -> float:
        """Roughly, on one replica, by Little's law."""
        step_time, prompt = self.server.step_time, round(workload.mean_input)
        context, most = prompt + workload.mean_output / 2, self._most_running(workload)
        known = workload.shared_prefix
        prefill = step_time(0, 0, [(prompt - known, known)])
        added = 0 if self.server.receives_caches else max(0, prefill - step_time(0, 0, [(1, 0)])) / self.server.ranks
        reply = 0 if self._only_prompts else workload.mean_output
        idle_share, batch = max(_LEAST_IDLE_SHARE, 1 - rate * added), 1.0
        for _ in range(6):
            batch = min(most, rate * (prefill + reply * step_time(math.ceil(batch), context, ())) / idle_share)
        return batch

    def _most_running(self, workload: Workload) -> int:
        """When they are, on average, half way through their replies."""
        pool, tokens = self.server.pool, round(workload.mean_input + workload.mean_output / 2)
        prefix = workload.shared_prefix // pool.block_size
        common = pool.prefix_bytes(prefix)
        own = max(1, pool.sequence_bytes(max(-(-tokens // pool.block_size), prefix + 1), prefix) - common)
        most = self.server.max_sequences
        if self._only_prompts:  # those of two steps
            most = min(most, 2 * self.server.ranks * math.ceil(self.server.max_tokens / workload.mean_input))
        return max(1, min((pool.capacity - common) // own, most))

    def _bytes(self, tokens: int) -> int:
        return self.server.pool.sequence_bytes(-(-tokens // self.server.pool.block_size), 0)

    def _serve_alone(self, workload: Workload) -> Served:
        """One request at a time: what no number of replicas can improve on."""
        source = Source(replace(workload, think_time=0), self.max_length, FleetCell())
        traffic = source.benchmark_loop(1, workload.turns * math.ceil(_SERVED_ALONE / workload.turns))
        clock = self._clock(traffic, 1, 1, None)
        clock.run()
        return Served(clock, traffic)

    def _cold_capacity(self, workload: Workload) -> float:
        """If no chat were ever found in a cache."""
        source = Source(replace(workload, think_time=0, seed=0), self.max_length, FleetCell())

        def cold(clients: int) -> Traffic:
            traffic = source.steady_loop(clients, in_step=False)
            for request in traffic.requests if workload.has_chats else ():
                request.content, request.has_history = traffic.common, False
            return traffic

        return self._saturate(self._most_running(workload), cold)

    def _measure_with_hits(self, workload: Workload, replicas: int, headroom: float) -> float:
        return self.capacity_as_in(self.serve(workload, replicas, headroom), workload)

    def capacity_as_in(self, served: Served, workload: Workload) -> float:
        """Each replica's requests in turn, each again finding what it found."""
        requests = sorted(served.draws[0].requests[served.draws[0].scored], key=lambda request: request.replica)

        def again(clients: int) -> Traffic:
            laps = math.ceil(2 * clients / len(requests))
            scored = slice(clients, clients + laps * len(requests))
            places = range(-clients, scored.stop + 2 * clients)
            return Traffic([_again(requests[place % len(requests)]) for place in places], scored, clients)

        return self._saturate(self._most_running(workload), again)

    def _saturate(self, running: int, traffic_of: Callable[[int], Traffic]) -> float:
        """With always a queue. The first replies are cut to all lengths, as if the run had long been under way."""
        while True:
            traffic = traffic_of(clients := min(math.ceil(_BACKLOG * running) + 1, self.server.max_sequences + 1))
            for place, request in enumerate(traffic.requests[:clients], start=1):
                request.reply = math.ceil(request.reply * place / clients)
            served = self._run(traffic)
            queued = served.statistic("queue_ms", "mean") / served.statistic("latency_ms", "mean")
            if queued > _QUEUED_SHARE or clients > self.server.max_sequences:
                return served.requests_per_s
            running *= 2  # they share more blocks than was foreseen

    def _run(self, traffic: Traffic) -> Served:
        clock = Clock(self.server, self._as_run(traffic))
        clock.run()
        return Served(clock, traffic)


def is_close(targets: Targets, served: Served) -> bool:
    return not targets.is_clear(served, _CLEAR_BY)


def _can_be_redrawn(workload: Workload) -> bool:
    """A benchmark or a log is what it is, and equal requests in a closed loop leave nothing to chance."""
    if workload.requests or (workload.trace and workload.trace.rate and workload.design_rate):
        return False
    return bool(workload.design_rate) or workload.is_varied


def _again(request: Request) -> Request:
    return Request(request.prompt, request.reply, 0.0, request.content, known_hit=request.cached, loaded=request.loaded)
