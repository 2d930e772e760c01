"""Describes what speculative decoding, prefill workers and `--optimize` do for the chosen fleet."""

from collections.abc import Iterator, Sequence

from ..forecast.disaggregated import DisaggregatedReplica
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..schema.plan import Forecast, FrontierPoint, Layout, Optimized, PrefillWorkers, SpeculationSummary
from ..search.fleet_search import Candidate
from ..workload.workload import Workload

_BATCH_GROWTH, _LARGEST_BATCH = 1.1, 2048
_FP8_CACHE = "An FP8 KV cache can change replies, most at long contexts. Check quality, or give --kv-dtype bf16."


def describe_speculation(replica: ReplicaModel, workload: Workload, forecast: Forecast) -> SpeculationSummary | None:
    if not (speculation := replica.deployment.speculation):
        return None
    off = dict.fromkeys(("speculative", "draft_model", "draft_tokens", "acceptance_length"))
    plain = replica.with_deployment(replica.deployment.with_settings(**off))

    def speed_up(batch: int) -> float:
        return plain.estimate(workload).token_seconds(batch) / replica.estimate(workload).token_seconds(batch)

    batch, most = 1, _LARGEST_BATCH * replica.memory.ranks
    while batch <= most and speed_up(batch) > 1:
        batch = max(batch + 1, round(batch * _BATCH_GROWTH))
    return SpeculationSummary(
        method=speculation.method,
        draft_tokens=speculation.tokens,
        acceptance_length=speculation.acceptance_length,
        is_assumed=not speculation.given_length,
        drafter_bytes=replica.memory.weight_bytes - plain.memory.weight_bytes,
        speed_up=speed_up(max(1, round(forecast.mean_batch))),
        stops_paying_at=batch if batch <= most else None,
    )


def describe_prefill(fleet: Candidate, forecast: Forecast) -> PrefillWorkers | None:
    if not isinstance(decoder := fleet.replica, DisaggregatedReplica):
        return None
    worker, count, workload = decoder.prefill.replica, decoder.prefill.workers + fleet.spare, fleet.scenario
    rate = workload.design_rate or forecast.requests_per_s
    return PrefillWorkers(
        layout=Layout.of(worker.deployment),
        source=worker.source,
        replicas=count,
        gpus=count * worker.gpus,
        memory=worker.memory,
        utilisation=rate / decoder.simulator.prefill_throughput(workload, fleet.replicas),
        transfer_ms=1e3 * decoder.transfer_seconds(round(workload.mean_input)),
        network_gbps=decoder.deployment.network.gbps,
    )


def describe_tuning(best: Candidate, candidates: Sequence[Candidate], is_complete: bool) -> Optimized:
    points = (point for each in best.alike(candidates) for point in _speeds(each.replica, best.scenario))
    frontier: Rows[FrontierPoint] = Rows()
    for point in sorted(points, key=lambda point: -point.tok_s_per_user):
        if not frontier or point.tok_s_per_gpu > frontier[-1].tok_s_per_gpu:
            frontier.append(point)
    settings = dict(best.settings)
    quality = [_FP8_CACHE] if "kv_dtype" in settings else []
    return Optimized(settings=settings, affects_quality=quality, is_complete=is_complete, frontier=frontier)


def _speeds(replica: ReplicaModel, workload: Workload) -> Iterator[FrontierPoint]:
    """A user's and a GPU's tokens a second, as the users of one replica double."""
    most = replica.most_running(workload)
    for users in sorted({*(2**power for power in range(most.bit_length())), most}):
        speed = 1 / replica.estimate(workload).token_seconds(users)
        yield FrontierPoint(
            layout=Layout.of(replica.deployment),
            kv_dtype=replica.memory.kv_dtype,
            users=users,
            tok_s_per_user=speed,
            tok_s_per_gpu=users * speed / replica.gpus,
        )
