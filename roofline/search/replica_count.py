"""How many replicas of one layout some traffic needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..forecast.replica import ReplicaModel
from ..forecast.simulator import is_close
from ..schema.job import MAX_REPLICAS
from ..workload.slo import Targets
from ..workload.workload import Workload

_QUICK_CROWD = 500  # requests at once on one replica, which is still quick to simulate
_FIRST_STRIDES = 4, 50  # of a search, as parts of its first guess: from a bound, and from a rough answer


@dataclass(frozen=True)
class Need:
    """One scenario on one layout. An open loop must hold at its own rate, and at `headroom` times that."""

    replica: ReplicaModel
    workload: Workload
    targets: Targets
    headroom: float = 1.0

    @property
    def guess(self) -> float:
        """The replicas that the load and the open conversations need, whatever the latency."""
        rate = (self.workload.design_rate or 0) * self.headroom
        return max(rate and rate / self.replica.trials.cold_capacity(self.workload), self._for_room)

    def is_hopeless(self, most: int) -> bool:
        """Without simulating anything."""
        replica, rate = self.replica, (self.workload.design_rate or 0) * self.headroom
        return replica.is_too_slow(self.targets, self.workload, rate / most) or replica.is_swamped(
            self.workload, rate / most
        )

    def roughly(self, least: int, most: int) -> int | None:
        """The fewest from `least` to `most`, on one draw of the traffic for each count."""
        workload, trials = self.workload, self.replica.trials
        has_rivals = most < MAX_REPLICAS
        if has_rivals and not self._seems_enough(most):  # one light run rules out a layout that cannot match them
            return None
        if (least := max(least, self._least)) > most:
            return None
        crowd = workload.burst if workload.design_rate else workload.clients
        guess = min(most, max(least, math.ceil(self.guess), crowd // _QUICK_CROWD if self.targets.limits else 0))
        if not (has_rivals or self._seems_enough(guess)) and self.targets.misses(trials.serve_alone(workload)):
            return None
        return fewest(self._seems_enough, guess, guess // _FIRST_STRIDES[0], least, most)

    def surely(self, rough: int, most: int = MAX_REPLICAS) -> int | None:
        """The fewest, with each verdict simulated until it is clear."""
        if self._least > most:
            return None
        guess = min(max(rough, self._least), most)
        return fewest(lambda count: not self.failure(count), guess, guess // _FIRST_STRIDES[1], self._least, most)

    def failure(self, replicas: int) -> str | None:
        """What so many replicas fail by, if they do."""
        if replicas < self._for_room:
            return "conversations" if replicas < self._for_conversations else "capacity"
        if self._is_overloaded(replicas):
            return "capacity"
        for headroom in self._rates if self.targets.limits else ():
            if misses := self.targets.misses(
                self.replica.trials.settle(self.targets, self.workload, replicas, headroom)
            ):
                return max(misses, key=lambda miss: miss.forecast_ms / miss.target_ms).name
        return None

    def holds(self, replicas: int) -> bool:
        """On one draw of the traffic."""
        return replicas >= self._least and not self.is_hopeless(replicas) and self._seems_enough(replicas)

    def is_close(self, replicas: int) -> bool:
        if not self.targets.limits or replicas < self._least or self._is_overloaded(replicas):
            return False
        return is_close(self.targets, self.replica.trials.settle(self.targets, self.workload, replicas, self._rates[0]))

    def problems(self, replicas: int, settled: bool) -> Iterator[str]:
        """The same in sentences, at the scenario's own rate."""
        replica, workload, trials = self.replica, self.workload, self.replica.trials
        if (load := replica.utilisation(workload, replicas)) and load >= 1:
            yield (
                f"overload: {workload.design_rate:,.4g} requests/s arrive, and"
                f" {replicas * trials.capacity(workload, replicas):,.3g} can be served, so the queue grows without end"
            )
        elif self.targets.limits:
            served = trials.settle(self.targets, workload, replicas) if settled else trials.serve(workload, replicas)
            yield from map(str, self.targets.misses(served))
        if replicas < self._for_clients:
            yield (
                f"only {replicas * replica.most_running(workload):,} requests run at once, which leaves some of the"
                f" {workload.clients:,} clients always waiting"
            )
        if replicas < self._for_conversations:
            yield f"the pools hold only {replicas * replica.conversations_kept(workload):,} conversations"

    @property
    def _rates(self) -> tuple[float, ...]:
        """The lighter run is seldom the worse, except with a burst, which headroom does not enlarge."""
        return (self.headroom, 1.0) if self.workload.design_rate and self.headroom > 1 else (1.0,)

    @property
    def _least(self) -> int:
        """With chats, what the caches save is known only from a run."""
        return max(
            1,
            math.ceil(
                self._for_room if self.workload.has_chats and self.replica.deployment.role != "decode" else self.guess
            ),
        )

    @property
    def _for_conversations(self) -> float:
        workload = self.workload
        if self.replica.deployment.role == "decode":  # prefill workers keep them
            return 0
        return (workload.conversations or 0) * (1 + workload.growth) / self.replica.conversations_kept(workload)

    @property
    def _for_clients(self) -> float:
        """The replicas that give every client of a closed loop a place in a batch whenever it sends.

        TPOT leaves out the wait, so without this one replica would meet it with all the other clients in its queue. It
        holds under any target, so that adding one never lowers the count.
        """
        replica, workload = self.replica, self.workload
        if workload.design_rate or not self.targets.limits:
            return 0
        running = replica.most_running(workload)
        reply_seconds = workload.mean_output * replica.token_seconds(workload, running) if workload.think_time else 1
        return workload.clients / running / (1 + workload.think_time / reply_seconds)

    @property
    def _for_room(self) -> float:
        return max(self._for_conversations, self._for_clients)

    def _is_overloaded(self, replicas: int) -> bool:
        return self.replica.trials.is_saturated(self.workload, replicas, self.headroom)

    def _seems_enough(self, replicas: int) -> bool:
        rates = self._rates if self.workload.burst else self._rates[:1]
        meets = (self.replica.trials.seems_to_meet(self.targets, self.workload, replicas, each) for each in rates)
        return (not self.targets.limits or all(meets)) and not self._is_overloaded(replicas)


def fewest(holds: Callable[[int], bool], guess: int, stride: int, least: int, most: int) -> int | None:
    """Strides out from `guess`, in ever longer steps, until the verdict changes; then halves the gap."""
    stride = max(1, stride)
    if holds(guess):
        enough = guess
        while (fails := max(least - 1, enough - stride)) >= least and holds(fails):
            enough, stride = fails, 2 * stride
    else:
        fails = guess
        while fails < most and not holds(enough := min(most, fails + stride)):
            fails, stride = enough, 2 * stride
        if fails >= most:
            return None
    while enough - fails > 1:
        middle = (fails + enough) // 2
        fails, enough = (fails, middle) if holds(middle) else (middle, enough)
    return enough
