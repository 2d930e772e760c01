"""How many replicas carry the traffic within its targets, and what happens when some are lost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..options import MAX_REPLICAS
from ..workload.workload import Workload
from .forecast import METRIC_NAMES
from .goals import Miss, Sizing, Targets, nearest_workable
from .replica_model import Replica

# An option that needs both so many times the GPUs of the best so far, and so many more, is no runner-up.
_FAR_BEHIND = 1.3, 4
_QUICK_CROWD = 500  # requests at once on one replica, which is still quick to simulate


@dataclass(frozen=True)
class Candidate:
    """A layout, and what one of its GPUs costs an hour."""

    replica: Replica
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


class Outage(msgspec.Struct, frozen=True, kw_only=True):
    """The design load on what is left, in the scenario that suffers most."""

    lost: str
    replicas_left: int
    holds: bool
    utilisation: float | None = None
    problems: tuple[str, ...] = ()


class Search:
    def __init__(self, scenarios: Sequence[Workload], targets: Targets, sizing: Sizing) -> None:
        self.scenarios = scenarios
        self.targets = targets
        self.sizing = sizing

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
        return sorted(found, key=self._merit)

    def problems(self, replica: Replica, workload: Workload, replicas: int) -> list[str]:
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

    def outages(self, replica: Replica, replicas: int) -> list[Outage]:
        per_node = max(1, self.sizing.gpus_per_node // replica.gpus)
        losses = {"one replica": 1, "one node": min(per_node, replicas)}
        return [self._outage(replica, lost, replicas - count) for lost, count in losses.items()]

    def _outage(self, replica: Replica, lost: str, left: int) -> Outage:
        if not left:
            return Outage(lost=lost, replicas_left=0, holds=False, problems=("nothing is left to serve",))
        problems = max((self.problems(replica, workload, left) for workload in self.scenarios), key=len)
        load = max(replica.utilisation(workload, left) or 0 for workload in self.scenarios) or None
        return Outage(lost=lost, replicas_left=left, holds=not problems, utilisation=load, problems=tuple(problems))

    def _size(self, candidate: Candidate, most: int) -> Sized | None:
        replica, given = candidate.replica, self.sizing.replicas
        if most < (given or 1):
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

    def _for_load(self, replica: Replica, workload: Workload) -> float:
        """The replicas that the load and the open conversations need, whatever the latency."""
        share = (replica.utilisation(workload, 1) or 0) / self.sizing.utilisation
        # TPOT leaves out the wait, so one replica would meet it with every other client in the queue.
        if self.targets.limits.keys() == {"tpot_ms"} and not workload.design_rate:
            share = workload.clients / replica.most_running(workload)
        return max(share, _replicas_for_conversations(replica, workload))

    def _for_targets(self, replica: Replica, workload: Workload, least: int, most: int) -> int | None:
        misses = self.targets.misses

        def holds(replicas: int) -> bool:
            # Headroom does not enlarge a burst, so by chance the lighter run can be the worse one.
            if workload.design_rate and misses(replica.serve(workload, replicas, 1 / self.sizing.utilisation)):
                return False
            return not misses(replica.serve(workload, replicas))

        if most < MAX_REPLICAS and not holds(most):  # one light run rules out a layout that cannot match its rivals
            return None
        crowd = workload.burst if workload.design_rate else workload.clients
        first = min(most, max(least, crowd // _QUICK_CROWD))
        if holds(first):
            return _bisect(holds, least - 1, first)
        if misses(replica.serve_alone(workload)):
            return None
        return _gallop(holds, first, most)

    def _gpus(self, sized: Sized) -> int:
        return (sized.serving + self.sizing.spare) * sized.candidate.replica.gpus

    def _merit(self, sized: Sized) -> tuple[float, ...]:
        """Among equals in price and count, the simplest: no pipeline, then small replicas, then the fastest."""
        replica, gpus = sized.candidate.replica, self._gpus(sized)
        cost = gpus * (sized.candidate.price or 1)
        fails = bool(self.sizing.replicas and self.problems(replica, sized.binding, sized.serving))
        order = (gpus, cost) if self.sizing.objective == "gpus" else (cost, gpus)
        return (
            fails,
            *order,
            replica.deployment.pp > 1,
            replica.gpus,
            replica.serve(sized.binding, sized.serving).statistic("latency_ms", "mean"),
        )

    def _why_not(self, candidates: Sequence[Candidate]) -> str:
        def idle_misses(replica: Replica) -> list[Miss]:
            misses = [miss for w in self.scenarios for miss in self.targets.misses(replica.serve_alone(w))]
            return list({miss.metric: miss for miss in sorted(misses, key=lambda miss: miss.forecast_ms)}.values())

        outcomes = {candidate.replica: idle_misses(candidate.replica) for candidate in candidates}
        closest = min(outcomes, key=lambda r: max((m.forecast_ms / m.target_ms for m in outcomes[r]), default=0))
        if not (misses := outcomes[closest]):
            return f"Even {MAX_REPLICAS:,} replicas would not do. Check the rate, the bursts and the targets."
        nearest = " and ".join(f"{METRIC_NAMES[m.metric]} {nearest_workable(m):,.10g} ms" for m in misses)
        return (
            f"The target cannot be met by any number of GPUs, because even with no other request to serve, on the"
            f" layout that comes closest ({closest}), {' and '.join(map(str, misses))}. The nearest workable"
            f" target is {nearest}; a faster card, a smaller model, fewer bits or shorter requests would go lower."
        )


def _replicas_for_conversations(replica: Replica, workload: Workload) -> float:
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
