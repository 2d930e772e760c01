"""The arrival times of the requests that the simulated replicas get, in an open or a closed loop."""

import heapq
import math
from collections.abc import Sequence
from itertools import count, zip_longest

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from .request import Content, Request
from .sampling import RequestSampler, User
from .trace import Trace
from .workload import Workload

_SCORED = 800  # requests scored in a steady state, where they differ
_MOST_SCORED = 4000
_REPLAYED = 2000  # rows around a log's busiest minute
_EQUAL_WAVES = 4  # scored where requests do not differ
_BURST_SHARE = 0.25
_RECOVERY_SECONDS = 120
_LONGEST_PAUSE = 5  # times the mean
_MOST_EARLIER = 20_000
_SLOW_REPLY = 1.5  # times the estimate, so that a chat's next turn seldom comes before the last has ended


class Traffic(msgspec.Struct, frozen=True):
    requests: list[Request]
    scored: slice  # the measured requests; those before warm the servers up, and those after keep them loaded
    clients: int | None = None
    earlier: Sequence[Request] = ()  # with no reply: each only leaves its prompt in a cache
    common: Content = ()  # in every cache from the start
    is_benchmark: bool = False  # of a new server, which is told how long each reply will be
    seed: int = 0
    # Whoever serves it notes the gaps between tokens here, in threes: the time, the length and how many had it.
    gaps: list[float] = msgspec.field(default_factory=list)


class ReplicaGroup(msgspec.Struct, frozen=True):
    """The replicas that are simulated, which stand for the whole fleet and get `share` of its traffic."""

    share: float = 1.0
    is_dealt_evenly: bool = True  # rather than at random
    keeps_chats: bool = True  # a chat stays on its replica
    cache_tokens: float = math.inf  # what their caches hold


