"""Disaggregated serving: prefill workers compute the prompts, and send each KV cache to a decode worker."""

from collections.abc import Callable, Sequence
from heapq import heappush
from typing import NamedTuple

from msgspec.structs import replace

from ..workload.arrivals import Traffic
from ..workload.request import Content, Request
from .event_loop import EventLoop
from .router import ROUTERS, RouterName
from .scheduler import Replica, SchedulerConfig, SchedulerStats


class PrefillConfig(NamedTuple):
    config: SchedulerConfig
    workers: int
    transfer_seconds: Callable[[int], float]  # of the cache of so many tokens; each rank sends one at a time


class DisaggregatedEventLoop(EventLoop):
    """An event loop that routes prompts to prefill workers, and each KV cache to the least busy decode worker."""

    def __init__(
        self,
        config: SchedulerConfig,
        traffic: Traffic,
        replicas: int,
        router: RouterName,
        stats: SchedulerStats | None,
        prefill: PrefillConfig,
    ) -> None:
        self._prefill, self._first_worker = prefill, replicas
        self._prompt_router = ROUTERS[router](prefill.workers, traffic.seed)
        self._workers = [
            Replica(prefill.config, SchedulerStats(), traffic.is_benchmark) for _ in range(prefill.workers)
        ]
        self._links_free = [0.0] * prefill.workers
        self._whole: dict[Request, Request] = {}  # the client's request, by the prefill request made from it
        self._prompts: dict[Request, Request] = {}  # the other way round, once the prefill has ended
        super().__init__(replace(config, compile_seconds=0), traffic, replicas, "least-busy", stats)
        self._engines = [*self.replicas, *self._workers]

    def _send(self, request: Request, time: float) -> None:
        if not request.output_len:
            self._workers[self._prompt_router.choose_earlier(request)].pool.remember(request.content, request.input_len)
        elif request in self._prompts:
            self._submit(request, time, self._router.choose(request))
            self._router.loads[request.replica] += 1
        else:
            prompt = Request(
                request.input_len, 1, time, request.content, request.has_history, known_hit=request.known_hit
            )
            self._whole[prompt], worker = request, self._prompt_router.choose(prompt)
            self._prompt_router.loads[worker] += 1
            self._submit(prompt, time, self._first_worker + worker)

    def _leave(self, ended: Sequence[Request], time: float, index: int) -> Sequence[Request]:
        if (worker := index - self._first_worker) >= 0:
            for prompt in ended:
                self._hand_over(prompt, time, worker)
            return ()
        for request in ended:
            prompt = self._prompts.pop(request)
            request.sent, request.cached, request.loaded = prompt.sent, prompt.cached, prompt.loaded
            request.queued -= prompt.started - prompt.queued
            request.content, request.replica = prompt.content, prompt.replica - self._first_worker
        return super()._leave(ended, time, index)

    def _hand_over(self, prompt: Request, time: float, worker: int) -> None:
        request, seconds = self._whole.pop(prompt), self._prefill.transfer_seconds(prompt.input_len)
        start = max(time, self._links_free[worker])
        self._links_free[worker] = start + seconds / self._prefill.config.ranks
        self._prompt_router.loads[worker] -= 1
        self._prompts[request], request.content, request.has_history = prompt, self.traffic.common, False
        heappush(self._arrivals, (start + seconds, next(self._order), request))

    def _remember(self, content: Content, index: int) -> None:
        self._workers[index].pool.remember(content, content[-1][1])
        self._prompt_router.note(content, index)

    def _cache_count(self) -> int:
        return len(self._workers)
