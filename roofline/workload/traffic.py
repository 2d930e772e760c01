"""Draws the requests that one replica sees. The same workload and seed always give the same ones."""

import math
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from .request import Request
from .trace import Trace
from .workload import Workload

SAMPLE = 800  # requests scored in a steady state, where they differ
LARGEST_SAMPLE = 4000
_EQUAL_WAVES = 4  # scored where requests do not differ
_BURST_SHARE = 0.25
_RECOVERY_SECONDS = 120
_IDLE_SECONDS = 1e5  # between the turns of replicas that are replayed one after another


@dataclass(frozen=True)
class Traffic:
    requests: list[Request]
    scored: slice  # those before warm the server up, and those after keep it loaded
    clients: int | None = None


class Source:
    """One of `replicas` equal shares of a workload. No request is longer than `max_length`."""

    def __init__(self, workload: Workload, replicas: int, max_length: int, pool_tokens: int) -> None:
        self.workload = workload
        self.replicas = replicas
        self.max_length = max_length
        self.pool_tokens = pool_tokens
        self.random = np.random.default_rng(workload.seed)

    def closed_loop(self, clients: int) -> Traffic:
        if self.workload.requests:
            count = math.ceil(self.workload.requests / self.replicas)
            return Traffic(self._draw(count), slice(0, count), min(clients, count))
        return self.steady_loop(clients)

    def steady_loop(self, clients: int) -> Traffic:
        """Scored over whole waves, after the first."""
        workload = self.workload
        varied = workload.longest > workload.mean_length or workload.cancellations
        waves = max(
            math.ceil(SAMPLE / clients) if varied else 1, min(_EQUAL_WAVES, math.ceil(LARGEST_SAMPLE / 2 / clients))
        )
        scored = waves * clients
        requests = self._draw(clients) + self._draw(scored) + self._draw(clients + min(3 * clients, LARGEST_SAMPLE))
        return Traffic(requests, slice(clients, clients + scored), clients)

    def open_loop(self, rate: float, in_flight: int) -> Traffic:
        """`rate` is this replica's. `in_flight` bounds the requests in service, which is how long warming up takes."""
        workload = self.workload
        if workload.trace and workload.trace.rate and not workload.requests:
            return self._replay(workload.trace, rate)
        margin = 0 if workload.requests else 2 * in_flight
        scored = math.ceil((workload.requests or 0) / self.replicas) or min(max(SAMPLE, 2 * margin), LARGEST_SAMPLE)
        requests = self._draw(margin) + self._draw(scored) + self._draw(margin)
        # Dealing a stream out at random brings the squared variation of its gaps, 1 / shape, towards Poisson's 1.
        shape = 1 / (1 + (1 / workload.burstiness - 1) / self.replicas)
        gaps = self.random.gamma(shape, size=len(requests))
        times = np.cumsum(gaps / gaps.mean() / rate)  # so that chance does not change the load itself
        for request, time in zip(requests, times.tolist(), strict=True):
            request.sent = time
        return self._with_bursts(requests, slice(margin, margin + scored))

    def _replay(self, trace: Trace, rate: float) -> Traffic:
        """The log's busiest stretch, dealt out to the replicas in turn, with its busiest minute brought to `rate`."""
        assert trace.arrivals is not None
        assert trace.rate
        speed = rate * self.replicas / (trace.rate * trace.peak_to_mean)
        rows = np.arange(len(trace.prompts))[trace.busiest(LARGEST_SAMPLE // 2 * self.replicas)]
        requests: list[Request] = []
        for replica in range(min(self.replicas, len(rows))):
            share = rows[replica :: self.replicas]
            start = requests[-1].sent + _IDLE_SECONDS if requests else 0.0
            times = start + (trace.arrivals[share] - trace.arrivals[share[0]]) / speed
            for request, time in zip(self._from_trace(trace, share), times.tolist(), strict=True):
                request.sent = time
                requests.append(request)
            if len(requests) >= SAMPLE:
                break
        return self._with_bursts(requests, slice(0, len(requests)))

    def _with_bursts(self, requests: list[Request], scored: slice) -> Traffic:
        """Where traffic is thin the burst is repeated, well apart, lest it hide beyond the scored percentile."""
        workload = self.workload
        if not (size := round(workload.burst / self.replicas)):
            return Traffic(requests, scored)
        sent = [request.sent for request in requests[scored]]
        room = (sent[-1] - sent[0]) / (_RECOVERY_SECONDS + 3 * workload.burst_seconds)
        bursts = 1 if workload.requests else max(1, int(min(room, _BURST_SHARE * len(sent) / size)))
        extra = self._draw(bursts * size)
        for index, request in enumerate(extra):
            start = sent[int((index // size + 0.25) / bursts * len(sent))]
            request.sent = start + self.random.uniform(0, workload.burst_seconds)
        end = max(sent[-1], *(request.sent for request in extra))
        merged = sorted(requests + extra, key=lambda request: request.sent)
        return Traffic(merged, slice(scored.start, sum(request.sent <= end for request in merged)))

    def _draw(self, count: int) -> list[Request]:
        workload = self.workload
        if workload.trace:
            return self._from_trace(workload.trace, workload.trace.rows_at(self._quantiles(count)))
        prompts = workload.prompts.at(self._quantiles(count)) + workload.shared_prefix
        return self._requests(prompts, workload.replies.at(self._quantiles(count)), np.zeros_like(prompts))

    def _quantiles(self, count: int) -> NDArray[np.float64]:
        """Evenly spaced and shuffled, so that even a few requests have the right mean and tail."""
        return (self.random.permutation(count) + 0.5) / max(count, 1)

    def _from_trace(self, trace: Trace, rows: NDArray[np.intp]) -> list[Request]:
        still_cached = trace.cached[rows] * (trace.reuse_distance[rows] <= self.pool_tokens)
        return self._requests(trace.prompts[rows], trace.replies[rows], still_cached)

    def _requests(
        self, prompts: NDArray[np.int64], replies: NDArray[np.int64], cached: NDArray[np.int64]
    ) -> list[Request]:
        workload = self.workload
        if workload.cancellations:
            # A quantile under the cancelled share is, rescaled, the point at which that reply is cut off.
            kept = np.minimum(self._quantiles(len(replies)) / workload.cancellations, 1)
            replies = np.ceil(replies * kept).astype(np.int64)
        replies = np.minimum(replies, np.maximum(self.max_length - prompts, self.max_length // 2))
        prompts = np.minimum(prompts, self.max_length - replies)
        reused = workload.shared_prefix + workload.cache_hit * (prompts - workload.shared_prefix)
        cached = np.minimum(np.maximum(cached, reused.astype(np.int64)), prompts - 1)
        return list(map(Request, prompts.tolist(), replies.tolist(), repeat(0.0), cached.tolist()))
