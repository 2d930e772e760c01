"""What sets the size of a fleet, and the changes that would make it smallest."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import GIB
from ...catalog.models import load_model
from ..engines.memory_budget import will_start
from ..engines.setup import Deployment
from ..frames import Rows
from ..schema.job import Job
from ..schema.plan import Forecast, Limit, Saving
from ..search.fleet_search import Candidate, sized, sizer

_MOST_SHOWN = 2
MUCH_LOST = 0.15  # of prompt tokens that could have been found in a cache
_OFFLOAD_OVER_POOL, _MOST_HOST_GIB = 4, 128  # the second is for each GPU


class _Change(NamedTuple):
    flags: str
    deployment: Deployment
    affects_quality: bool = False


def sizing_limit(job: Job, fleet: Candidate, forecast: Forecast) -> Limit:
    """What would stop one replica fewer from carrying the load with its headroom."""
    replica, workload, fewer = fleet.replica, fleet.scenario, fleet.replicas - 1
    if not (job.searches and fewer) or replica.upstream:
        return forecast.limit
    violated = sizer(job, fleet).violation(fewer)
    if violated == "conversations":
        return "KV pool"
    if violated == "capacity" and not workload.has_chats:
        return replica.limit_at_saturation(workload)
    result = replica.simulator.run(workload, fewer, job.headroom if workload.design_rate else 1.0)
    evicts = job.router == "prefix" and workload.reusable_share - result.cache_hit_share > MUCH_LOST
    return "KV pool" if evicts else replica.limit_in(result, workload)


def savings(job: Job, fleet: Candidate, limit: Limit) -> Rows[Saving]:
    """The changes that save most. There are none for a fleet that --optimize has tuned already."""
    if not job.searches or job.optimize or fleet.replicas == 1 or fleet.replica.upstream:
        return Rows()
    usual, trials = fleet.replica, []
    for change in _changes(job, fleet, limit):
        if will_start(change.deployment):
            replica = usual.with_deployment(change.deployment)
            gain = replica.speed_over(usual, fleet.scenario)
            trials.append((change, replace(fleet, replica=replica, replicas=math.ceil(fleet.replicas / gain))))
    found = Rows(
        Saving(change.flags, smaller.gpus, change.affects_quality)
        for change, trial in trials
        if (smaller := sized(job, trial, most=fleet.replicas - 1))
    )
    return Rows(sorted(found, key=lambda each: (each.gpus, each.affects_quality))[:_MOST_SHOWN])


def _changes(job: Job, fleet: Candidate, limit: Limit) -> Iterator[_Change]:
    """Changes to what the user left open. A real server's pool would not hold after them, so it is dropped."""
    memory, setup, usual = fleet.replica.memory, job.setup, fleet.replica.deployment
    deployment = usual.with_settings(kv_pool_tokens=None)
    if not (setup.kv_dtype or setup.kv_pool_tokens) and memory.kv_dtype != "fp8":
        yield _Change("--kv-dtype fp8", deployment.with_settings(kv_dtype="fp8"), affects_quality=True)
    if usual.model.weights in ("bf16", "fp16") and not job.sizing.precisions and not setup.kv_pool_tokens:
        with suppress(InputError):
            model = usual.engine.as_loaded(load_model(job.model, "fp8"), setup)
            yield _Change("--weights fp8", replace(deployment, model=model), affects_quality=True)
    if limit == "KV pool" and fleet.scenario.has_chats and not setup.kv_offload:
        gib = fleet.replica.gpus * min(_OFFLOAD_OVER_POOL * math.ceil(memory.kv_pool_bytes / GIB), _MOST_HOST_GIB)
        yield _Change(f"--kv-offload {gib}GiB", usual.with_settings(kv_offload=gib))
    if limit == "sequence limit" and 4 * memory.max_num_seqs <= memory.max_num_batched_tokens:
        yield _Change(
            f"--max-num-seqs {4 * memory.max_num_seqs}", usual.with_settings(max_num_seqs=4 * memory.max_num_seqs)
        )
    if limit == "API server":
        yield _Change(
            f"--api-server-count {4 * usual.api_servers}", usual.with_settings(api_server_count=4 * usual.api_servers)
        )
