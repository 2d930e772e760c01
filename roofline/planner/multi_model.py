"""A mixed fleet: each route's requests on its own model or the API, beside one model for everything."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ..engines.setup import Setup, usual_engine
from ..frames import Rows
from ..schema.job import Job, Split
from ..schema.plan import Mixed, Plan, Routed
from ..workload.routes import Route, divide
from ..workload.workload import Workload

REST = "the rest"


def unrouted(job: Job) -> Job | None:
    """The job, for the requests that no route takes."""
    scenarios = _divided(job)[-1]
    return replace(job, scenarios=scenarios, routes=()) if scenarios else None


def mix(job: Job, single: Plan | None, plan: Callable[[Job], Plan]) -> Mixed:
    """The routes' fleets beside the single model's. `job` has one card's prices, and `plan` answers on that card."""
    usual = job.scenarios[0].usual_rate or 0
    routes = [*job.routes, None]
    parts = Rows(_routed(job, route, share, usual, plan) for route, share in zip(routes, _divided(job), strict=True))
    gpus, holds = sum(part.gpus for part in parts), not any(part.problems for part in parts)
    bill = sum(part.cost_per_hour or 0 for part in parts) if job.prices.has_gpus and holds else None
    alone = single.cost.per_hour if single and single.cost else None
    return Mixed(
        routes=parts,
        gpus=gpus,
        cost_per_hour=bill,
        single_gpus=single.fleet.gpus if single else None,
        single_cost_per_hour=alone,
        mix_wins=holds and (not single or (bill < alone if bill is not None and alone else gpus < single.fleet.gpus)),
    )


def check(job: Job) -> None:
    if job.has_fixed_size:
        raise InputError("Routes get fleets of their own, which a given size cannot describe. Leave out the count.")
    if any(route.api for route in job.routes) and not job.prices.has_api:
        raise InputError("A route goes to an API: give its --api-price and --api-input-price.")
    _divided(job)


def _divided(job: Job) -> list[list[Workload]]:
    """The scenarios that each route gets, and lastly those that no route takes."""
    parts = [divide(workload, job.routes) for workload in job.scenarios]
    return [list(filter(None, of_route)) for of_route in zip(*parts, strict=True)]


def _routed(
    job: Job, route: Route | None, scenarios: Sequence[Workload], usual: float, plan: Callable[[Job], Plan]
) -> Routed:
    first = next((each for each in scenarios if each.name == job.scenarios[0].name), None)
    rate = (first and first.usual_rate) or 0
    part = Routed(
        name=route.name if route else REST,
        model=route.model if route else job.model,
        share=rate / usual,
        input_len=round(first.mean_input) if first else 0,
        output_len=round(first.mean_output) if first else 0,
    )
    if not scenarios:
        return part
    if not part.model:
        bills = {
            w.name: 3600 * (w.usual_rate or 0) * job.prices.of_a_request(w.mean_input, w.mean_output) for w in scenarios
        }
        return replace(part, cost_per_hour=bills.get(job.scenarios[0].name, 0), dearest_per_hour=max(bills.values()))
    no_api = replace(job.prices, api_input=0, api_output=0)
    asked = replace(job, model=part.model, scenarios=scenarios, routes=(), prices=no_api, sweep=False)
    try:
        served = plan(_for_another_model(asked, route) if route else asked)
    except InfeasibleError as refusal:
        return replace(part, problems=[str(refusal)])
    return replace(
        part,
        model=served.model,
        layout=served.layout,
        source=served.calibration.source,
        replicas=served.fleet.replicas,
        gpus=served.fleet.gpus,
        cost_per_hour=served.cost and served.cost.per_hour,
        ttft_ms=served.ttft_ms,
        tpot_ms=served.tpot_ms,
        command=served.launch.command,
    )


def _for_another_model(job: Job, route: Route) -> Job:
    """The job for a route's model, which keeps the hosts and the engine but no setting made for the first model."""
    kept = {name: getattr(job.setup, name) for name in ("engine", "engine_version", "link", "ecc", "network_gbps")}
    if (engine := usual_engine(route.model or "", route.weights)) != Setup().engine:  # GGUF has only one
        kept |= {"engine": engine, "engine_version": None}
    setup = Setup(**kept, weights=route.weights)
    return replace(job, setup=setup, sizing=replace(job.sizing, precisions=()), split=Split())
