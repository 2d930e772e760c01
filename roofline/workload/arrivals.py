"""When requests come, to the replicas that are simulated."""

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

SAMPLE = 800  # requests scored in a steady state, where they differ
LARGEST_SAMPLE = 4000
_REPLAYED = 2000  # rows around a log's busiest minute
_EQUAL_WAVES = 4  # scored where requests do not differ
_BURST_SHARE = 0.25
_RECOVERY_SECONDS = 120
_LONGEST_PAUSE = 5  # times the mean
_MOST_EARLIER = 20_000
_SLOW_REPLY = 1.5  # times the estimate, so that a chat's next turn seldom comes before the last has ended


class Traffic(msgspec.Struct, frozen=True):
    requests: list[Request]
    scored: slice  # those before warm the servers up, and those after keep them loaded
    clients: int | None = None
    earlier: Sequence[Request] = ()  # with no reply: each only leaves its prompt in a cache
    common: Content = ()  # in every cache from the start
    is_benchmark: bool = False  # of a new server, which is told how long each reply will be
    seed: int = 0


class ReplicaGroup(msgspec.Struct, frozen=True):
    """Some of a fleet's replicas, which stand for all."""

    share: float = 1.0
    is_dealt_evenly: bool = True  # rather than at random
    keeps_chats: bool = True  # a chat stays on its replica
    cache_tokens: float = math.inf  # what their caches hold


