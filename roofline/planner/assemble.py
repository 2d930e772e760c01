"""Assembles a Plan from the fleets that a search ranked."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ..engines.fits import uneven_fits
from ..explain.fleet import describe_fleet, fleet_cost
from ..explain.notes import server_notes
from ..explain.observed import about_the_scraped_server, measured_server
from ..explain.savings import savings, sizing_limit
from ..explain.serve_command import instructions
from ..explain.techniques import describe_prefill, describe_speculation
from ..explain.warnings import plan_warnings
from ..forecast import sweeps
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..schema.job import Job
from ..schema.plan import Forecast, Load, Optimized, Plan, Scenario, TimingSource
from ..search.fleet_search import Candidate, problems
from ..step.stepper import Batch, Chunk, ForwardPassModel, OperationTime
from ..workload.workload import Workload


class Solution(NamedTuple):
    """A plan, and the fleet that it chose."""

    plan: Plan
    chosen: Candidate

    def steps(self) -> dict[str, list[OperationTime]]:
        """The plan's usual decode step and the prefill of its mean prompt, operation by operation."""
        plan, replica, served = self.plan, self.chosen.replica, self.chosen.replica.deployment
        model = ForwardPassModel(served.model, replica.calibration, served.parallelism, served.kv_dtype)
        decode = Batch(plan.decode_batch, round(plan.mean_context) or plan.load.input_len)
        prefill = Batch(chunks=(Chunk(plan.load.input_len),))
        return {"decode": model.breakdown(decode), "prefill": model.breakdown(prefill)}


class Ranking(NamedTuple):
    job: Job  # as it was searched
    fleets: list[Candidate]  # the best first
    candidates: list[Candidate]  # all that were tried
    notes: list[str]
    seeds: Sequence[int]  # that the user gave each scenario
    optimized: Optimized | None = None


def assemble(ranking: Ranking) -> Plan:
    job, ranked, candidates, notes, seeds, optimized = ranking
    best = ranked[0]
    replica, workload, count = best.replica, best.scenario, best.replicas
    deployment, constants, memory = replica.deployment, replica.constants, replica.memory
    scenarios = Rows(_scenario(job, best, each, seed) for each, seed in zip(job.scenarios, seeds, strict=True))
    limiting, fleet = scenarios[job.scenarios.index(workload)], describe_fleet(job, ranked)
    forecast = replace(limiting.forecast, limit=sizing_limit(job, best, limiting.forecast))
    fleet = replace(fleet, savings=savings(job, best, forecast.limit))
    measured = measured_server(replica, job.scenarios[0])
    warnings = [
        *(about_the_scraped_server(measured, replica) if measured else ()),
        *plan_warnings(job, best, fleet, forecast),
        *uneven_fits({each.replica.deployment.gpu.name: each.replica.constants.fit for each in ranked}),
        *(optimized.affects_quality if optimized else ()),
    ]
    # A benchmark's clients cannot pause, so it sends the rate that users who pause would make.
    benchmarked = _as_a_rate(workload, forecast) if workload.think_time else workload
    return Plan(
        **asdict(forecast),
        model=deployment.model.name,
        estimated=bool(deployment.model.estimated),
        engine=deployment.engine.name,
        engine_version=str(deployment.engine.version),
        layout=fleet.layout,
        calibration=TimingSource(replica.source, replica.description, constants.origin, constants.fit),
        load=limiting.load,
        targets=job.targets,
        max_model_len=deployment.max_model_len,
        memory=memory,
        requests_that_fit=replica.requests_that_fit(workload),
        requests_that_fit_at_max_len=memory.requests_that_fit(deployment.max_model_len, workload.shared_prefix),
        ceiling=replica.ceiling(workload, count).as_ceiling_of(forecast),
        scenarios=scenarios,
        fleet=fleet,
        cost=fleet_cost(job, ranked, candidates, scenarios[0].forecast, with_clients_as_rates(job, scenarios)),
        sweep=sweeps.by_clients(replica, workload, count if replica.upstream else 1) if job.sweep else Rows(),
        rate_sweep=sweeps.by_rate(replica, workload, count, forecast) if job.sweep else Rows(),
        launch=instructions(best, benchmarked, job.sizing.gpus_per_node, forecast.cache_hit_share),
        problems=[f"{each.load.name}: {p}" if scenarios[1:] else p for each in scenarios for p in each.problems],
        notes=list(dict.fromkeys([*notes, *server_notes(replica), *constants.notes])),
        warnings=list(dict.fromkeys(warnings)),
        speculation=describe_speculation(replica, workload, forecast),
        prefill=describe_prefill(best, forecast),
        optimized=optimized,
        measured=measured,
    )


def with_clients_as_rates(job: Job, served: Sequence[Scenario]) -> Job:
    pairs = zip(job.scenarios, served, strict=True)
    return replace(job, scenarios=[_as_a_rate(workload, each.forecast) for workload, each in pairs])


def _as_a_rate(workload: Workload, forecast: Forecast) -> Workload:
    if workload.design_rate:
        return workload
    return replace(workload, concurrency=None, growth=0.0, rate=float(f"{forecast.requests_per_s:.4g}"))


def _scenario(job: Job, fleet: Candidate, workload: Workload, seed: int) -> Scenario:
    replica, count, input_len = fleet.replica, fleet.replicas, workload.mean_input
    if workload.turns > 1 and workload.requests:  # a benchmark may end before its chats do
        input_len = fmean(request.input_len for request in replica.simulator.run(workload, count).requests)
    load = Load(
        name=workload.name,
        input_len=round(input_len),
        output_len=round(workload.mean_output),
        concurrency=None if workload.design_rate else workload.clients,
        rate=workload.design_rate,
        requests=workload.requests,
    )
    failures = problems(job, fleet, workload)
    # The user's sample is shown unless its figures would contradict the verdict.
    seeded = replace(workload, seed=seed)
    missed = [[m.metric for m in job.targets.misses(replica.simulator.run(each, count))] for each in (workload, seeded)]
    shown = seeded if missed[0] == missed[1] else workload
    forecast = replica.forecast(shown, count)
    if job.spec and not replica.upstream:
        real = ReplicaModel(replica.deployment, fleet.card, router=job.router)
        forecast = forecast.as_ceiling_of(real.forecast(shown, count))
    return Scenario(load=load, forecast=forecast, utilisation=replica.utilisation(workload, count), problems=failures)
