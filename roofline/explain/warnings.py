"""What a reader should know before trusting a plan."""

from collections.abc import Iterator

from msgspec.structs import replace

from ..forecast.replica import ReplicaModel
from ..schema.job import Job
from ..schema.plan import Fleet, Forecast
from ..search.fleet_search import Candidate, close_call, sizer
from ..workload.slo import Targets
from ..workload.workload import Workload
from .savings import MUCH_LOST

_FREQUENT_PREEMPTION = 0.05  # a request
_NEARLY_IDLE = 0.15
_FEW_REPLICAS = 2
_FAR_FASTER = 3
_MUCH_FASTER = 1.5


def plan_warnings(job: Job, chosen: Candidate, fleet: Fleet, forecast: Forecast) -> Iterator[str]:
    yield from _about_the_replica(chosen.replica)
    for workload in job.scenarios:
        yield from _about_traffic(chosen.replica, workload, chosen.replicas)
    if forecast.preemptions_per_request > _FREQUENT_PREEMPTION:
        yield (
            f"The KV pool runs out: {100 * forecast.preemptions_per_request:.0f} preemptions in 100 requests, each"
            " recomputed. Try --kv-dtype fp8, more GPUs or a lower --max-num-seqs."
        )
    yield from _about_the_cache(chosen, fleet, forecast)
    if forecast.limit == "API server":
        yield (
            "The API server, which is one Python process, limits this replica, so a faster card would not help. Under"
            " vLLM, try --api-server-count 4 or --stream-interval 4."
        )
    if close := close_call(job, chosen):
        yield _about_a_close_call(job, close)
    yield from _about_the_fleet(fleet, job.targets)


def _about_a_close_call(job: Job, fleet: Candidate) -> str:
    workload, rate = fleet.scenario, fleet.scenario.design_rate
    load = f"{rate * job.headroom:,.4g} requests/s" if rate else f"{workload.clients:,} users"
    headroom = " (the load with its headroom)" if rate and job.headroom > 1 else ""
    verdict = "misses" if sizer(job, fleet).violation(fleet.replicas) else "meets"
    return (
        f"This is a close call: at {load}{headroom}, a fleet of {replace(fleet, spare=0).gpus:,} ×"
        f" {fleet.replica.deployment.gpu.name} {verdict} a target by less than the simulation's noise."
    )


def _about_the_replica(replica: ReplicaModel) -> Iterator[str]:
    deployment = replica.deployment
    yield from replica.warnings()
    if deployment.model.estimated:
        yield f"The architecture is estimated: {deployment.model.estimated}"
    if unknown_version := deployment.engine.spec.version_warning:
        yield unknown_version
    if deployment.gpu.compute_capability is None:
        yield "This is a CPU, but the engine overheads and the ranges come from GPU servers."
    if deployment.microbatches > 1 or replica.parallelism.expert_parallel:
        yield "Pipeline and expert parallelism rest on only a few real runs: benchmark this plan."


def _about_traffic(replica: ReplicaModel, workload: Workload, replicas: int) -> Iterator[str]:
    yield from workload.trace.notes if workload.trace else ()
    logged = workload.trace.rate if workload.trace and workload.follows_ids else None
    if logged and (speed := (workload.usual_rate or 0) / logged) > _MUCH_FASTER:
        yield (
            f"The log is played {speed:.3g} times as fast, pauses included. That many more users would find less in"
            " the caches: check with --turns and --think-time."
        )
    if workload.has_chats and replica.parallelism.dp_attention > 1:
        yield "Each rank has its own prefix cache. The hits here need a router that sends a chat back to its rank."
    if workload.requests and replica.config.compile_seconds:
        yield (
            f"By your fit, this benchmark includes {replica.config.compile_seconds:.0f} s in which a new server"
            " compiles its recurrent kernels. One that has served such prompts before will have a lower TTFT."
        )
    if rejected := workload.share_longer_than(limit := replica.deployment.max_model_len):
        yield (
            f"The engine will reject the {100 * rejected:.2g}% of requests that are longer than {limit:,} tokens. They"
            " count here as requests of that length."
        )
    running = replicas * replica.most_running(workload)
    if not (workload.design_rate or workload.think_time) and workload.clients > running:
        by_pool = running < replicas * replica.config.max_sequences or replica.memory_limits_sequences
        cure = "A larger --tp or --kv-dtype fp8 would hold more" if by_pool else "--max-num-seqs is the limit"
        yield f"Only about {running:,} of {workload.clients:,} requests run at once; the rest queue. {cure}."


def _about_the_cache(chosen: Candidate, fleet: Fleet, forecast: Forecast) -> Iterator[str]:
    replica, workload = chosen.replica, chosen.scenario
    offloaded = replica.config.pool.host_capacity
    if 0 < offloaded <= replica.config.pool.capacity:
        yield "--kv-offload is no larger than the KV pool, whose blocks it copies, so it adds little or nothing."
    if workload.reusable_share - forecast.cache_hit_share > MUCH_LOST:
        scattered = chosen.pools[-1].workers > 1 and fleet.router != "prefix"
        cure = "--router prefix keeps a chat in place" if scattered else "--kv-offload or --kv-dtype fp8 keeps more"
        yield (
            f"{workload.reusable_share:.0%} of prompt tokens could be reused, but {forecast.cache_hit_share:.0%} are"
            f" found in a cache. {cure}."
        )
        cold = chosen.replicas * replica.simulator.max_throughput_uncached(workload) if workload.design_rate else 0
        if 0 < cold < (workload.design_rate or 0) and not forecast.overloaded:
            yield (
                f"This fleet relies on prefix caches that already evict chats. With no hits it serves"
                f" {cold:,.3g} requests/s. Misses slow it and cause more misses, so check a long run with"
                " --replicas and --requests 20000."
            )


def _about_the_fleet(fleet: Fleet, targets: Targets) -> Iterator[str]:
    if fleet.replicas - fleet.spare > _FEW_REPLICAS and (fleet.utilisation or 1) < _NEARLY_IDLE:
        yield "This fleet is nearly idle: something other than the rate, such as a tight target, sets its size."
    faster = [option for option in fleet.runners_up if _FAR_FASTER * option.tpot_ms.mean < fleet.tpot_ms.mean]
    if faster and fleet.sized_for_rate and not targets.limits:
        yield (
            f"There is no latency target, so speed did not count. A runner-up, {faster[0].gpus:,} ×"
            f" {faster[0].layout.gpu_name}, replies {fleet.tpot_ms.mean / faster[0].tpot_ms.mean:.0f} times as fast."
            " To require that, give --tpot-slo."
        )
