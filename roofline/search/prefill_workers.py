"""The prefill workers of a disaggregated fleet: their layout, and how many there are."""

import math
from collections.abc import Callable
from dataclasses import replace as changed

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError
from ..calibration import Calibration
from ..engines.layouts import layouts_to_search, smallest_layout_for_nodes
from ..engines.setup import Deployment
from ..forecast.replica import ReplicaModel
from ..parallel.parallelism import Parallelism
from ..schema.job import Job
from ..schema.prices import Tariff
from ..workload.slo import Targets
from ..workload.workload import Workload
from .fleet_search import Candidate, FleetSearch, PrefillPool
from .replica_count import Need

_SHARE_OF_TARGET = 0.9  # of what the transfer leaves; the rest is for joining a decode batch
_GROWTH = 1.1


def prefill_pool(job: Job, deployment: Deployment, card: Calibration, tariff: Tariff) -> PrefillPool:
    """As the job gives it, or else the fewest GPUs that keep up with its rates and meet its first-token targets."""
    split, timings = job.split, card.datasheet() if job.spec else card
    scenarios = [each for each in job.scenarios if each.design_rate]
    if split.prefill_replicas or not scenarios:
        layouts = [smallest_layout_for_nodes(deployment, job.sizing.in_a_node(card.gpu))]
    else:
        layouts = layouts_to_search(deployment, job.sizing.in_a_node(card.gpu))
    replicas = [ReplicaModel(layout, timings, router=job.router) for layout in layouts]

    def pool(replica: ReplicaModel, workers: int, least: int) -> PrefillPool:
        return PrefillPool(replica, workers, least, replica.priced(tariff, job.scenarios[0]))

    if not scenarios or (split.prefill_replicas and job.sizing.replicas):
        return pool(replicas[0], split.prefill_replicas or 1, split.prefill_replicas or 1)
    targets = _first_token_targets(job.targets, replicas[0], scenarios)
    headroom = 1 if job.sizing.replicas else 1 / job.sizing.utilisation
    if workers := split.prefill_replicas:
        for workload in scenarios:
            if failure := Need(replicas[0], workload, targets, headroom).failure(workers):
                raise InfeasibleError(
                    f"{workers:,} prefill workers fall short on {failure}, whatever decodes. Add more, or leave out"
                    " --prefill-replicas and give --disaggregate."
                )
        return pool(replicas[0], workers, workers)
    sizing = replace(job.sizing, replicas=None, spare=0)
    search = FleetSearch(replace(job, scenarios=scenarios, targets=targets, sizing=sizing))
    best = search.rank([Candidate(each, card, each.priced(Tariff(), scenarios[0])) for each in replicas])[0]
    replica = best.candidate.replica
    sending = math.ceil(headroom * max(_sending_load(replica, each) for each in scenarios))
    return pool(replica, max(best.serving, sending), max(search.minimum_gpus(best, []) // replica.gpus, 1))


def enough_for_chats(job: Job, pool: PrefillPool, behind: Callable[[int], ReplicaModel]) -> PrefillPool:
    """Alone, prefill workers see a chat's next turn at once. Waiting for replies, their caches forget more.

    `behind` gives a decode worker behind so many of them.
    """
    targets, workers = Targets(ttft_ms=job.targets.ttft_ms, statistic=job.targets.statistic), pool.workers
    headroom = 1 if job.sizing.replicas else 1 / job.sizing.utilisation
    for workload in job.scenarios:
        if workload.has_chats and workload.design_rate and not job.split.prefill_replicas:
            decoders = math.ceil(Need(behind(workers), workload, targets, headroom).guess) + 1
            with_no_hits = Need(pool.replica, workload, targets, headroom).guess
            while workers < 2 * with_no_hits and not Need(behind(workers), workload, targets, headroom).holds(decoders):
                workers = math.ceil(_GROWTH * workers)
    return changed(pool, workers=workers, least=math.ceil(pool.least * workers / pool.workers))


def prefill_deployment(job: Job, decode: Deployment, card: Calibration) -> Deployment:
    """Ranks hold whole experts where they can. The sequence limit is the decode workers' alone."""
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


def _first_token_targets(targets: Targets, replica: ReplicaModel, scenarios: list[Workload]) -> Targets:
    longest = max(each.input_p95 or round(each.mean_input) for each in scenarios)
    transfer_ms = 1e3 * replica.deployment.network.seconds(replica.memory.sequence_bytes(longest))
    handover_ms = replica.overheads.handover_ms
    cure = "a faster --network or " if targets.ttft_ms and handover_ms < targets.ttft_ms else ""
    transfer_ms += handover_ms
    if targets.ttft_ms and transfer_ms >= targets.ttft_ms:
        raise InfeasibleError(
            f"Handing a prompt to a decode worker takes {transfer_ms:,.0f} ms, of which {handover_ms:,.0f} are"
            f" a fitted overhead, and that misses the TTFT target. Give {cure}a longer --ttft-slo, or do not"
            " disaggregate."
        )
    ttft = targets.ttft_ms and _SHARE_OF_TARGET * (targets.ttft_ms - transfer_ms)
    queue = targets.queue_ms and _SHARE_OF_TARGET * targets.queue_ms
    return Targets(ttft_ms=ttft, queue_ms=queue, statistic=targets.statistic)


def _sending_load(replica: ReplicaModel, workload: Workload) -> float:
    """The workers whose links the caches would keep busy."""
    seconds = replica.deployment.network.seconds(replica.memory.sequence_bytes(round(workload.mean_input)))
    return (workload.design_rate or 0) * seconds / replica.parallelism.dp_attention