class TrafficGenerator:
    """One sample of a group's traffic, `size` times the usual length. The workload's seed applies only to `index` 0."""

    def __init__(self, workload: Workload, max_length: int, group: ReplicaGroup, index: int = 0, size: int = 1) -> None:
        self.workload, self.group, self.size = workload, group, size
        self.random = np.random.default_rng([index, 0] if index else workload.seed)
        self.sampler = RequestSampler(workload, max_length, self.random, 0 if group.keeps_chats else 1 - group.share)

    def closed_loop(self, clients: int) -> Traffic:
        if not self.workload.requests:
            return self.steady_loop(clients)
        return self.benchmark_loop(clients, _round_up(self.workload.requests * self.group.share))

    def benchmark_loop(self, clients: int, number: int) -> Traffic:
        return self._client_traffic(self.sampler.draw(number), slice(0, number), min(clients, number))

    def steady_loop(self, clients: int, in_step: bool = True) -> Traffic:
        """A closed loop, scored over whole waves after the first. Clients that start `in_step` need more waves."""
        workload, draw = self.workload, self.sampler.draw
        waves = min(_EQUAL_WAVES, math.ceil((_MOST_SCORED / 2 if in_step else _SCORED) / clients))
        waves = self.size * max(waves, math.ceil(_SCORED / clients) if workload.is_varied else 1)
        waves += -waves % math.ceil(workload.turns / clients)  # so that every turn counts equally
        scored = waves * clients
        after = clients + min(3 * clients + (scored if workload.turns > 1 else 0), _MOST_SCORED)
        requests = draw(clients) + draw(scored) + draw(after)
        return self._client_traffic(requests, slice(clients, clients + scored), clients)

    def open_loop(self, rate: float, in_flight: float) -> Traffic:
        """Traffic that reaches the group at `rate`. The requests that it has `in_flight` set the warm-up's length."""
        workload, draw = self.workload, self.sampler.draw
        margin = 0 if workload.requests else math.ceil(2 * in_flight)
        usual = min(max(_SCORED, 2 * margin), _MOST_SCORED)
        if workload.trace and workload.trace.rate and not workload.requests:
            rows = len(workload.trace.prompts)
            scored = max(min(_round_up(rows * self.group.share), _REPLAYED), usual)
            traffic = self._replay(workload.trace, rate, margin, scored)
        else:
            scored = _round_up(workload.requests * self.group.share) if workload.requests else self.size * usual
            requests = draw(margin) + draw(scored) + draw(margin)
            _send_at(requests, self._arrivals(len(requests), rate))
            traffic = self._traffic(requests, slice(margin, margin + scored))
        traffic = self._with_bursts(traffic)
        if workload.turns > 1:
            earlier = self._chain_turns(traffic.requests, rate, in_flight / rate, is_steady=not workload.requests)
            return replace(traffic, earlier=earlier)
        return replace(traffic, earlier=self._histories(traffic.requests, rate))

    def sample(self, number: int, rate: float, in_flight: float) -> list[Request]:
        """The first `number` requests of an open loop, with no warm-up."""
        if (trace := self.workload.trace) and trace.rate and not self.workload.requests:
            traffic = self._replay(trace, rate, margin=0, scored=number)
        else:
            _send_at(requests := self.sampler.draw(number), self._arrivals(number, rate))
            traffic = self._traffic(requests, slice(0, number))
        traffic = self._with_bursts(traffic)
        requests = traffic.requests[traffic.scored.start :]
        if self.workload.turns > 1:
            self._chain_turns(requests, rate, in_flight / rate, is_steady=False)
        return requests

    def _traffic(self, requests: list[Request], scored: slice) -> Traffic:
        is_benchmark, seed = bool(self.workload.requests), int(self.random.integers(2**32))
        return Traffic(requests, scored, common=self.sampler.common, is_benchmark=is_benchmark, seed=seed)

    def _client_traffic(self, requests: list[Request], scored: slice, clients: int) -> Traffic:
        """A closed loop of these requests. In a steady state, clients start at different turns and times."""
        workload, is_steady = self.workload, bool(scored.start)
        if workload.think_time:
            for request, pause in zip(requests, self.sampler.pauses(len(requests), workload.think_time), strict=True):
                request.pause = float(pause)
            for request in requests[:clients]:
                request.sent = request.pause if is_steady else 0.0
        if workload.turns > 1:
            for client in range(clients):
                user = User(self.sampler, client * workload.turns // clients if is_steady else 0)
                own = requests[client::clients]
                for request, following in zip_longest(own, own[1:]):
                    user.send(request)
                    request.next_turn = following
        earlier = [_cache_entry(r.content, r.content[-1][1], 0) for r in requests[:clients] if r.has_history]
        return replace(self._traffic(requests, scored), clients=clients, earlier=earlier)

    def _arrivals(self, number: int, rate: float) -> NDArray[np.float64]:
        """Arrival times with gamma gaps. Round-robin routing evens the gaps; random routing brings them to Poisson."""
        burstiness, share = self.workload.burstiness, self.group.share
        shape = burstiness / share if self.group.is_dealt_evenly else 1 / (1 + (1 / burstiness - 1) * share)
        gaps = self.random.gamma(shape, size=number)
        return np.cumsum(gaps / gaps.mean() / rate)  # so that chance does not change the load itself

    def _replay(self, trace: Trace, rate: float, margin: int, scored: int) -> Traffic:
        """The log's busiest stretch, with its busiest minute brought to `rate`. A short log is played again and again.

        A group takes every nth arrival time, but consecutive rows, so that it keeps their shared prefixes.
        """
        assert trace.arrivals is not None
        assert trace.rate
        rows, share = len(trace.prompts), self.group.share
        first = trace.busiest(round(scored / share)).start
        # Prefix caches need a longer warm-up than queues do.
        before = max(margin, min(int(first * share), _REPLAYED)) if self.workload.follows_ids else margin
        offsets = np.arange(-before, scored + margin)
        laps, timed = np.divmod(first + np.floor(offsets / share).astype(np.intp), rows)
        times = trace.arrivals[timed] + laps * rows / trace.rate + self.random.uniform(0, trace.tick, len(offsets))
        times.sort()
        start = first + int((1 - share) * min(rows - first, scored / share) / 2)
        requests = self.sampler.from_trace(trace, start + offsets)
        _send_at(requests, (times - times[0]) * share * trace.rate * trace.peak_to_mean / rate)
        return self._traffic(requests, slice(before, before + scored))

    def _with_bursts(self, traffic: Traffic) -> Traffic:
        """The traffic with its burst added. At low rates the burst is repeated, so that it can affect p95."""
        workload = self.workload
        if not (size := round(workload.burst * self.group.share)):
            return traffic
        sent = [request.sent for request in traffic.requests[traffic.scored]]
        room = (sent[-1] - sent[0]) / (_RECOVERY_SECONDS + 3 * workload.burst_seconds)
        bursts = 1 if workload.requests else max(self.size, int(min(room, _BURST_SHARE * len(sent) / size)))
        extra = self.sampler.draw(bursts * size)
        for index, request in enumerate(extra):
            start = sent[int((index // size + 0.25) / bursts * len(sent))]
            request.sent = start + self.random.uniform(0, workload.burst_seconds)
        end = max(sent[-1], *(request.sent for request in extra))
        merged = sorted(traffic.requests + extra, key=lambda request: request.sent)
        return replace(traffic, requests=merged, scored=slice(traffic.scored.start, sum(r.sent <= end for r in merged)))

    def _chain_turns(self, requests: list[Request], rate: float, latency: float, is_steady: bool) -> list[Request]:
        """Gives each arrival to the user who has been ready longest, or to a new one. Returns the turns before them."""
        workload, sampler = self.workload, self.sampler
        latency *= _SLOW_REPLY
        past = sampler.draw(self._earlier_count(rate, latency, workload.mean_turn)) if is_steady else []
        _send_at(past, np.arange(-len(past), 0) / rate)
        token_seconds = latency / workload.mean_output
        pauses = sampler.pauses(len(past) + len(requests), workload.think_time).tolist()
        ready: list[tuple[float, int, User]] = []
        for order, request, pause in zip(count(), past + requests, pauses, strict=False):
            if ready and ready[0][0] <= request.sent:
                user = heapq.heappop(ready)[2]
            else:
                turn = int(self.random.integers(workload.turns))  # drawn either way, so that a seed keeps its traffic
                user = User(sampler, turn if is_steady else 0)
            user.send(request)
            heapq.heappush(ready, (request.sent + token_seconds * request.output_len + pause, order, user))
        if self.group.keeps_chats:  # then a chat's last turn leaves all that its earlier ones did, in the same cache
            past = list({turn.content: turn for turn in past}.values())
        return [_cache_entry(turn.content, turn.input_len + turn.output_len, turn.sent) for turn in past]

    def _histories(self, requests: list[Request], rate: float) -> list[Request]:
        """Cache entries for earlier turns: each request's, a pause before it, and those of other open chats."""
        workload, sampler = self.workload, self.sampler
        if not (returning := [request for request in requests if request.has_history]):
            return []
        open_chats = (workload.conversations or 0) * self.group.share
        pause = workload.think_time or open_chats / rate
        span = requests[-1].sent + 1 / rate
        since = -self._earlier_count(rate, pause, workload.mean_length) / rate if pause else 0
        earlier = []
        for request, before in zip(returning, sampler.pauses(len(returning), pause).tolist(), strict=True):
            own_lap, time = divmod(request.sent - before, span)
            tokens = request.content[-1][1]
            for lap in range(math.ceil((since - time) / span), 1):
                is_own = lap == own_lap and not sampler.ran_on_another_replica()
                content = request.content if is_own else (*sampler.common, (sampler.new_key(), tokens))
                earlier.append(_cache_entry(content, tokens, time + lap * span))
        return earlier

    def _earlier_count(self, rate: float, seconds: float, tokens_each: float) -> int:
        """The number of earlier requests whose user may yet return, and whose prefix a cache could still hold."""
        returning = rate * _LONGEST_PAUSE * (self.workload.think_time + seconds)
        return math.ceil(min(returning, 2 * self.group.cache_tokens / tokens_each, _MOST_EARLIER))


def _send_at(requests: list[Request], times: NDArray[np.float64]) -> None:
    for request, time in zip(requests, times.tolist(), strict=True):
        request.sent = time


def _cache_entry(content: Content, tokens: int, time: float) -> Request:
    return Request(tokens, 0, time, content)


def _round_up(amount: float) -> int:
    """The ceiling of `amount`, ignoring floating-point error."""
    return math.ceil(round(amount, 6))
