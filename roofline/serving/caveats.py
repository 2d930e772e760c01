"""What a reader should know before trusting a plan."""

from collections.abc import Sequence

from .answer import Fleet
from .forecast import Forecast
from .replica import Replica
from .workload import Workload

_FREQUENT_PREEMPTION = 0.05  # a request
_NEARLY_IDLE = 0.15


def caveats(replica: Replica, scenarios: Sequence[Workload], fleet: Fleet, forecast: Forecast) -> list[str]:
    deployment = replica.deployment
    found = [*replica.calibration.warnings, *replica.caveats, *replica.memory.warnings]
    if deployment.model.estimated:
        found.append(f"The architecture is estimated: {deployment.model.estimated}")
    if unknown_version := deployment.engine.version_warning:
        found.append(unknown_version)
    if deployment.gpu.compute_capability is None:
        found.append("This is a CPU, but the engine overheads and the ranges come from GPU servers.")
    if replica.is_unchecked_layout:
        found.append("Pipeline and expert parallelism have not been checked against real servers: benchmark this plan.")
    for workload in scenarios:
        found += _about_traffic(replica, workload, fleet.replicas - fleet.spare)
    if forecast.preemptions_per_request > _FREQUENT_PREEMPTION:
        found.append(
            f"The KV pool runs out: {100 * forecast.preemptions_per_request:.0f} preemptions in 100 requests, each"
            " recomputed. Try --kv-dtype fp8, more GPUs or a lower --max-num-seqs."
        )
    if fleet.replicas - fleet.spare > 2 and (fleet.utilisation or 1) < _NEARLY_IDLE:
        found.append("This fleet is nearly idle: something other than the rate, such as a tight target, sets its size.")
    return found


def _about_traffic(replica: Replica, workload: Workload, replicas: int) -> list[str]:
    found = list(workload.trace.notes) if workload.trace else []
    if workload.longest > (limit := replica.deployment.max_model_len):
        found.append(f"Requests reach {workload.longest:,} tokens. Those above {limit:,} are cut to that length here.")
    running = replicas * replica.most_running(workload)
    if not workload.design_rate and workload.clients > running:
        by_pool = running < replicas * replica.memory.max_num_seqs
        cure = "A larger --tp or --kv-dtype fp8 would hold more" if by_pool else "--max-num-seqs is the limit"
        found.append(f"Only about {running:,} of {workload.clients:,} requests run at once; the rest queue. {cure}.")
    return found
