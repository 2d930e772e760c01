"""Ranks candidate layouts by the fleet that each would need for all of a job's scenarios."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..forecast.replica import ReplicaModel, WorkerPool
from ..progress import report_progress
from ..schema.cost import PricedGpus, hourly
from ..schema.job import MAX_REPLICAS, Job
from ..workload.metrics import METRIC_NAMES
from ..workload.slo import Miss
from ..workload.workload import Workload
from .replica_count import ReplicaSizer

# A layout that needs both so many times the GPUs of the best so far, and so many more, is no runner-up.
_FAR_BEHIND = 1.3, 2
_MOST_FED = 200  # replicas, by one upstream worker
_CONFIRMED_WITHIN = 0.9  # a confirmed count is at least this share of the count from one sample, less one


class Candidate(Struct, frozen=True, eq=False):
    """A fleet that the search considers."""

    replica: ReplicaModel
    card: Calibration  # as it was given, even if the replica runs at its datasheet's peaks
    price: PricedGpus  # of one replica
    scenario: Workload  # the one that needs the most replicas
    replicas: int = 0  # not counting spares; 0 until it is sized
    spare: int = 0  # in each pool
    settings: tuple[tuple[str, int | str], ...] = ()  # that --optimize chose in place of the engine's defaults

    @property
    def pools(self) -> list[WorkerPool]:
        """Its pools of workers, starting with the one that generates the tokens."""
        return [WorkerPool(self.replica, self.replicas, self.price), *self.replica.upstream]

    @property
    def priced_gpus(self) -> list[PricedGpus]:
        return [pool.price._replace(gpus=(pool.workers + self.spare) * pool.replica.gpus) for pool in self.pools]

    @property
    def gpus(self) -> int:
        return sum(each.gpus for each in self.priced_gpus)

    @property
    def cost_per_hour(self) -> float:
        """The lower of owning and renting. With no prices, a GPU counts as 1."""
        return min(hourly(self.priced_gpus).values(), default=self.gpus)

    @property
    def card_and_precision(self) -> tuple[Calibration, str]:
        return self.replica.calibration, self.replica.deployment.model.precision

    def nodes(self, node_size: int) -> int:
        return sum(pool.replica.deployment.nodes(pool.workers + self.spare, node_size) for pool in self.pools)

    def scaled_to(self, replicas: int) -> "Candidate":
        """The fleet with so many replicas, and its other pools in proportion."""
        return replace(self, replicas=replicas, replica=self.replica.with_upstream_scaled(replicas / self.replicas))

    def alike(self, fleets: Sequence["Candidate"]) -> list["Candidate"]:
        """Those of `fleets` that have its card and precision."""
        return [each for each in fleets if each.card_and_precision == self.card_and_precision]


def rank(job: Job, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The fleets that would do, the best first. The best of each card and precision is always among them."""
    if job.searches:
        fleets = _confirmed(job, _sized_once(job, candidates))
    else:
        fleets = [with_failing_scenario(job, candidate) for candidate in candidates]
    if not fleets:
        raise InfeasibleError(why_none_will_do(job, candidates))

    def merit(fleet: Candidate) -> tuple[float, ...]:
        if job.has_fixed_size:
            is_overloaded = (fleet.replica.utilisation(fleet.scenario, fleet.replicas) or 0) >= 1
            return is_overloaded, len(problems(job, fleet)), *job.sizing.ordered(fleet.cost_per_hour, fleet.gpus)
        return *job.sizing.ordered(fleet.cost_per_hour, fleet.gpus), *_complexity(fleet)

    def reply_ms(fleet: Candidate) -> float:
        return fleet.replica.simulator.run(fleet.scenario, fleet.replicas).statistic("latency_ms", "mean")

    ties = [list(group) for _, group in groupby(sorted(fleets, key=merit), key=merit)]
    return [fleet for tied in ties for fleet in (sorted(tied, key=reply_ms) if tied[1:] else tied)]


