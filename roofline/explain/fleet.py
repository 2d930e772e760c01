"""What a plan says of its fleet: its size, its runners-up and its cost."""

import math
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..schema.cost import Cost, price_fleet
from ..schema.job import Job
from ..schema.plan import Fleet, FleetOption, Forecast, Layout
from ..search.break_even import break_even
from ..search.fleet_search import FleetSearch, Sized
from ..search.sensitivity import gpu_range, room

_RUNNERS_UP = 4


def describe_fleet(job: Job, search: FleetSearch, ranked: Sequence[Sized]) -> Fleet:
    (best, *others), sizing = ranked, job.sizing
    replica, option = best.candidate.replica, _option(job, best)
    leaders = {sized.candidate.family: sized for sized in reversed(ranked)}
    shown = [sized for rank, sized in enumerate(others) if rank < _RUNNERS_UP or sized in leaders.values()]
    pools = [(replica, best.serving), *([(p.replica, p.workers)] if (p := best.candidate.prefill) else [])]
    rate = best.binding.design_rate
    low, high = option.gpus, option.gpus if job.has_ranges else None
    if job.has_ranges and job.searches:
        low, high = gpu_range(job, _same_card(ranked))
    return Fleet(
        **asdict(option),
        spare=sizing.spare,
        router=job.router,
        minimum_gpus=None if sizing.replicas else search.minimum_gpus(best, others),
        gpus_low=low if job.has_ranges else None,
        gpus_high=high,
        sized_by=search.sized_by(best),
        is_close=search.is_close(best),
        nodes=sum(_nodes(each, count + sizing.spare, sizing.in_a_node(each.deployment.gpu)) for each, count in pools),
        sized_for_rate=rate / sizing.utilisation if rate and not sizing.replicas else None,
        outages=Rows(search.outages(replica, option.replicas) if rate or option.replicas > 1 else ()),
        runners_up=Rows(_option(job, sized) for sized in shown),
    )


def fleet_cost(job: Job, ranked: Sequence[Sized], usual: Forecast, by_rate: Job) -> Cost | None:
    """The first scenario is taken to be the usual one. Retries and cancelled tokens are paid for either way.

    `by_rate` is the job with any clients turned into the rate that they make.
    """
    best, workload, spare = ranked[0], job.scenarios[0], job.sizing.spare
    if not job.prices.has_gpus:
        return None
    lengths = {"input_len": workload.mean_input, "output_len": usual.output_tok_s.mean / usual.requests_per_s}
    rate = min(workload.usual_rate or math.inf, usual.requests_per_s)
    cost = price_fleet(best.candidate.cards(best.serving, spare), job.prices, rate=rate, **lengths)
    if not job.prices.has_api or job.batch.batch_requests:
        return cost
    even = break_even(by_rate, _same_card(ranked), job.prices.of_a_request(**lengths))
    return replace(cost, break_even_rate=even and even.rate, break_even_gpus=even and even.gpus, breaks_even=bool(even))


def _same_card(ranked: Sequence[Sized]) -> list[Sized]:
    return [sized for sized in ranked if sized.candidate.family == ranked[0].candidate.family]


def _nodes(replica: ReplicaModel, count: int, gpus_per_node: int) -> int:
    per_node = gpus_per_node / replica.gpus
    return math.ceil(count / (int(per_node) or per_node))


def _option(job: Job, sized: Sized) -> FleetOption:
    candidate, workload, spare = sized.candidate, sized.binding, job.sizing.spare
    replica = candidate.replica
    served, error = replica.trials.serve(workload, sized.serving), replica.error(workload, sized.serving)
    has_room = job.sweep and job.searches and not candidate.prefill and all(each.design_rate for each in job.scenarios)
    return FleetOption(
        layout=Layout.of(replica.deployment),
        source=replica.source,
        replicas=sized.serving + spare,
        gpus=candidate.gpus(sized.serving, spare),
        cost_per_hour=candidate.bill(sized.serving, spare) if job.prices.has_gpus else None,
        replica_capacity=replica.trials.capacity(workload, sized.serving) if workload.design_rate else None,
        utilisation=replica.utilisation(workload, sized.serving),
        room=room(job, sized) if has_room else None,
        ttft_ms=served.latency("ttft_ms", error.ttft),
        tpot_ms=served.latency("tpot_ms", error.tpot),
    )
