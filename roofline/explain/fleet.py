"""Fills in `Plan.fleet` and `Plan.cost`: the fleet's size, its outages, its runners-up and its bill."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from ..forecast.uncertainty import FAST, SLOW
from ..frames import Rows
from ..progress import report_progress
from ..schema.cost import Cost, price_fleet
from ..schema.job import Job
from ..schema.plan import Fleet, FleetOption, Forecast, Layout, Outage
from ..search.break_even import break_even
from ..search.capacity import max_growth
from ..search.fleet_search import Candidate, close_call, problems, sizer
from ..search.sensitivity import gpu_range, minimum_gpus, spare_capacity

_RUNNERS_UP = 4


def describe_fleet(job: Job, ranked: Sequence[Candidate]) -> Fleet:
    best, *others = ranked
    shown = [each for place, each in enumerate(others) if place < _RUNNERS_UP or each is each.alike(ranked)[0]]
    rate, is_given, one_fewer = best.scenario.design_rate, job.has_fixed_size, best.replicas - 1
    low, high = None, None
    if job.has_ranges:
        low, high = gpu_range(job, best.alike(ranked)) if job.searches else (best.gpus, best.gpus)
    return Fleet(
        **asdict(_option(job, best, is_chosen=True)),
        router=job.router,
        minimum_gpus=None if is_given else minimum_gpus(job, best.alike(ranked)),
        gpus_low=low,
        gpus_high=high,
        sized_by=None if is_given or not one_fewer else sizer(job, best).violation(one_fewer),
        is_close=bool(close_call(job, best)),
        own_error=best.replica.exposure(best.scenario, best.replicas).own_error(),
        nodes=best.nodes(job.sizing.gpus_per_node),
        sized_for_rate=rate * job.headroom if rate and not is_given else None,
        outages=Rows(_outages(job, best) if rate or best.replicas + best.spare > 1 else ()),
        runners_up=Rows(_option(job, each) for each in shown),
    )


def fleet_cost(
    job: Job, ranked: Sequence[Candidate], candidates: Sequence[Candidate], usual: Forecast, by_rate: Job
) -> Cost | None:
    """The cost in the first scenario, which is taken to be the usual one. Retries and cancelled tokens are paid for.

    `by_rate` is the job with any clients turned into the rate that they make.
    """
    best, workload = ranked[0], job.scenarios[0]
    if not job.prices.has_gpus:
        return None
    lengths = {"input_len": workload.mean_input, "output_len": usual.output_tok_s.mean / usual.requests_per_s}
    rate = min(workload.usual_rate or math.inf, usual.requests_per_s)
    cost = price_fleet(best.priced_gpus, job.prices, rate=rate, **lengths)
    if not job.prices.has_api or job.batch.batch_requests:
        return cost
    # A smaller layout may lose at this rate, and still be the first to break even.
    smaller = (each for each in best.alike(candidates) if each.replica.gpus < best.replica.gpus)
    layouts = [replace(each, replicas=sizer(job, each).estimated_replicas) for each in smaller]
    layouts += [each for each in best.alike(ranked) if each.replica.gpus >= best.replica.gpus]
    even = break_even(by_rate, layouts, job.prices.of_a_request(**lengths))
    found = {"break_even_rate": even.rate, "break_even_gpus": even.gpus} if even else {}
    return replace(cost, breaks_even=bool(even), **found)


def _outages(job: Job, fleet: Candidate) -> Iterator[Outage]:
    replicas, replica = fleet.replicas + fleet.spare, fleet.replica
    per_node = max(1, job.node_size(fleet.card) // replica.gpus)
    for lost, count in {"one replica": 1, "one node": min(per_node, replicas)}.items():
        if not (left := replicas - count):
            yield Outage(lost=lost, replicas_left=0, holds=False, problems=(f"the whole fleet is {lost}",))
            continue
        rest = replace(fleet, replicas=left)
        worst = max((problems(job, rest, each, confirm=False) for each in job.scenarios), key=len)
        load = max(replica.utilisation(each, left) or 0 for each in job.scenarios) or None
        yield Outage(lost=lost, replicas_left=left, holds=not worst, utilisation=load, problems=tuple(worst))


def _option(job: Job, fleet: Candidate, is_chosen: bool = False) -> FleetOption:
    """The fleet's figures. A runner-up's ranges are not simulated: they are those of its steps' times."""
    replica, workload, count = fleet.replica, fleet.scenario, fleet.replicas
    report_progress(f"Simulating a fleet of {replica}")
    result = replica.simulator.run(workload, count)
    if is_chosen:
        ttft, tpot = (replica.ranges(workload, count).latencies[metric] for metric in ("ttft_ms", "tpot_ms"))
    else:
        fast, slow = (replica.at_end(end, workload, count).step_model.slowdown for end in (FAST, SLOW))
        ttft, tpot = (fast.prefill, slow.prefill), (fast.decode, slow.decode)
    room = None
    if job.sweep and all(each.design_rate for each in job.scenarios):
        room = spare_capacity(job, fleet) if job.searches else max_growth(job, fleet) if job.exact_gpus else None
    return FleetOption(
        layout=Layout.of(replica.deployment),
        source=replica.source,
        replicas=count + fleet.spare,
        spare=fleet.spare,
        gpus=fleet.gpus,
        cost_per_hour=fleet.cost_per_hour if job.prices.has_gpus else None,
        replica_capacity=replica.simulator.max_throughput(workload, count) if workload.design_rate else None,
        utilisation=replica.utilisation(workload, count),
        room=room,
        ttft_ms=result.latency("ttft_ms", ttft),
        tpot_ms=result.latency("tpot_ms", tpot),
    )