class TrafficGenerator:
    """One `draw` of a cell's traffic, `size` times the usual length. The seed decides the first draw alone."""

    def __init__(self, workload: Workload, max_length: int, group: ReplicaGroup, draw: int = 0, size: int = 1) -> None:
        self.workload, self.group, self.size = workload, group, size
        self.random = np.random.default_rng([draw, 0] if draw else workload.seed)
        self.sampler = RequestSampler(workload, max_length, self.random, 0 if group.keeps_chats else 1 - group.share)

    def closed_loop(self, clients: int) -> Traffic:
        if not self.workload.requests:
            return self.steady_loop(clients)
        return self.benchmark_loop(clients, _whole(self.workload.requests * self.group.share))

    def benchmark_loop(self, clients: int, number: int) -> Traffic:
        return self._of_clients(self.sampler.draw(number), slice(0, number), min(clients, number))

    def steady_loop(self, clients: int, in_step: bool = True) -> Traffic:
        """Scored over whole waves, after the first. Clients that start `in_step` take more to settle."""
        workload, draw = self.workload, self.sampler.draw
        waves = min(_EQUAL_WAVES, math.ceil((LARGEST_SAMPLE / 2 if in_step else SAMPLE) / clients))
        waves = self.size * max(waves, math.ceil(SAMPLE / clients) if workload.is_varied else 1)
        waves += -waves % math.ceil(workload.turns / clients)  # so that every turn counts equally
        scored = waves * clients
        after = clients + min(3 * clients + scored * self._is_chained, LARGEST_SAMPLE)
        return self._of_clients(draw(clients) + draw(scored) + draw(after), slice(clients, clients + scored), clients)

    def open_loop(self, rate: float, in_flight: float) -> Traffic:
        """`rate` and the requests `in_flight` are the cell's. The latter says how long warming up takes."""
        workload, draw = self.workload, self.sampler.draw
        margin = 0 if workload.requests else math.ceil(2 * in_flight)
        if workload.trace and workload.trace.rate and not workload.requests:
            rows = len(workload.trace.prompts)
            scored = max(min(_whole(rows * self.group.share), _REPLAYED), min(max(2 * margin, SAMPLE), LARGEST_SAMPLE))
            traffic = self._replay(workload.trace, rate, margin, scored)
        else:
            usual = self.size * min(max(SAMPLE, 2 * margin), LARGEST_SAMPLE)
            scored = _whole(workload.requests * self.group.share) if workload.requests else usual
            requests = draw(margin) + draw(scored) + draw(margin)
            _send_at(requests, self._arrivals(len(requests), rate))
            traffic = self._traffic(requests, slice(margin, margin + scored))
        traffic = self._with_bursts(traffic)
        if self._is_chained:
            return replace(traffic, earlier=self._chat(traffic.requests, rate, in_flight / rate, not workload.requests))
        return replace(traffic, earlier=self._histories(traffic.requests, rate))

    def sample(self, number: int, rate: float, in_flight: float) -> list[Request]:
        """So many requests of an open loop, from a standing start."""
        if (trace := self.workload.trace) and trace.rate and not self.workload.requests:
            traffic = self._replay(trace, rate, margin=0, scored=number)
        else:
            _send_at(requests := self.sampler.draw(number), self._arrivals(number, rate))
            traffic = self._traffic(requests, slice(0, number))
        traffic = self._with_bursts(traffic)
        requests = traffic.requests[traffic.scored.start :]
        if self._is_chained:
            self._chat(requests, rate, in_flight / rate, is_steady=False)
        return requests

    @property
    def _is_chained(self) -> bool:
        return self.workload.turns > 1

    def _traffic(self, requests: list[Request], scored: slice) -> Traffic:
        is_benchmark, seed = bool(self.workload.requests), int(self.random.integers(2**32))
        return Traffic(requests, scored, common=self.sampler.common, is_benchmark=is_benchmark, seed=seed)

    def _of_clients(self, requests: list[Request], scored: slice, clients: int) -> Traffic:
        """In a steady state, the clients are at different points of their chats and their pauses."""
        workload, is_steady = self.workload, bool(scored.start)
        if workload.think_time:
            for request, pause in zip(requests, self.sampler.pauses(len(requests), workload.think_time), strict=True):
                request.pause = float(pause)
            _send_at(requests[:clients], np.array([request.pause * is_steady for request in requests[:clients]]))
        for client in range(clients) if self._is_chained else ():
            user, own = User(self.sampler, is_steady * client * workload.turns // clients), requests[client::clients]
            for request, following in zip_longest(own, own[1:]):
                user.send(request)
                request.next_turn = following
        earlier = [_left_by(each.content, each.content[-1][1], 0) for each in requests[:clients] if each.has_history]
        return replace(self._traffic(requests, scored), clients=clients, earlier=earlier)

    def _arrivals(self, number: int, rate: float) -> NDArray[np.float64]:
        """Dealing a stream out in turn evens its gaps. At random, it brings their squared variation towards 1."""
        burstiness, share = self.workload.burstiness, self.group.share
        shape = burstiness / share if self.group.is_dealt_evenly else 1 / (1 + (1 / burstiness - 1) * share)
        gaps = self.random.gamma(shape, size=number)
        return np.cumsum(gaps / gaps.mean() / rate)  # so that chance does not change the load itself

    def _replay(self, trace: Trace, rate: float, margin: int, scored: int) -> Traffic:
        """The log's busiest stretch, with its busiest minute brought to `rate`. A short log is played again and again.

        A cell takes every so many of the times, but rows in their order, which keeps what they have in common.
        """
        assert trace.arrivals is not None
        assert trace.rate
        rows, share = len(trace.prompts), self.group.share
        first = trace.busiest(round(scored / share)).start
        before = (
            max(margin, min(int(first * share), _REPLAYED)) if self.workload.follows_ids else margin
        )  # caches warm slowly
        offsets = np.arange(-before, scored + margin)
        laps, timed = np.divmod(first + np.floor(offsets / share).astype(np.intp), rows)
        times = trace.arrivals[timed] + laps * rows / trace.rate + self.random.uniform(0, trace.tick, len(offsets))
        times.sort()
        start = first + int((1 - share) * min(rows - first, scored / share) / 2)
        requests = self.sampler.from_trace(trace, start + offsets)
        _send_at(requests, (times - times[0]) * share * trace.rate * trace.peak_to_mean / rate)
        return self._traffic(requests, slice(before, before + scored))

    def _with_bursts(self, traffic: Traffic) -> Traffic:
        """Where traffic is thin the burst is repeated, well apart, lest it hide beyond the scored percentile."""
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

    def _chat(self, requests: list[Request], rate: float, latency: float, is_steady: bool) -> list[Request]:
        """Gives each arrival to the user who has been ready longest, or to a new one. Returns the turns before them."""
        workload, sampler = self.workload, self.sampler
        latency *= _SLOW_REPLY
        past = sampler.draw(self._remembered(rate, latency, workload.mean_turn)) if is_steady else []
        _send_at(past, np.arange(-len(past), 0) / rate)
        token_seconds = latency / workload.mean_output
        pauses = sampler.pauses(len(past) + len(requests), workload.think_time).tolist()
        ready: list[tuple[float, int, User]] = []
        for order, request, pause in zip(count(), past + requests, pauses, strict=False):
            if ready and ready[0][0] <= request.sent:
                user = heapq.heappop(ready)[2]
            else:
                user = User(sampler, is_steady * int(self.random.integers(workload.turns)))
            user.send(request)
            heapq.heappush(ready, (request.sent + token_seconds * request.output_len + pause, order, user))
        if self.group.keeps_chats:  # then a chat's last turn leaves all that its earlier ones did, in the same cache
            past = list({turn.content: turn for turn in past}.values())
        return [_left_by(turn.content, turn.input_len + turn.output_len, turn.sent) for turn in past]

    def _histories(self, requests: list[Request], rate: float) -> list[Request]:
        """Each is left in a cache a pause before its request. Those of requests that are not drawn take room too."""
        workload, sampler = self.workload, self.sampler
        if not (returning := [request for request in requests if request.has_history]):
            return []
        open_chats = (workload.conversations or 0) * self.group.share
        pause = workload.think_time or open_chats / rate
        span = requests[-1].sent + 1 / rate
        since = -self._remembered(rate, pause, workload.mean_length) / rate if pause else 0
        earlier = []
        for request, before in zip(returning, sampler.pauses(len(returning), pause).tolist(), strict=True):
            own_lap, time = divmod(request.sent - before, span)
            tokens = request.content[-1][1]
            for lap in range(math.ceil((since - time) / span), 1):
                is_own = lap == own_lap and not sampler.ran_on_another_replica()
                content = request.content if is_own else (*sampler.common, (sampler.new_key(), tokens))
                earlier.append(_left_by(content, tokens, time + lap * span))
        return earlier

    def _remembered(self, rate: float, seconds: float, tokens_each: float) -> int:
        """How many earlier requests matter: those whose user may yet return, unless no cache would still have them."""
        returning = rate * _LONGEST_PAUSE * (self.workload.think_time + seconds)
        return math.ceil(min(returning, 2 * self.group.cache_tokens / tokens_each, _MOST_EARLIER))


def _send_at(requests: list[Request], times: NDArray[np.float64]) -> None:
    for request, time in zip(requests, times.tolist(), strict=True):
        request.sent = time


def _left_by(content: Content, tokens: int, time: float) -> Request:
    return Request(tokens, 0, time, content)


def _whole(amount: float) -> int:
    """Rounded up, but not for the last bit of a float."""
    return math.ceil(round(amount, 6))