def sized(
    job: Job, candidate: Candidate, most: int = MAX_REPLICAS, confirm: bool = False, least: int = 1
) -> Candidate | None:
    """The candidate with the fewest replicas within the limits for all scenarios. Any count it has is a first guess."""
    report_progress(f"Sizing a fleet of {candidate.replica}")
    most = min([most, *(_MOST_FED * pool.workers for pool in candidate.replica.upstream)])
    sizers = [sizer(job, candidate, scenario) for scenario in job.scenarios]
    if sizers[1:]:  # once the hardest has set the count, one run usually clears each of the others
        sizers.sort(key=lambda each: each.workload != candidate.scenario if confirm else -each.estimated_replicas)
    fleet = None
    for each in sizers:
        if (count := each.min_replicas(least, most, (fleet or candidate).replicas, confirm)) is None:
            return None
        if not fleet or count > fleet.replicas:
            fleet, least = replace(candidate, replicas=count, scenario=each.workload), count
    return fleet


def better_than(job: Job, best: Candidate | None, trial: Candidate) -> Candidate | None:
    """The trial, sized, if it beats the best so far. A fleet of fixed size does so by holding where that fails."""
    if not (most := most_to_win(job, best, trial)):
        return None
    if job.has_fixed_size:
        return None if problems(job, fleet := with_failing_scenario(job, trial)) else fleet
    found = sized(job, replace(trial, replicas=most if best else 0), most)
    return found and sized(job, found, most, confirm=True)


def most_to_win(job: Job, best: Candidate | None, trial: Candidate) -> int:
    """The most replicas with which the trial would beat the best so far."""
    if not best:
        return MAX_REPLICAS
    if job.has_fixed_size:
        return trial.replicas if problems(job, best) else 0

    def merit(fleet: Candidate) -> tuple[float, float]:
        return job.sizing.ordered(round(fleet.cost_per_hour, 9), fleet.gpus)

    # A fleet that costs the same, as within one machine, is still better for leaving more of its cards spare.
    return bisect_left(range(1, MAX_REPLICAS + 1), merit(best), key=lambda count: merit(replace(trial, replicas=count)))


def better_without_affinity(job: Job, best: Candidate) -> bool:
    """Whether the least-busy router beats the prefix router, as it can when the caches forget most chats anyway."""
    replica = best.replica
    keeps_chats = any(each.conversations for each in job.scenarios)
    if job.sizing.router or job.router != "prefix" or keeps_chats or replica.upstream or best.replicas == 1:
        return False
    balanced = ReplicaModel(replica.deployment, replica.calibration, router="least-busy")
    return bool(better_than(job, best, replace(best, replica=balanced)))


def sizer(job: Job, fleet: Candidate, scenario: Workload | None = None) -> ReplicaSizer:
    return ReplicaSizer(fleet.replica, scenario or fleet.scenario, job.targets, job.headroom)


def suffices(job: Job, fleet: Candidate) -> bool:
    """Whether the fleet carries every scenario with its headroom, judged on one sample of each."""
    return all(sizer(job, fleet, each).min_replicas(fleet.replicas, fleet.replicas) for each in job.scenarios)


def problems(job: Job, fleet: Candidate, scenario: Workload | None = None, confirm: bool = True) -> list[str]:
    return list(sizer(job, fleet, scenario).problems(fleet.replicas, confirm))


def close_call(job: Job, fleet: Candidate) -> Candidate | None:
    """The fleet itself, or the one with a replica fewer that a search rejected, if its verdict is within the noise."""
    counts = [fleet.replicas] if job.has_fixed_size else filter(None, [fleet.replicas, fleet.replicas - 1])
    return next((replace(fleet, replicas=count) for count in counts if sizer(job, fleet).is_close(count)), None)


def with_failing_scenario(job: Job, fleet: Candidate) -> Candidate:
    """A fleet of a given size, with the first scenario that it fails, or else the one that loads it most."""
    report_progress(f"Simulating a fleet of {fleet.replica}")
    scenarios = sorted(job.scenarios, key=lambda each: -(fleet.replica.utilisation(each, fleet.replicas) or 0))
    return replace(fleet, scenario=next((each for each in scenarios if problems(job, fleet, each)), scenarios[0]))


