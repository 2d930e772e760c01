"""How many replicas carry the traffic within its targets, and what happens when some are lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..forecast.replica import ReplicaModel
from ..schema.cost import PricedGpus, hourly
from ..schema.job import MAX_REPLICAS, Job
from ..schema.plan import Outage
from ..workload.metrics import METRIC_NAMES
from ..workload.slo import Miss
from ..workload.workload import Workload
from .ranking import Standing, best_first
from .replica_count import Need

# An option that needs both so many times the GPUs of the best so far, and so many more, is no runner-up.
_FAR_BEHIND = 1.3, 4
_MOST_FED = 200  # decode workers, by one prefill worker
_ROUGH_WITHIN = 0.9  # the true count is at least this share of a rough one, less one


@dataclass(frozen=True)
class PrefillPool:
    replica: ReplicaModel
    workers: int
    least: int  # with no headroom
    each: PricedGpus  # of one worker


@dataclass(frozen=True)
class Candidate:
    """A layout, and what its GPUs cost."""

    replica: ReplicaModel
    card: Calibration  # as it was given, even if the replica runs at its datasheet's peaks
    each: PricedGpus  # of one replica
    prefill: PrefillPool | None = None
    changes: tuple[tuple[str, int | str], ...] = ()  # to the settings that the job left open

    def gpus(self, serving: int, spare: int) -> int:
        return sum(cards.gpus for cards in self.cards(serving, spare))

    def bill(self, serving: int, spare: int) -> float:
        """For an hour, owned or rented. With no prices, a GPU counts 1."""
        return min(hourly(self.cards(serving, spare)).values(), default=self.gpus(serving, spare))

    def cards(self, serving: int, spare: int) -> list[PricedGpus]:
        pools = [(self.each, serving), *([(self.prefill.each, self.prefill.workers)] if self.prefill else [])]
        return [each._replace(gpus=(count + spare) * each.gpus) for each, count in pools]

    @property
    def family(self) -> tuple[Calibration, str]:
        """Its card and precision."""
        return self.replica.calibration, self.replica.deployment.model.precision


@dataclass(frozen=True)
class Sized:
    candidate: Candidate
    serving: int  # replicas, not counting spares
    binding: Workload  # the scenario that needs the most


class FleetSearch:
    def __init__(self, job: Job) -> None:
        self.scenarios, self.targets, self.sizing = job.scenarios, job.targets, job.sizing
        self._headroom = 1.0 if job.sizing.replicas else 1 / job.sizing.utilisation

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
        if not self.sizing.replicas:
            found = self._settled(found)
        if not found:
            raise InfeasibleError(self.why_not(candidates))
        return best_first(found, self._standing, self.sizing.objective)

    def most_to_beat(self, best: Sized, candidate: Candidate) -> int:
        """The most replicas with which a candidate would be cheaper."""
        price = Candidate.gpus if self.sizing.objective == "gpus" else Candidate.bill
        spare, allowed = self.sizing.spare, price(best.candidate, best.serving, self.sizing.spare)
        if self.sizing.replicas:
            return self.sizing.replicas * self._standing(best).problems
        fixed = price(candidate, 0, spare)
        return max(0, math.ceil(round((allowed - fixed) / (price(candidate, 1, spare) - fixed), 9)) - 1)

    def better_than(self, best: Sized | None, candidate: Candidate) -> Sized | None:
        most = self.most_to_beat(best, candidate) if best else MAX_REPLICAS
        rough = self._size(candidate, most)
        if rough and self.sizing.replicas:
            return None if self._standing(rough).problems else rough
        return rough and self._settle(rough, most)

    def minimum_gpus(self, best: Sized, others: Sequence[Sized]) -> int:
        """With no headroom and no spares, on the layout of that card and precision that then needs fewest."""
        gpus = best.serving * best.candidate.replica.gpus
        for sized in (best, *others) if self._headroom > 1 else ():
            replica = sized.candidate.replica
            if sized.candidate.family == best.candidate.family and (most := (gpus - 1) // replica.gpus):
                scaled = replace(best, serving=math.ceil(best.serving / self._headroom))
                rough = scaled if sized is best else self._size(sized.candidate, most, headroom=1)
                if bare := rough and self._settle(rough, most, headroom=1):
                    gpus = bare.serving * replica.gpus
        return gpus + (pool.least * pool.replica.gpus if (pool := best.candidate.prefill) else 0)

    def sized_by(self, sized: Sized) -> str | None:
        if self.sizing.replicas or sized.serving == 1:
            return None
        return self._need(sized.candidate.replica, sized.binding).failure(sized.serving - 1)

    def is_close(self, sized: Sized) -> bool:
        counts = [sized.serving] if self.sizing.replicas else [sized.serving, sized.serving - 1]
        return any(map(self._need(sized.candidate.replica, sized.binding).is_close, counts))

    def problems(self, replica: ReplicaModel, workload: Workload, replicas: int, settled: bool = True) -> list[str]:
        """Why so many replicas fail the scenario, if they do."""
        return list(self._need(replica, workload).problems(replicas, settled))

    def outages(self, replica: ReplicaModel, replicas: int) -> list[Outage]:
        per_node = max(1, self.sizing.in_a_node(replica.deployment.gpu) // replica.gpus)
        losses = {"one replica": 1, "one node": min(per_node, replicas)}
        return [self._outage(replica, lost, replicas - count) for lost, count in losses.items()]

    def _outage(self, replica: ReplicaModel, lost: str, left: int) -> Outage:
        if not left:
            return Outage(lost=lost, replicas_left=0, holds=False, problems=("nothing is left to serve",))
        problems = max((self.problems(replica, workload, left, settled=False) for workload in self.scenarios), key=len)
        load = max(replica.utilisation(workload, left) or 0 for workload in self.scenarios) or None
        return Outage(lost=lost, replicas_left=left, holds=not problems, utilisation=load, problems=tuple(problems))

    def _need(self, replica: ReplicaModel, workload: Workload, headroom: float | None = None) -> Need:
        return Need(replica, workload, self.targets, headroom or self._headroom)

    def _size(self, candidate: Candidate, most: int, headroom: float | None = None) -> Sized | None:
        """Roughly."""
        if candidate.prefill and not self.sizing.replicas:
            most = min(most, _MOST_FED * candidate.prefill.workers)
        given, needs = self.sizing.replicas, [self._need(candidate.replica, each, headroom) for each in self.scenarios]
        if most < (given or 1) or (not given and any(need.is_hopeless(most) for need in needs)):
            return None
        needs.sort(key=lambda need: -need.guess if self.scenarios[1:] else 0)
        sized = Sized(candidate, given or 1, needs[0].workload)
        if given:
            failing = (need.workload for need in needs if any(need.problems(given, settled=True)))
            return replace(sized, binding=next(failing, sized.binding))
        for need in needs:
            if (count := need.roughly(sized.serving, most)) is None:
                return None
            if count > sized.serving:
                sized = Sized(candidate, count, need.workload)
        return sized

    def _settled(self, found: list[Sized]) -> list[Sized]:
        """Any that could be its family's best is sized again, surely. The others are only runners-up."""
        leaders: dict[tuple[Calibration, str], int] = {}
        kept = []
        for rough in sorted(found, key=self._gpus):
            family, replica = rough.candidate.family, rough.candidate.replica
            hoped = math.ceil(_ROUGH_WITHIN * rough.serving - 1) + self.sizing.spare
            if hoped * replica.gpus > leaders.get(family, math.inf):
                kept.append(rough)
            elif sized := self._settle(rough, MAX_REPLICAS):
                leaders[family] = min(self._gpus(sized), leaders.get(family, self._gpus(sized)))
                kept.append(sized)
        return kept

    def _settle(self, rough: Sized, most: int, headroom: float | None = None) -> Sized | None:
        sized = None
        for workload in sorted(self.scenarios, key=lambda workload: workload is not rough.binding):
            need = self._need(rough.candidate.replica, workload, headroom)
            if not sized or need.failure(sized.serving):
                if (count := need.surely(sized.serving if sized else rough.serving, most)) is None:
                    return None
                sized = Sized(rough.candidate, count, workload)
        return sized

    def _gpus(self, sized: Sized) -> int:
        """Leaving out prefill workers, which are the same throughout a family."""
        return (sized.serving + self.sizing.spare) * sized.candidate.replica.gpus

    def _standing(self, sized: Sized) -> Standing:
        """The simplest has no pipeline, and then small replicas."""
        replica, count = sized.candidate.replica, (sized.serving, self.sizing.spare)
        return Standing(
            problems=bool(self.sizing.replicas and self.problems(replica, sized.binding, sized.serving)),
            bill=sized.candidate.bill(*count),
            gpus=sized.candidate.gpus(*count),
            complexity=(replica.parallelism.pp > 1, replica.gpus),
            wait_ms=replica.trials.serve(sized.binding, sized.serving).statistic("latency_ms", "mean"),
        )

    def why_not(self, candidates: Sequence[Candidate]) -> str:
        def idle_misses(replica: ReplicaModel) -> list[Miss]:
            misses = [miss for w in self.scenarios for miss in self.targets.misses(replica.trials.serve_alone(w))]
            return list({miss.metric: miss for miss in sorted(misses, key=lambda miss: miss.forecast_ms)}.values())

        outcomes = {candidate.replica: idle_misses(candidate.replica) for candidate in candidates}
        closest = min(outcomes, key=lambda r: max((m.forecast_ms / m.target_ms for m in outcomes[r]), default=0))
        if not (misses := outcomes[closest]) and candidates[0].prefill:
            return "No count of decode workers would do behind these prefill workers. Give more --prefill-replicas."
        if not misses:
            return f"Even {MAX_REPLICAS:,} replicas would not do. Check the rate, the bursts and the targets."
        nearest = " and ".join(f"{METRIC_NAMES[m.metric]} {m.nearest_workable_ms:,.10g} ms" for m in misses)
        return (
            f"The target cannot be met by any number of GPUs, because even with no other request to serve, on the"
            f" layout that comes closest ({closest}), {' and '.join(map(str, misses))}. The nearest workable"
            f" target is {nearest}; a faster card, a smaller model, fewer bits or shorter requests would go lower."
        )
