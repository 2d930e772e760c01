"""How many replicas carry the traffic within its targets, and what happens when some are lost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..workload.metrics import METRIC_NAMES
from ..workload.targets import Miss
from ..workload.workload import Workload
from .answer import Outage
from .job import MAX_REPLICAS, Job
from .ranking import Standing, best_first
from .replica_model import ReplicaModel

# An option that needs both so many times the GPUs of the best so far, and so many more, is no runner-up.
_FAR_BEHIND = 1.3, 4
_QUICK_CROWD = 500  # requests at once on one replica, which is still quick to simulate


@dataclass(frozen=True)
class Candidate:
    """A layout, and what one of its GPUs costs an hour."""

    replica: ReplicaModel
    card: Calibration  # as it was given, even if the replica runs at its datasheet's peaks
    price: float | None

    @property
    def family(self) -> tuple[Calibration, str]:
        """Its card and precision."""
        return self.replica.calibration, self.replica.deployment.model.weights


@dataclass(frozen=True)
class Sized:
    candidate: Candidate
    serving: int  # replicas, not counting spares
    binding: Workload  # the scenario that needs the most


class FleetSearch:
    def __init__(self, job: Job) -> None:
        self.scenarios, self.targets, self.sizing = job.scenarios, job.targets, job.sizing

    def rank(self, candidates: Sequence[Candidate]) -> list[Sized]:
        """The best first. Each card's and precision's best is always among them."""
        found: list[Sized] = []
        one_family = len({candidate.family for candidate in candidates}) == 1
        for candidate in sorted(candidates, key=lambda candidate: candidate.replica.gpus):
            rivals = [self._gpus(sized) for sized in found if sized.candidate.family == candidate.family]
            gpus = min(rivals, default=math.inf)
            if one_family:  # otherwise the runners-up are the other families
                gpus = max(_FAR_BEHIND[0] * gpus, gpus + _FAR_BEHIND[1])
            if sized := self._size(candidate, most=int(min(MAX_REPLICAS, gpus / candidate.replica.gpus))):
                found.append(sized)
        if not found:
            raise InfeasibleError(self._why_not(candidates))
        return best_first(found, self._standing, self.sizing.objective)

    def problems(self, replica: ReplicaModel, workload: Workload, replicas: int) -> list[str]:
        """Why so many replicas fail the scenario, if they do."""
        problems = []
        if (load := replica.utilisation(workload, replicas)) and load >= 1:
            problems.append(
                f"overload: {workload.design_rate:,.4g} requests/s arrive, and"
                f" {replicas * replica.capacity(workload):,.3g} can be served, so the queue grows without end"
            )
        elif self.targets.limits:
            problems += map(str, self.targets.misses(replica.serve(workload, replicas)))
        if replicas < _replicas_for_conversations(replica, workload):
            problems.append(f"the pools hold only {replicas * replica.requests_that_fit(workload):,} conversations")
        return problems

    def outages(self, replica: ReplicaModel, replicas: int) -> list[Outage]:
        per_node = max(1, self.sizing.gpus_per_node // replica.gpus)
        losses = {"one replica": 1, "one node": min(per_node, replicas)}
        return [self._outage(replica, lost, replicas - count) for lost, count in losses.items()]

    def _outage(self, replica: ReplicaModel, lost: str, left: int) -> Outage:
        if not left:
            return Outage(lost=lost, replicas_left=0, holds=False, problems=("nothing is left to serve",))
        problems = max((self.problems(replica, workload, left) for workload in self.scenarios), key=len)
        load = max(replica.utilisation(workload, left) or 0 for workload in self.scenarios) or None
        return Outage(lost=lost, replicas_left=left, holds=not problems, utilisation=load, problems=tuple(problems))

    def _size(self, candidate: Candidate, most: int) -> Sized | None:
        replica, given = candidate.replica, self.sizing.replicas
        if most < (given or 1) or (not given and self._is_hopeless(replica, most)):
            return None
        heaviest_first = sorted(self.scenarios, key=lambda workload: -self._for_load(replica, workload))
        binding = heaviest_first[0]
        if given:
            failing = (workload for workload in heaviest_first if self.problems(replica, workload, given))
            return Sized(candidate, given, next(failing, binding))
        count = max(1, math.ceil(self._for_load(replica, binding)))
        if count > most:
            return None
        for workload in heaviest_first if self.targets.limits else ():
            if (enough := self._for_targets(replica, workload, count, most)) is None:
                return None
            if enough > count:
                count, binding = enough, workload
        return Sized(candidate, count, binding)

    def _is_hopeless(self, replica: ReplicaModel, most: int) -> bool:
        """Without simulating anything."""
        return any(
            replica.is_too_slow(self.targets, workload)
            or replica.is_swamped(workload, (workload.design_rate or 0) / self.sizing.utilisation / most)
            for workload in self.scenarios
        )

    def _for_load(self, replica: ReplicaModel, workload: Workload) -> float:
        """The replicas that the load and the open conversations need, whatever the latency."""
        share = (replica.utilisation(workload, 1) or 0) / self.sizing.utilisation
        # TPOT leaves out the wait, so one replica would meet it with every other client in the queue.
        if self.targets.limits.keys() == {"tpot_ms"} and not workload.design_rate:
            share = workload.clients / replica.most_running(workload)
        return max(share, _replicas_for_conversations(replica, workload))

    def _for_targets(self, replica: ReplicaModel, workload: Workload, least: int, most: int) -> int | None:
        """The lighter run is seldom the worse, except with a burst, which headroom does not enlarge."""
        headroom = 1 / self.sizing.utilisation if workload.design_rate else 1.0

        def with_headroom(replicas: int) -> bool:
            return replica.meets(self.targets, workload, replicas, headroom)

        def both_ways(replicas: int) -> bool:
            return with_headroom(replicas) and replica.meets(self.targets, workload, replicas)

        if not workload.burst:
            enough = self._fewest(with_headroom, replica, workload, least, most)
            if enough is None or both_ways(enough):
                return enough
        return self._fewest(both_ways, replica, workload, least, most)

    def _fewest(
        self, holds: Callable[[int], bool], replica: ReplicaModel, workload: Workload, least: int, most: int
    ) -> int | None:
        has_rivals = most < MAX_REPLICAS
        if has_rivals and not holds(most):  # one light run rules out a layout that cannot match them
            return None
        crowd = workload.burst if workload.design_rate else workload.clients
        first = min(most, max(least, crowd // _QUICK_CROWD))
        if holds(first):
            return _bisect(holds, least - 1, first)
        if not has_rivals and self.targets.misses(replica.serve_alone(workload)):
            return None
        return _gallop(holds, first, most)

    def _gpus(self, sized: Sized) -> int:
        return (sized.serving + self.sizing.spare) * sized.candidate.replica.gpus

    def _standing(self, sized: Sized) -> Standing:
        """The simplest has no pipeline, and then small replicas."""
        replica, gpus = sized.candidate.replica, self._gpus(sized)
        return Standing(
            problems=bool(self.sizing.replicas and self.problems(replica, sized.binding, sized.serving)),
            bill=gpus * (sized.candidate.price or 1),
            gpus=gpus,
            complexity=(replica.parallelism.pp > 1, replica.gpus),
            wait_ms=replica.serve(sized.binding, sized.serving).statistic("latency_ms", "mean"),
        )

    def _why_not(self, candidates: Sequence[Candidate]) -> str:
        def idle_misses(replica: ReplicaModel) -> list[Miss]:
            misses = [miss for w in self.scenarios for miss in self.targets.misses(replica.serve_alone(w))]
            return list({miss.metric: miss for miss in sorted(misses, key=lambda miss: miss.forecast_ms)}.values())

        outcomes = {candidate.replica: idle_misses(candidate.replica) for candidate in candidates}
        closest = min(outcomes, key=lambda r: max((m.forecast_ms / m.target_ms for m in outcomes[r]), default=0))
        if not (misses := outcomes[closest]):
            return f"Even {MAX_REPLICAS:,} replicas would not do. Check the rate, the bursts and the targets."
        nearest = " and ".join(f"{METRIC_NAMES[m.metric]} {m.nearest_workable_ms:,.10g} ms" for m in misses)
        return (
            f"The target cannot be met by any number of GPUs, because even with no other request to serve, on the"
            f" layout that comes closest ({closest}), {' and '.join(map(str, misses))}. The nearest workable"
            f" target is {nearest}; a faster card, a smaller model, fewer bits or shorter requests would go lower."
        )


def _replicas_for_conversations(replica: ReplicaModel, workload: Workload) -> float:
    return (workload.conversations or 0) * (1 + workload.growth) / replica.requests_that_fit(workload)


def _gallop(holds: Callable[[int], bool], fails: int, most: int) -> int | None:
    """The first count above `fails` that holds, if any does up to `most`."""
    stride = max(1, fails // 4)
    while fails < most and not holds(enough := min(most, fails + stride)):
        fails, stride = enough, 2 * stride
    return _bisect(holds, fails, enough) if fails < most else None


def _bisect(holds: Callable[[int], bool], fails: int, enough: int) -> int:
    while enough - fails > 1:
        middle = (fails + enough) // 2
        fails, enough = (fails, middle) if holds(middle) else (middle, enough)
    return enough
