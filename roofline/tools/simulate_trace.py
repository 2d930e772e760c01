"""A request log through the scheduler alone: a formula stands in for the model and the card."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from ...catalog.engines import find_engine_spec
from ...catalog.errors import InputError
from ..arguments import FilePath, checked
from ..frames import Record
from ..options import Count, Options, Text, check_names, number
from ..simulation.event_loop import EventLoop
from ..simulation.kv_cache import PoolShape
from ..simulation.router import RouterName
from ..simulation.scheduler import PromptChunk, SchedulerConfig
from ..workload.arrivals import Traffic
from ..workload.limits import MAX_REQUESTS, MAX_TOKENS
from ..workload.metrics import METRIC_NAMES, Latency, Metrics
from ..workload.sampling import RequestSampler
from ..workload.trace import Trace
from ..workload.workload import Workload

MAX_REPLICAS = 1000

_MOST_STEP_MS = 1e6


class Scheduler(Options, frozen=True, kw_only=True):
    step_ms: Annotated[
        tuple[float, ...],
        Text(
            "--step-ms", metavar="BASE,PER_TOKEN", parse=lambda text: tuple(map(number, text.split(","))),
            help="A step of n tokens lasts BASE + PER_TOKEN × n ms.",
        ),
    ] = ()  # fmt: skip
    kv_pool_tokens: Annotated[
        int | None, Count("--kv-pool-tokens", help="The size of a replica's KV pool.", most=10**12)
    ] = None
    block_size: Annotated[int, Count("--block-size", help="Tokens in a block; 16 by default.", most=4096)] = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    engine: str = "vllm"
    replicas: int = 1
    router: RouterName = "least-busy"
    concurrency: int | None = None  # clients that take the rows in order, whatever their times

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.step_ms) != 2 or not all(0 <= ms <= _MOST_STEP_MS for ms in self.step_ms) or not any(self.step_ms):
            raise InputError("Give a step's milliseconds as --step-ms BASE,PER_TOKEN, such as 8,0.05.")
        if not self.kv_pool_tokens:
            raise InputError("Give the size of the KV pool as --kv-pool-tokens N.")
        if not 0 < self.replicas <= MAX_REPLICAS:
            raise InputError(f"Every replica is simulated, so --replicas is from 1 to {MAX_REPLICAS:,}.")


class SimulatedLog(Record, frozen=True, kw_only=True):
    requests: int
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    queue_ms: Latency
    latency_ms: Latency
    output_tok_s: float
    cache_hit_share: float  # of prompt tokens, found at first admission
    preemptions: int
    duration_s: float  # from the first request to the last token
    peak_pool_use: float
    notes: list[str]
    warnings: list[str]


@checked
def simulate(trace: Trace | FilePath, scheduler: Scheduler | None = None, **options: Any) -> SimulatedLog:
    """Runs a request log through a Scheduler, given whole or as its fields. Nothing but its steps takes time."""
    check_names(options, () if scheduler else Scheduler.__struct_fields__)
    scheduler = scheduler or Scheduler(**options)
    if not isinstance(trace, Trace):
        from ..traces.read import read_trace

        trace = read_trace(trace, times="ignored" if scheduler.concurrency else "as written")
    config = _config(scheduler)
    if (rows := len(trace.prompts)) > MAX_REQUESTS:
        raise InputError(
            f"{trace.name} has {rows:,} requests, but at most {MAX_REQUESTS:,} can be simulated. Keep its busiest part."
        )
    if trace.longest - 1 > config.pool.capacity * scheduler.block_size:
        raise InputError(
            f"{trace.name} has a request of {trace.longest:,} tokens, too long for the pool: raise --kv-pool-tokens."
        )
    traffic = _traffic(trace, scheduler.concurrency)
    loop = EventLoop(config, traffic, scheduler.replicas, scheduler.router)
    loop.run()
    served, stats = Metrics(traffic), loop.stats
    seconds = max(request.finished for request in traffic.requests)
    untimed = [] if scheduler.concurrency or trace.arrivals is not None else ["All requests are sent at once."]
    return SimulatedLog(
        requests=rows,
        **{metric: served.latency(metric, (1, 1)) for metric in METRIC_NAMES},
        output_tok_s=stats.output_tokens / seconds,
        cache_hit_share=served.cache_hit_share,
        preemptions=stats.preemptions,
        duration_s=seconds,
        peak_pool_use=stats.peak_pool / config.pool.capacity,
        notes=[trace.summary, *untimed],
        warnings=list(trace.notes),
    )


def _config(scheduler: Scheduler) -> SchedulerConfig:
    base, per_token = (ms / 1e3 for ms in scheduler.step_ms)

    def step_time(decodes: int, _context: float, chunks: Sequence[PromptChunk]) -> float:
        return base + per_token * (decodes + sum(tokens for tokens, _ in chunks))

    blocks = (scheduler.kv_pool_tokens or 0) // scheduler.block_size - 1  # the first is never handed out
    return SchedulerConfig(
        step_time=step_time,
        pool=PoolShape.of_blocks(blocks, scheduler.block_size),
        max_sequences=scheduler.max_num_seqs,
        max_tokens=scheduler.max_num_batched_tokens,
        policy=msgspec.structs.replace(find_engine_spec(scheduler.engine).policy, async_scheduling=False),
    )


def _traffic(trace: Trace, clients: int | None) -> Traffic:
    """The log's requests. If it gives only counts of cached tokens, they are taken as the prefix-cache hits."""
    rows = np.arange(len(trace.prompts))
    sampler = RequestSampler(Workload(trace=trace, concurrency=1), 2 * MAX_TOKENS, np.random.default_rng(0))
    requests = sampler.from_trace(trace, rows)
    times = np.zeros(len(rows)) if clients or trace.arrivals is None else trace.arrivals
    for request, time in zip(requests, times.tolist(), strict=True):
        request.sent = time
        if request.has_history:
            request.known_hit, request.content, request.has_history = request.content[-1][1], (), False
    return Traffic(requests, slice(0, len(rows)), clients, is_benchmark=True)
