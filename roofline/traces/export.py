"""A workload as a trace in Mooncake's form, which `vllm bench serve` and `roofcast simulate` replay."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ...catalog.errors import InputError
from ..arguments import checked
from ..workload.arrivals import ReplicaGroup, TrafficGenerator
from ..workload.limits import MAX_REQUESTS, MAX_TOKENS
from ..workload.request import Request
from ..workload.workload import DEFAULT_INPUT_LEN, Workload

BLOCK_SIZE = 16
MOST_TOKENS = 2**30
LOAD_PREFIX = "traffic_"  # of the keys under which a benchmark records its workload

_SECONDS_AT_A_RATE, _FEWEST_REQUESTS, _REQUESTS_A_CLIENT = 120, 100, 10
_USUAL_TOKEN_SECONDS = 0.03  # spaces the turns of a chat, since no server is known
_RETURNING_USERS = 8
_MOST_BURSTINESS = 1000.0
_RECORDED_FIELDS = (
    "input_p95", "input_p99", "output_p95", "output_p99", "length_spread", "shared_prefix", "cache_hit", "turns",
    "think_time", "cancellations", "burst_seconds", "seed",
)  # fmt: skip


def benchmark_size(workload: Workload, replicas: int) -> int:
    """The number of requests that a benchmark of one replica should send."""
    if workload.requests:
        return math.ceil(workload.requests / replicas)
    if rate := (workload.design_rate or 0) / replicas:
        usual = round(rate * max(_SECONDS_AT_A_RATE, 3 * workload.turns * workload.think_time))
        return min(max(_FEWEST_REQUESTS, usual), MAX_REQUESTS)
    return min(max(_REQUESTS_A_CLIENT, workload.turns) * math.ceil(workload.clients / replicas), MAX_REQUESTS)


def load_facts(workload: Workload, replicas: int) -> dict[str, float]:
    """The fields of one replica's share of the traffic, for a benchmark to record, since its result shows few of them.

    A log is described by its rate, its tails and its reuse. `read_runs` takes the mean lengths from the result.
    """
    defaults = Workload()
    fields = {name: value for name in _RECORDED_FIELDS if (value := getattr(workload, name)) != getattr(defaults, name)}
    if rate := workload.design_rate:
        evened = min(workload.burstiness * replicas, _MOST_BURSTINESS)  # dealing requests out in turn evens their gaps
        fields |= {"rate": rate / replicas, "burstiness": evened, "burst": round(workload.burst / replicas)}
    if trace := workload.trace:
        fields |= {"input_p95": np.percentile(trace.prompts, 95), "output_p95": np.percentile(trace.replies, 95)}
        own_tokens = trace.mean_prompt - workload.shared_prefix
        fields["cache_hit"] = (workload.reusable_share * trace.mean_prompt - workload.shared_prefix) / own_tokens
    elif workload.turns > 1 or workload.cancellations:  # then the result's means are not the ones that were asked for
        fields |= {"input_len": workload.input_len or DEFAULT_INPUT_LEN, "output_len": workload.replies.mean}
    return {
        f"{LOAD_PREFIX}{name}": int(value) if value == int(value) else round(float(value), 6)
        for name, value in fields.items()
        if value
    }


@checked
def trace_records(workload: Workload, replicas: int = 1, max_length: int | None = None) -> Iterator[dict[str, Any]]:
    """The trace rows of one replica's share of the traffic, at the peak rate."""
    size, rate = benchmark_size(workload, replicas), (workload.design_rate or 0) / replicas
    if size * workload.mean_input > MOST_TOKENS:
        raise InputError(f"That is over {MOST_TOKENS:,} prompt tokens. Ask for fewer with --requests.")
    source = TrafficGenerator(workload, max_length or 2 * MAX_TOKENS, ReplicaGroup(share=1 / replicas))
    if rate:
        requests = source.sample(size, rate, in_flight=rate * workload.mean_output * _USUAL_TOKEN_SECONDS)
    else:
        requests = source.benchmark_loop(math.ceil(workload.clients / replicas), size).requests
    ids: dict[Hashable, int] = {}
    for index, request in enumerate(requests):
        yield {
            "timestamp": round(1e3 * (request.sent - requests[0].sent)),
            "input_length": request.input_len,
            "output_length": request.output_len,
            "hash_ids": [ids.setdefault(block, len(ids)) for block in prompt_blocks(request, index)],
        }


def prompt_blocks(request: Request, index: int) -> Iterator[Hashable]:
    """A key for each block of the prompt. Earlier turns that the trace lacks belong to one of a few returning users."""
    spans = list(request.content)
    if request.has_history:
        spans[-1] = ("user", index % _RETURNING_USERS), spans[-1][1]
    block = 0
    for key, end in spans:
        while (block + 1) * BLOCK_SIZE <= min(end, request.input_len):
            yield key, block
            block += 1
    yield from (("own", index, rest) for rest in range(block, math.ceil(request.input_len / BLOCK_SIZE)))
