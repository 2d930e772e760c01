"""Finds the fewest replicas of one layout that carry one scenario within its targets."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..forecast.replica import ReplicaModel
from ..schema.job import MAX_REPLICAS
from ..workload.slo import Targets
from ..workload.workload import Workload

_QUICK_CROWD = 500  # requests at once on one replica, which is still quick to simulate
_FIRST_STRIDE = 0.04  # of a search, as a share of the count that it starts from
_SURELY_SLOWER = 0.6  # simulated steps have not been seen to take less than this share of the estimate's


class ReplicaSizer(NamedTuple):
    """An open loop must meet the targets at its own rate, and at `headroom` times that rate.

    With `confirm`, a method simulates until its verdict is statistically clear. Without, it trusts one sample.
    """

    replica: ReplicaModel
    workload: Workload
    targets: Targets
    headroom: float = 1.0

    def min_replicas(self, least: int, most: int, near: int = 0, confirm: bool = False) -> int | None:
        """The fewest from `least` to `most` that suffice. The search starts at `near`, or else at the estimate."""
        least = max(least, math.ceil(self._min_for_memory))
        if least > most or self.surely_fails(most):
            return None
        start = min(max(near or self.estimated_replicas, least), most)

        def suffices(replicas: int) -> bool:
            return not self.violation(replicas, confirm)

        # With no limit, the search would try ever larger fleets for a target that even an idle replica misses.
        is_open_ended = most == MAX_REPLICAS and not confirm and self.targets.limits and not suffices(start)
        if is_open_ended and self.targets.misses(self.replica.simulator.run_unloaded(self.workload)):
            return None
        return galloping_search(suffices, start, least, most)

    def surely_fails(self, replicas: int) -> bool:
        """Whether so many fail by such a margin of the analytic estimate that no simulation is needed."""
        return replicas < 1 or self._fails_estimate(replicas, _SURELY_SLOWER)

    @property
    def estimated_replicas(self) -> int:
        """The fewest replicas by the analytic estimate, with nothing simulated."""
        crowd = self.workload.burst if self.workload.design_rate else self.workload.clients
        least = max(1, math.ceil(self._min_for_memory), crowd // _QUICK_CROWD if self.targets.limits else 0)
        if self._rate:
            least = max(least, math.ceil(self._rate / self.replica.estimate(self.workload).max_rate))
        least = min(least, MAX_REPLICAS)
        return galloping_search(lambda count: not self._fails_estimate(count), least, least, MAX_REPLICAS) or least

    def violation(self, replicas: int, confirm: bool = True) -> str | None:
        """The name of a constraint that so many replicas violate, or None if they suffice."""
        simulator, workload, targets = self.replica.simulator, self.workload, self.targets
        if replicas < self._min_for_memory:
            return "conversations" if replicas < self._min_for_conversations else "capacity"
        # A lighter load is seldom the worse, except with a burst, which headroom does not enlarge.
        loads = dict.fromkeys([self.headroom, 1.0] if self._rate else [1.0]) if targets.limits else {}
        if not confirm:
            once = list(loads) if workload.burst else list(loads)[:1]
            if not all(simulator.passes_once(targets, workload, replicas, headroom) for headroom in once):
                return "a target"
        if simulator.is_saturated(workload, replicas, self.headroom):
            return "capacity"
        for headroom in loads if confirm else ():
            if misses := targets.misses(simulator.run_until_significant(targets, workload, replicas, headroom)):
                return max(misses, key=lambda miss: miss.forecast_ms / miss.target_ms).name
        return None

    def is_close(self, replicas: int) -> bool:
        """Whether so many replicas meet or miss a target by less than the simulation's noise."""
        if not self.targets.limits or self.violation(replicas) in ("capacity", "conversations"):
            return False
        headroom = self.headroom if self._rate else 1.0
        return self.targets.is_close(self.replica.simulator.run(self.workload, replicas, headroom))

    def problems(self, replicas: int, confirm: bool = True) -> Iterator[str]:
        """A phrase for each way in which so many replicas fail at the scenario's own rate."""
        replica, workload, simulator = self.replica, self.workload, self.replica.simulator
        if (load := replica.utilisation(workload, replicas)) and load >= 1:
            yield (
                f"overload: {workload.design_rate:,.4g} requests/s arrive, and only"
                f" {replicas * simulator.max_throughput(workload, replicas):,.3g} can be served, so the queue grows"
                " without end"
            )
        elif self.targets.limits:
            if confirm:
                simulator.run_until_significant(self.targets, workload, replicas)
            yield from map(str, self.targets.misses(simulator.run(workload, replicas)))
        if replicas < self._min_for_clients:
            yield (
                f"only {replicas * replica.most_running(workload):,} requests run at once, which leaves some of the"
                f" {workload.clients:,} clients always waiting"
            )
        if replicas < self._min_for_conversations:
            yield f"the KV pools hold only {replicas * replica.conversations_kept(workload):,} conversations"

    @property
    def _rate(self) -> float:
        return (self.workload.design_rate or 0) * self.headroom

    def _fails_estimate(self, replicas: int, step_share: float = 1.0) -> bool:
        """Whether they would be overloaded or miss the TPOT target if steps took `step_share` of the estimate."""
        workload, rate = self.workload, step_share * self._rate / replicas
        if step_share < 1 and (workload.trace or workload.requests or workload.cancellations):
            return False  # the mean lengths and a steady state may be far from such traffic
        estimate = self.replica.estimate(workload, rate)
        if rate > estimate.max_rate:
            return True
        if not self.targets.tpot_ms or workload.replies.shortest < 2:
            return False
        batch = estimate.in_flight(rate) if rate else 1 if workload.think_time else workload.clients / replicas
        if step_share < 1 and self.replica.config.microbatches > 1:
            batch = 1  # a pipeline may hide most of the prompts' time, or none of it
        seconds = estimate.token_seconds(min(math.ceil(batch), estimate.max_batch))
        return 1e3 * step_share * seconds > self.targets.tpot_ms

    @property
    def _min_for_conversations(self) -> float:
        workload = self.workload
        if self.replica.upstream:  # whose caches keep them
            return 0
        return (workload.conversations or 0) * (1 + workload.growth) / self.replica.conversations_kept(workload)

    @property
    def _min_for_clients(self) -> float:
        """The replicas that give every client of a closed loop a place in a batch whenever it sends.

        TPOT leaves out the wait, so without this one replica would meet it with all the other clients in its queue. It
        holds under any target, so that adding one never lowers the count.
        """
        workload = self.workload
        if workload.design_rate or not self.targets.limits:
            return 0
        running = self.replica.most_running(workload)
        reply_seconds = workload.mean_output * self.replica.estimate(workload).token_seconds(running)
        return workload.clients / running / (1 + workload.think_time / reply_seconds)

    @property
    def _min_for_memory(self) -> float:
        return max(self._min_for_conversations, self._min_for_clients)


def galloping_search(suffices: Callable[[int], bool], start: int, least: int, most: int) -> int | None:
    """The least number that suffices. It doubles its stride from `start` until the verdict changes, then bisects."""
    stride = max(1, int(_FIRST_STRIDE * start))
    if suffices(start):
        enough = start
        while (too_few := max(least - 1, enough - stride)) >= least and suffices(too_few):
            enough, stride = too_few, 2 * stride
    else:
        too_few = start
        while too_few < most and not suffices(enough := min(most, too_few + stride)):
            too_few, stride = enough, 2 * stride
        if too_few >= most:
            return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough
