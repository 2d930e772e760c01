"""Puts a plan together: the layouts to try, the fleet that wins, and all there is to say about it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace as changed
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.models import load_model
from ..calibration import Calibration
from ..cards.lookup import calibrate, last_probed
from ..engines.fits import uneven_fits
from ..explain.fleet import describe_fleet, fleet_cost
from ..explain.notes import server_notes, traffic_notes, with_lengths
from ..explain.serve_command import instructions
from ..explain.speculation import prefill_workers, speculating
from ..explain.warnings import caveats
from ..forecast import sweeps
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..schema.job import BatchJob, Job, Split
from ..schema.plan import Basis, FleetOption, Forecast, Load, Optimized, Plan, Scenario, Versus
from ..schema.unused_options import refuse_unused_options
from ..search import engine_tuning as optimizer
from ..search.candidates import Candidates
from ..search.fleet_search import Candidate, FleetSearch, Sized
from ..search.sensitivity import gpu_range
from ..step.stepper import Batch, Chunk, OperationTime, StepTimer
from ..workload.workload import Workload
from . import multi_model as mixing
from . import offline as batch

Cards = str | Calibration | Sequence[str | Calibration]

MAX_REQUESTS_IN_A_SEARCH = 10_000


class Solution(NamedTuple):
    """A plan, and the card and layout that it chose."""

    plan: Plan
    chosen: Candidate

    def steps(self) -> dict[str, list[OperationTime]]:
        """The plan's usual decode step and the prefill of its mean prompt, operation by operation."""
        plan, replica = self.plan, self.chosen.replica
        timer = StepTimer(replica.deployment.model, replica.calibration, replica.parallelism, plan.memory.kv_dtype)
        decode = Batch(plan.decode_batch, round(plan.mean_context) or plan.load.input_len)
        return {
            "decode": timer.breakdown(decode),
            "prefill": timer.breakdown(Batch(chunks=(Chunk(plan.load.input_len),))),
        }


class _Ranking(NamedTuple):
    fleets: list[Sized]  # the best first
    optimized: Optimized | None
    ordinary: Plan | None  # to set a disaggregated fleet against
    left_out: list[str]  # cards and precisions, each with the reason

    @property
    def uneven_fits(self) -> list[str]:
        replicas = (sized.candidate.replica for sized in self.fleets)
        return uneven_fits({replica.deployment.gpu.name: replica.constants.fit for replica in replicas})


def solve(job: Job, gpu: Cards | None = None) -> Solution:
    """On the best of the cards in `gpu`, or else on the kind of card that was probed last."""
    refuse_unused_options(job)
    return solve_part(job, gpu)


def solve_part(job: Job, gpu: Cards | None) -> Solution:
    """The same for a job that the planner derived from the user's, where some options may have no more to do."""
    named = [last_probed()] if gpu is None else [gpu] if isinstance(gpu, str | Calibration) else gpu
    if not named:
        raise InputError("Name at least one GPU.")
    cards = [calibrate(card) if isinstance(card, str) else card for card in named]
    notes = ["No --gpu was given, so this is for the kind of card that you probed last."] if gpu is None else []
    if job.batch.batch_requests:
        return _solve_batch(job, cards, notes)
    return _solve_routes(job, cards, notes) if job.routes else _Planner(job, notes).solve(cards)


def _solve_batch(job: Job, cards: Sequence[Calibration], notes: list[str]) -> Solution:
    """The fleet is sized for a rate that would end in time, and then described at its own full speed."""
    batch.check(job)
    last_reply_s = 0.0
    while True:
        planner = _Planner(batch.in_time(job, last_reply_s), notes)
        ranking = planner.rank(cards)
        best = batch.best_of(job, ranking.fleets)
        pace = batch.pace(best)
        if job.sizing.replicas or pace.last_reply_s <= last_reply_s or batch.is_on_time(job, pace):
            break
        last_reply_s = pace.last_reply_s
    sized = planner.sized_job
    gpus = gpu_range(sized, [best]) if job.has_ranges and sized.searches else None
    sizing = replace(job.sizing, replicas=best.serving)
    planner = _Planner(batch.at_rate(replace(job, sizing=sizing), pace.rate), notes)
    plan = planner.describe(ranking._replace(fleets=[changed(best, binding=planner.scenarios[0])])).plan
    return Solution(batch.finished(job, plan, best, gpus), best.candidate)


def _solve_routes(job: Job, cards: Sequence[Calibration], notes: list[str]) -> Solution:
    """The plan is of one model for everything, if that can be done, with the routes beside it on the same card."""
    mixing.check(job)
    single = None
    try:
        solution = _Planner(job, notes).solve(cards)
        single = solution.plan
    except InfeasibleError as refusal:
        if not (rest := mixing.own_share(job)):
            raise
        said = f"This plan is for what no route takes, since one model cannot serve everything: {refusal}"
        solution = _Planner(rest, [*notes, said]).solve(cards)
    card = solution.chosen.card
    on_card = replace(job, prices=job.prices.of_each(len(cards))[cards.index(card)])
    mixed = mixing.mix(on_card, single, lambda part: solve_part(part, card).plan)
    return Solution(replace(solution.plan, mixed=mixed), solution.chosen)


class _Planner:
    def __init__(self, job: Job, notes: list[str]) -> None:
        setup, sizing, prices = job.setup, job.sizing, job.prices
        if setup.weights and sizing.precisions:
            raise InputError("Give --weights for one precision, or --precisions to search several, not both.")
        if sizing.objective == "cost" and not prices.has_gpus:
            raise InputError("To find the lowest cost, give the price of a GPU: --price or --purchase-price.")
        self.job, self.sizing = job, sizing
        self.models = [load_model(job.model, weights) for weights in job.precisions]
        context = setup.stated_length or self.models[0].max_context
        self.notes = [*notes, *(note for each in job.scenarios for note in traffic_notes(each, context))]
        # Verdicts rest on draws of the search's own, so that no seed moves them. A benchmark is its one draw.
        self.scenarios = [
            replace(with_lengths(each, context), seed=each.seed if each.requests else 0) for each in job.scenarios
        ]
        if job.searches and any((workload.requests or 0) > MAX_REQUESTS_IN_A_SEARCH for workload in job.scenarios):
            raise InputError(
                f"A fleet search simulates the run many times, so --requests is at most {MAX_REQUESTS_IN_A_SEARCH:,}."
                " Leave it out, or give --replicas."
            )
        self.sized_job = replace(job, scenarios=self.scenarios)
        self.search = FleetSearch(self.sized_job)

    def solve(self, cards: Sequence[Calibration]) -> Solution:
        return self.describe(self.rank(cards))

    def describe(self, ranking: _Ranking) -> Solution:
        ranked, optimized = ranking.fleets, ranking.optimized
        best, job = ranked[0], self.sized_job
        replica, workload = best.candidate.replica, best.binding
        deployment, constants, memory = replica.deployment, replica.constants, replica.memory
        scenarios = Rows(
            self._scenario(best.candidate, each, best.serving, given.seed)
            for each, given in zip(self.scenarios, self.job.scenarios, strict=True)
        )
        binding = scenarios[self.scenarios.index(workload)]
        fleet = describe_fleet(job, self.search, ranked)
        warnings = caveats(replica, self.scenarios, workload, self.job.targets, fleet, binding.forecast)
        plan = Plan(
            **asdict(binding.forecast),
            model=deployment.model.name,
            estimated=bool(deployment.model.estimated),
            engine=deployment.engine.name,
            engine_version=str(deployment.engine.version),
            layout=fleet.layout,
            calibration=Basis(
                source=replica.source,
                description=replica.description,
                engine_overheads=constants.origin,
                fit=constants.fit,
            ),
            load=binding.load,
            targets=self.job.targets,
            max_model_len=deployment.max_model_len,
            memory=memory,
            requests_that_fit=replica.requests_that_fit(workload),
            requests_that_fit_at_max_len=memory.requests_that_fit(deployment.max_model_len, workload.shared_prefix),
            ceiling=replica.at_datasheet_peaks().forecast(workload, best.serving).as_ceiling_of(binding.forecast),
            scenarios=scenarios,
            fleet=fleet,
            cost=fleet_cost(job, ranked, scenarios[0].forecast, _at_their_rates(job, scenarios)),
            sweep=sweeps.by_clients(replica, workload, best.serving if best.candidate.prefill else 1)
            if job.sweep
            else Rows(),
            rate_sweep=sweeps.by_rate(replica, workload, best.serving, binding.forecast) if job.sweep else Rows(),
            launch=instructions(
                replica,
                _as_benchmarked(workload, binding.forecast),
                best.serving,
                self.sizing,
                binding.forecast.cache_hit_share,
            ),
            problems=[f"{s.load.name}: {p}" if scenarios[1:] else p for s in scenarios for p in s.problems],
            notes=list(dict.fromkeys([*self.notes, *ranking.left_out, *server_notes(replica), *constants.notes])),
            warnings=list(
                dict.fromkeys([*warnings, *ranking.uneven_fits, *(optimized.affects_quality if optimized else ())])
            ),
            speculation=speculating(replica, workload, binding.forecast),
            prefill=prefill_workers(best, binding.forecast, self.sizing.spare),
            optimized=optimized,
        )
        return Solution(replace(plan, versus=self._versus(plan, ranking.ordinary)), best.candidate)

    def rank(self, cards: Sequence[Calibration]) -> _Ranking:
        began, job, ordinary = time.monotonic(), self.sized_job, self._ordinary(cards)
        if ordinary:  # prefill workers are sized by a rate, and clients are taken to send as fast as they do there
            job = _at_their_rates(job, ordinary.scenarios)
        usual = Candidates(job, self.models)
        if not job.optimize:
            ranked = self.search.rank(candidates := usual.on(cards))
            return _Ranking(ranked, None, ordinary, [*map(str, usual.refusals), *self._left_out(candidates, ranked)])
        candidates = optimizer.candidates(usual, cards)
        ranked, is_complete = optimizer.optimize(self.search, candidates, began)
        optimized = optimizer.report(ranked[0].candidate, candidates, ranked[0].binding, is_complete)
        return _Ranking(ranked, optimized, ordinary, list(self._left_out(candidates, ranked)))

    def _left_out(self, candidates: Sequence[Candidate], ranked: Sequence[Sized]) -> Iterator[str]:
        served = {sized.candidate.family for sized in ranked}
        for card, precision in dict.fromkeys(each.family for each in candidates if each.family not in served):
            own = [each for each in candidates if each.family == (card, precision)]
            yield f"{card.gpu.name} at {precision} is left out. {self.search.why_not(own)}"

    def _ordinary(self, cards: Sequence[Calibration]) -> Plan | None:
        if not self.job.split.is_asked or (self.job.split.prefill_replicas and not self.job.split.disaggregate):
            return None
        sizing = replace(self.sizing, replicas=None)
        job = replace(self.job, split=Split(), sizing=sizing, sweep=False, batch=BatchJob(), routes=())
        with suppress(InfeasibleError):
            return solve_part(job, cards).plan
        return None

    def _versus(self, plan: Plan, ordinary: Plan | None) -> Versus | None:
        if not (self.job.split.disaggregate or ordinary):
            return None
        if not ordinary:
            return Versus(ordinary=None, split_wins=not plan.problems)

        def bill(each: Plan) -> float:
            return (each.fleet.cost_per_hour or each.fleet.gpus) / (1 if self.job.has_goal else each.output_tok_s.mean)

        option = FleetOption(**{name: getattr(ordinary.fleet, name) for name in FleetOption.__struct_fields__})
        return Versus(ordinary=option, split_wins=not plan.problems and bill(plan) < bill(ordinary))

    def _scenario(self, candidate: Candidate, workload: Workload, replicas: int, seed: int) -> Scenario:
        replica = candidate.replica
        prompt = workload.mean_input
        if workload.turns > 1 and workload.requests:  # which may end before its chats do
            prompt = fmean(request.prompt for request in replica.trials.serve(workload, replicas).requests)
        load = Load(
            name=workload.name,
            input_len=round(prompt),
            output_len=round(workload.mean_output),
            concurrency=None if workload.design_rate else workload.clients,
            rate=workload.design_rate,
            requests=workload.requests,
        )
        problems = self.search.problems(replica, workload, replicas)
        seeded = replace(workload, seed=seed)
        missed = [
            [miss.metric for miss in self.job.targets.misses(replica.trials.serve(each, replicas))]
            for each in (workload, seeded)
        ]
        shown = seeded if missed[0] == missed[1] else workload
        forecast = replica.forecast(shown, replicas)
        if self.job.spec and not candidate.prefill:
            real = ReplicaModel(replica.deployment, candidate.card, router=self.job.router)
            forecast = forecast.as_ceiling_of(real.forecast(shown, replicas))
        return Scenario(
            load=load,
            forecast=forecast,
            utilisation=replica.utilisation(workload, replicas),
            problems=problems,
        )


def _as_benchmarked(workload: Workload, forecast: Forecast) -> Workload:
    """A benchmark's clients cannot pause, so users who think become the rate that they make."""
    return _at_its_rate(workload, forecast) if workload.think_time else workload


def _at_their_rates(job: Job, served: Sequence[Scenario]) -> Job:
    pairs = zip(job.scenarios, served, strict=True)
    return replace(job, scenarios=[_at_its_rate(workload, each.forecast) for workload, each in pairs])


def _at_its_rate(workload: Workload, forecast: Forecast) -> Workload:
    if workload.design_rate:
        return workload
    return replace(workload, concurrency=None, growth=0.0, rate=float(f"{forecast.requests_per_s:.4g}"))
