"""Made-up servers and traffic for the simulator."""

import random

from msgspec.structs import replace

from roofcast.catalog.engines import find_engine_spec
from roofcast.roofline.simulation.event_loop import EventLoop
from roofcast.roofline.simulation.kv_cache import PoolShape
from roofcast.roofline.simulation.scheduler import SchedulerConfig
from roofcast.roofline.workload.arrivals import Traffic
from roofcast.roofline.workload.request import Request

CHUNKED, PREFILL_FIRST, NO_EVICT = (
    replace(find_engine_spec(name).policy, async_scheduling=False) for name in ("vllm", "sglang", "trtllm")
)
BLOCK = 16


def server(step_time=lambda decodes, context, chunks: 1.0, policy=CHUNKED, blocks=10**7, **limits):
    limits = {"pool": PoolShape.of_blocks(blocks, BLOCK), "max_sequences": 1000, "max_tokens": 10**6} | limits
    return SchedulerConfig(step_time=step_time, policy=policy, **limits)


def run(server, requests, clients=None, replicas=1, router="least-busy", **traffic):
    loop = EventLoop(server, Traffic(requests, slice(0, len(requests)), clients, **traffic), replicas, router)
    assert loop.run()
    return loop


def linear(decodes, context, chunks):
    return 0.01 + 1e-6 * decodes * context + 1e-4 * sum(tokens for tokens, _ in chunks)


def poisson(rate, lengths):
    generator, now, requests = random.Random(1), 0.0, []
    for prompt, reply in lengths:
        now += generator.expovariate(rate)
        requests.append(Request(prompt, reply, now))
    return requests
