"""Chooses the layout and the number of a disaggregated fleet's prefill workers."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..engines.layouts import layouts_to_search, smallest_layout
from ..engines.setup import Deployment
from ..forecast.replica import ReplicaModel, WorkerPool
from ..parallel.parallelism import Parallelism
from ..schema.job import Job
from ..schema.prices import GpuPrice
from ..workload.slo import Targets
from ..workload.workload import Workload
from .fleet_search import Candidate, rank
from .replica_count import ReplicaSizer
from .sensitivity import minimum_gpus

_SHARE_OF_TARGET = 0.9  # of what the transfer leaves; the rest is for joining a decode batch
_GROWTH = 1.1


def prefill_deployment(job: Job, decode: Deployment, card: Calibration) -> Deployment:
    """The decode workers' set-up without their sequence limit, and with whole experts on each rank if possible."""
    split, tp, ranks = job.split, job.split.prefill_tp, job.split.prefill_dp_attention
    whole_experts = (ranks or 1) > 1 and not Parallelism(tp or 1, 1, True, ranks or 1).obstacle(decode.model)
    setup = replace(
        job.setup,
        tp=tp,
        pp=1,
        dp_attention=ranks,
        expert_parallel=decode.model.is_moe and (whole_experts or job.setup.expert_parallel),
        max_num_seqs=None,
        max_model_len=decode.max_model_len,
        link=None if split.prefill_gpu else job.setup.link,
    )
    return replace(setup.deploy(decode.model, card.gpu, decode.max_model_len), role="prefill")


def prefill_pool(job: Job, deployment: Deployment, card: Calibration, price: GpuPrice) -> WorkerPool:
    """The pool that the job gives, or else the fewest GPUs that keep up with its rates and meet its TTFT target."""
    given, timings, node_size = job.split.prefill_replicas, card.datasheet() if job.spec else card, job.node_size(card)
    scenarios = [each for each in job.scenarios if each.design_rate]
    searches = scenarios and not given
    layouts = layouts_to_search(deployment, node_size) if searches else [smallest_layout(deployment, node_size)]
    replicas = [ReplicaModel(layout, timings, router=job.router) for layout in layouts]
    replica, workers, least = replicas[0], given or 1, given or 1
    if searches:
        prompts = replace(job, scenarios=scenarios, targets=_first_token_targets(job.targets, replica, scenarios))
        prompts = prompts.with_sizing(replicas=None, utilisation=1 / job.headroom)
        candidates = [Candidate(each, card, each.priced(GpuPrice(), scenarios[0]), scenarios[0]) for each in replicas]
        best = rank(prompts, candidates)[0]
        replica, least = best.replica, minimum_gpus(prompts, [best]) // best.replica.gpus
        workers = max(best.replicas, *(math.ceil(job.headroom * _busy_links(replica, each)) for each in scenarios))
    for workload in scenarios if given and job.searches else ():
        targets = _first_token_targets(job.targets, replica, scenarios)
        if violation := ReplicaSizer(replica, workload, targets, job.headroom).violation(workers):
            raise InfeasibleError(
                f"{workers:,} prefill workers fall short on {violation}, however many decode workers there are. Add"
                " more, or leave out --prefill-replicas and give --disaggregate."
            )
    return WorkerPool(replica, workers, replica.priced(price, job.scenarios[0]), least)


def grown_for_cache_retention(job: Job, pool: WorkerPool, decoder: Callable[[WorkerPool], ReplicaModel]) -> WorkerPool:
    """The pool, enlarged until its caches keep enough of the chats whose replies are being decoded elsewhere.

    Sized alone, prefill workers see a chat's next turn at once. `decoder` gives a decode worker behind a pool.
    """
    targets, grown = Targets(ttft_ms=job.targets.ttft_ms, statistic=job.targets.statistic), pool
    for workload in job.scenarios:
        if workload.has_chats and workload.design_rate and not job.split.prefill_replicas:
            decoders, with_no_hits = (
                job.headroom * workload.design_rate / each.simulator.max_throughput_uncached(workload)
                for each in (decoder(grown), pool.replica)
            )
            while grown.workers < 2 * with_no_hits:
                sizer = ReplicaSizer(decoder(grown), workload, targets, job.headroom)
                if not sizer.violation(math.ceil(decoders) + 1, confirm=False):
                    break
                grown = grown._replace(workers=math.ceil(_GROWTH * grown.workers))
    return grown._replace(min_workers=math.ceil(pool.min_workers * grown.workers / pool.workers))


def _first_token_targets(targets: Targets, replica: ReplicaModel, scenarios: list[Workload]) -> Targets:
    """What the targets leave for the prefill workers once a KV cache has been handed over."""
    longest = max(each.input_p95 or round(each.mean_input) for each in scenarios)
    transfer_ms = 1e3 * replica.deployment.network.seconds(replica.memory.sequence_bytes(longest))
    if targets.ttft_ms and transfer_ms >= targets.ttft_ms:
        raise InfeasibleError(
            f"Handing a prompt to a decode worker takes {transfer_ms:,.0f} ms, and that misses the TTFT target. Give a"
            " faster --network or a longer --ttft-slo, or do not disaggregate."
        )
    ttft = targets.ttft_ms and _SHARE_OF_TARGET * (targets.ttft_ms - transfer_ms)
    queue = targets.queue_ms and _SHARE_OF_TARGET * targets.queue_ms
    return Targets(ttft_ms=ttft, queue_ms=queue, statistic=targets.statistic)


def _busy_links(replica: ReplicaModel, workload: Workload) -> float:
    """The number of workers whose network links the KV caches would keep busy."""
    seconds = replica.deployment.network.seconds(replica.memory.sequence_bytes(round(workload.mean_input)))
    return (workload.design_rate or 0) * seconds / replica.parallelism.dp_attention