def why_none_will_do(job: Job, candidates: Sequence[Candidate]) -> str:
    def unloaded_misses(replica: ReplicaModel) -> list[Miss]:
        misses = [miss for each in job.scenarios for miss in job.targets.misses(replica.simulator.run_unloaded(each))]
        return list({miss.metric: miss for miss in sorted(misses, key=lambda miss: miss.forecast_ms)}.values())

    outcomes = {candidate.replica: unloaded_misses(candidate.replica) for candidate in candidates}
    closest = min(outcomes, key=lambda r: max((m.forecast_ms / m.target_ms for m in outcomes[r]), default=0))
    if not (misses := outcomes[closest]) and closest.upstream:
        return "No count of decode workers would do behind these prefill workers. Give more --prefill-replicas."
    if not misses:
        return f"Even {MAX_REPLICAS:,} replicas would not do. Check the rate, the bursts and the targets."
    nearest = " and ".join(f"{METRIC_NAMES[m.metric]} {m.nearest_workable_ms:,.10g} ms" for m in misses)
    return (
        f"The target cannot be met by any number of GPUs. On the layout that comes closest ({closest}), and with no"
        f" other request to serve, {' and '.join(map(str, misses))}. The nearest workable target is {nearest}. A faster"
        " card, a smaller model, a lower precision or shorter requests would go lower."
    )


def _own_gpus(fleet: Candidate) -> int:
    """The GPUs of its first pool. The others are the same for every layout of one card and precision."""
    return fleet.priced_gpus[0].gpus


def _sized_once(job: Job, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each candidate sized on single samples, unless it is far behind another of its card and precision."""
    fleets: list[Candidate] = []
    wants_runners_up = len(candidates[0].alike(candidates)) == len(candidates)  # or else those are the other cards
    for candidate in sorted(candidates, key=lambda each: _estimated_gpus(job, each)):
        most = MAX_REPLICAS
        if leader := min(candidate.alike(fleets), key=_own_gpus, default=None):
            gpus = _own_gpus(leader)
            far_behind = max(_FAR_BEHIND[0] * gpus, gpus + _FAR_BEHIND[1]) if wants_runners_up else gpus
            most = min(int(far_behind / candidate.replica.gpus) - candidate.spare, most)
            if most < 1:
                continue
            # The estimate tends to be off by the same factor for every layout.
            own, theirs = (sizer(job, each, leader.scenario) for each in (candidate, leader))
            guess = round(own.estimated_replicas * leader.replicas / theirs.estimated_replicas)
            if guess > most and own.surely_fails(_most_to_displace(leader, candidate)):
                continue
            # A pipeline seldom does as well as its estimate, and one run at the limit then rules it out.
            candidate = replace(candidate, replicas=most if candidate.replica.parallelism.pp > 1 else guess)
        if fleet := sized(job, candidate, most):
            fleets.append(fleet)
    return fleets


def _estimated_gpus(job: Job, candidate: Candidate) -> tuple[int, ...]:
    """A key that puts the likely winner first. Pipelines go last, since their estimate is the least reliable."""
    if candidate.replica.parallelism.pp > 1:
        return 1, candidate.replica.gpus
    replicas = max(sizer(job, candidate, scenario).estimated_replicas for scenario in job.scenarios)
    return 0, _own_gpus(replace(candidate, replicas=replicas)), candidate.replica.gpus


def _confirmed(job: Job, fleets: Sequence[Candidate]) -> list[Candidate]:
    """The fleets, with a confirmed count for the best of each card and precision and for any that might beat it."""
    leaders: list[Candidate] = []
    runners_up = []
    for fleet in sorted(fleets, key=lambda fleet: (_own_gpus(fleet), *_complexity(fleet))):
        rival = next(reversed(fleet.alike(leaders)), None)
        most = _most_to_displace(rival, fleet) if rival else MAX_REPLICAS
        if most >= _CONFIRMED_WITHIN * fleet.replicas - 1 and (sure := sized(job, fleet, most, confirm=True)):
            leaders.append(sure)
        elif rival:
            runners_up.append(replace(fleet, replicas=max(fleet.replicas, most + 1)))
    return leaders + runners_up


def _most_to_displace(leader: Candidate, rival: Candidate) -> int:
    """The most replicas with which a rival on the same card would rank higher. A tie goes to the simpler layout."""
    gpus = _own_gpus(leader) - (_complexity(rival) > _complexity(leader))
    return gpus // rival.replica.gpus - rival.spare


def _complexity(fleet: Candidate) -> tuple[bool, int]:
    return fleet.replica.parallelism.pp > 1, fleet.replica.gpus
