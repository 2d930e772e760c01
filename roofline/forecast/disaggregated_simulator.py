"""Simulated runs of decode workers behind a given number of prefill workers."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..simulation.disaggregated import Prefill, SplitClock
from ..simulation.event_loop import Clock
from ..simulation.scheduler import Totals
from ..workload.arrivals import Traffic
from ..workload.workload import Workload
from .simulator import Trials

_FEWEST_IN_A_CELL = 3  # of either kind of worker, unless the fleet has fewer
_ROUNDING = 0.03  # the most of its prefill workers that a cell may lose to whole numbers


class SplitTrials(Trials):
    """`cold_capacity` is that of a decode worker that is never kept waiting."""

    def __init__(self, decode: Trials, prefill: Trials, workers: int, transfer_seconds: Callable[[int], float]) -> None:
        super().__init__(decode.server, decode.max_length, prefill.router, luck=decode.luck)
        self._prefill_trials, self._prefill = prefill, Prefill(prefill.server, workers, transfer_seconds)

    def capacity(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        return min(self.cold_capacity(workload), self.prefill_capacity(workload, replicas, headroom) / replicas)

    def is_saturated(self, workload: Workload, replicas: int, headroom: float) -> bool:
        return (workload.design_rate or 0) * headroom > replicas * self.capacity(workload, replicas, headroom)

    def prefill_capacity(self, workload: Workload, replicas: int, headroom: float = 1.0) -> float:
        """Requests a second that all the prefill workers can read and send."""
        if workload.has_chats and workload.design_rate:
            reading = self._capacity_with_hits(workload, replicas, headroom)
        else:
            reading = self._prefill_trials.cold_capacity(workload)
        return min(self._prefill.workers * reading, self.sending_capacity(workload))

    def sending_capacity(self, workload: Workload) -> float:
        prefill = self._prefill
        return prefill.workers * prefill.server.ranks / prefill.transfer_seconds(round(workload.mean_input))

    def _measure_with_hits(self, workload: Workload, replicas: int, headroom: float) -> float:
        """Of a prefill worker, whose cache must keep a chat for as long as its reply takes elsewhere."""
        return self._prefill_trials.capacity_as_in(self.serve(workload, replicas, headroom), workload)

    def _clock(self, traffic: Traffic, simulated: int, replicas: int, totals: Totals | None) -> Clock:
        prefill = replace(self._prefill, workers=self._prefill.workers * simulated // replicas)
        return SplitClock(self.server, self._as_run(traffic), simulated, self.router, totals, prefill)

    def _cell_replicas(self, workload: Workload, in_flight: float, replicas: int) -> int:
        """With the fleet's own ratio of workers."""
        workers = self._prefill.workers
        least = max(_FEWEST_IN_A_CELL * replicas / workers, self._crowd_replicas(in_flight))
        shares = ((count, workers * count / replicas) for count in range(math.ceil(least), replicas))
        return next((count for count, share in shares if share % 1 <= _ROUNDING * share), replicas)

    def _cache_tokens(self, workload: Workload, simulated: int, replicas: int) -> float:
        workers = self._prefill.workers
        return self._prefill_trials._cache_tokens(workload, workers * simulated // replicas, workers)
