"""The discrete-event loop that runs traffic through a router and its replicas."""

import math
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from itertools import count

from ..workload.arrivals import Traffic
from ..workload.request import Content, Request
from .router import ROUTERS, RouterName
from .scheduler import Replica, SchedulerConfig, SchedulerStats


class EventLoop:
    """One simulation. It sends each request at its arrival time or, in a closed loop, when its client is ready."""

    def __init__(
        self,
        config: SchedulerConfig,
        traffic: Traffic,
        replicas: int = 1,
        router: RouterName = "least-busy",
        stats: SchedulerStats | None = None,
    ) -> None:
        self.stats = stats or SchedulerStats()
        self.replicas = [Replica(config, self.stats, traffic.is_benchmark, traffic.gaps) for _ in range(replicas)]
        self._engines = self.replicas
        self.traffic, self._router = traffic, ROUTERS[router](replicas, traffic.seed)
        self._order = count()
        first = traffic.requests[: traffic.clients]
        self._unsent = iter(() if first[0].next_turn else traffic.requests[len(first) :])
        self._arrivals = [(each.sent, next(self._order), each) for each in (*traffic.earlier, *first)]
        self._arrivals.append((math.inf, 0, first[0]))
        heapify(self._arrivals)
        self._step_ends = [(math.inf, 0)]  # a heap of (time, replica); a run of steps cut short leaves a stale entry
        scored = traffic.requests[traffic.scored]
        for request in scored:
            request.scored = True
        self._left = len(scored)
        if traffic.common:
            for index in range(self._cache_count()):
                self._remember(traffic.common, index)

    def run(self, gives_up: Callable[[Request], bool] | None = None) -> bool:
        """Whether all scored requests ended. `gives_up` sees each that ends and may stop the run, which can resume."""
        left, arrivals, step_ends = self._left, self._arrivals, self._step_ends
        replicas, is_closed = self._engines, bool(self.traffic.clients)
        given_up = False
        while left and not given_up:
            if arrivals[0][0] <= step_ends[0][0]:
                time, _, request = heappop(arrivals)
                self._send(request, time)
                continue
            time, index = heappop(step_ends)
            if (replica := replicas[index]).due != time:
                continue
            if ended := replica.finish():
                for request in self._leave(ended, time, index):
                    left -= request.scored
                    if gives_up and gives_up(request):
                        given_up = True
                    if is_closed and (following := request.next_turn or next(self._unsent, None)):
                        self._send_next(following, time, request.replica)
            replica.begin()
            if replica.due < math.inf:
                heappush(step_ends, (replica.due, index))
        self._left = left
        return not left

    def _send(self, request: Request, time: float) -> None:
        if not request.output_len:
            self.replicas[self._router.choose_earlier(request)].pool.remember(request.content, request.input_len)
            return
        index = self._router.choose(request) if len(self.replicas) > 1 else 0
        self._router.loads[index] += 1
        self._submit(request, time, index)

    def _leave(self, ended: Sequence[Request], time: float, index: int) -> Sequence[Request]:
        """Takes ended requests off their replica, and returns those whose clients now have a whole reply."""
        self._router.loads[index] -= len(ended)
        return ended

    def _cache_count(self) -> int:
        return len(self.replicas)

    def _submit(self, request: Request, time: float, index: int) -> None:
        request.replica, replica = index, self._engines[index]
        due = replica.due
        replica.submit(request, time)
        if replica.due != due:
            heappush(self._step_ends, (replica.due, index))

    def _send_next(self, request: Request, time: float, last_replica: int) -> None:
        if request.has_history:
            self._remember(request.content, last_replica)
        if request.pause:
            heappush(self._arrivals, (time + request.pause, next(self._order), request))
        else:
            self._send(request, time)

    def _remember(self, content: Content, index: int) -> None:
        self.replicas[index].pool.remember(content, content[-1][1])
        self._router.note(content, index)
