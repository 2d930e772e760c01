"""What a plan says of speculation, and of its prefill workers."""

from ..forecast.disaggregated import SplitModel
from ..forecast.replica import ReplicaModel
from ..schema.plan import Forecast, Layout, PrefillWorkers, Speculating
from ..search.fleet_search import Sized
from ..workload.workload import Workload

_BATCH_GROWTH, _LARGEST_BATCH = 1.1, 2048


def speculating(replica: ReplicaModel, workload: Workload, forecast: Forecast) -> Speculating | None:
    deployment = replica.deployment
    if not (speculation := deployment.speculation):
        return None
    plain = replica.of(deployment.set(speculative=None, draft_model=None, draft_tokens=None, acceptance_length=None))

    def speed_up(batch: int) -> float:
        return plain.token_seconds(workload, batch) / replica.token_seconds(workload, batch)

    batch, most = 1, _LARGEST_BATCH * replica.memory.ranks
    while batch <= most and speed_up(batch) > 1:
        batch = max(batch + 1, round(batch * _BATCH_GROWTH))
    return Speculating(
        method=speculation.method,
        draft_tokens=speculation.tokens,
        acceptance_length=speculation.acceptance_length,
        is_assumed=not speculation.given_length,
        drafter_bytes=replica.memory.weight_bytes - plain.memory.weight_bytes,
        speed_up=speed_up(max(1, round(forecast.mean_batch))),
        stops_paying_at=batch if batch <= most else None,
    )


def prefill_workers(sized: Sized, forecast: Forecast, spare: int) -> PrefillWorkers | None:
    candidate, workload = sized.candidate, sized.binding
    if not (isinstance(model := candidate.replica, SplitModel) and (pool := candidate.prefill)):
        return None
    return PrefillWorkers(
        layout=Layout.of(pool.replica.deployment),
        source=pool.replica.source,
        replicas=pool.workers + spare,
        gpus=(pool.workers + spare) * pool.replica.gpus,
        memory=pool.replica.memory,
        utilisation=(workload.design_rate or forecast.requests_per_s)
        / model.trials.prefill_capacity(workload, sized.serving),
        transfer_ms=1e3 * model.transfer_seconds(round(workload.mean_input)),
        handover_ms=model.overheads.handover_ms,
        network_gbps=model.deployment.network.gbps,
    )
