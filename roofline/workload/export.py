"""A workload as a trace in Mooncake's form, which `vllm bench serve` and `roofcast simulate` replay."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from ...catalog.errors import InputError
from .limits import MAX_REQUESTS, MAX_TOKENS
from .request import Request
from .traffic import FleetCell, Source
from .workload import Workload

BLOCK_SIZE = 16
MOST_TOKENS = 2**30

_SECONDS_AT_A_RATE, _FEWEST_REQUESTS, _REQUESTS_A_CLIENT = 120, 100, 10
_USUAL_TOKEN_SECONDS = 0.03  # spaces the turns of a chat, since no server is known
_RETURNING_USERS = 8


def benchmark_size(workload: Workload, replicas: int) -> int:
    """The requests that one replica needs to show how it fares."""
    if workload.requests:
        return math.ceil(workload.requests / replicas)
    if rate := (workload.design_rate or 0) / replicas:
        usual = round(rate * max(_SECONDS_AT_A_RATE, 3 * workload.turns * workload.think_time))
        return min(max(_FEWEST_REQUESTS, usual), MAX_REQUESTS)
    return min(max(_REQUESTS_A_CLIENT, workload.turns) * math.ceil(workload.clients / replicas), MAX_REQUESTS)


def trace_records(workload: Workload, replicas: int = 1, max_length: int | None = None) -> Iterator[dict[str, Any]]:
    """One replica's even share, at the peak rate."""
    size, rate = benchmark_size(workload, replicas), (workload.design_rate or 0) / replicas
    if size * workload.mean_input > MOST_TOKENS:
        raise InputError(f"That is over {MOST_TOKENS:,} prompt tokens. Ask for fewer with --requests.")
    source = Source(workload, max_length or 2 * MAX_TOKENS, FleetCell(share=1 / replicas))
    if rate:
        requests = source.sample(size, rate, in_flight=rate * workload.mean_output * _USUAL_TOKEN_SECONDS)
    else:
        requests = source.benchmark_loop(math.ceil(workload.clients / replicas), size).requests
    ids: dict[Hashable, int] = {}
    for index, request in enumerate(requests):
        yield {
            "timestamp": round(1e3 * (request.sent - requests[0].sent)),
            "input_length": request.prompt,
            "output_length": request.reply,
            "hash_ids": [ids.setdefault(block, len(ids)) for block in _blocks(request, index)],
        }


def _blocks(request: Request, index: int) -> Iterator[Hashable]:
    """A history that no request of the trace wrote is that of one of a few users who keep returning."""
    spans = list(request.content)
    if request.has_history:
        spans[-1] = ("user", index % _RETURNING_USERS), spans[-1][1]
    block = 0
    for key, end in spans:
        while (block + 1) * BLOCK_SIZE <= min(end, request.prompt):
            yield key, block
            block += 1
    yield from (("own", index, rest) for rest in range(block, math.ceil(request.prompt / BLOCK_SIZE)))
