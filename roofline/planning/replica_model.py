"""One copy of a model under an engine, and how it serves its share of a workload."""

import math
from functools import cache, cached_property

from ...catalog.overheads import ErrorRange, Overheads, find_error_range
from ..calibration import Calibration
from ..engines.budget import budget
from ..engines.setup import Deployment
from ..engines.steptimes import StepTimes
from ..simulation import clock
from ..simulation.replica import Server, Totals
from ..step.stepper import Batch, Chunk, StepTimer
from ..workload.metrics import Metrics, Throughput
from ..workload.targets import Targets
from ..workload.traffic import Source, Traffic
from ..workload.workload import Workload
from .answer import Forecast
from .resources import joules_per_token, limiting_resource, typical_steps

_USUAL_STEP = Batch(16, 1024, (Chunk(1024),))
_MUCH_BORROWED = 0.25  # of a step's time
_LEAST_IDLE_SHARE = 0.05
_SURELY = 0.8  # for a bound by arithmetic, since measured times do not rise evenly with the batch


class Served(Metrics):
    def __init__(self, traffic: Traffic, totals: Totals) -> None:
        super().__init__(traffic)
        self.totals = totals


class ReplicaModel:
    """Each simulation is remembered, since a fleet search asks for the same one many times."""

    def __init__(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> None:
        self.deployment = deployment
        self.calibration = calibration
        self.overheads = Overheads() if calibration.spec else overheads
        self.memory = budget(deployment)
        self.gpus = deployment.parallelism.gpus
        self.parallelism, skew = deployment.parallelism, self.overheads.routing_skew
        self.stepper = StepTimer(deployment.model, calibration, self.parallelism, deployment.setup.kv_dtype, skew)
        self.times = StepTimes(self.stepper, self.overheads)
        self._served: dict[tuple[Workload, int, float], Served] = {}
        self.serve_alone = cache(self._serve_alone)
        self.capacity = cache(self._capacity)
        self._server = cache(self._server_for)

    def __str__(self) -> str:
        deployment = self.deployment
        return f"{deployment.gpu.id}, {deployment.model.weights}, TP {self.parallelism.tp}, PP {self.parallelism.pp}"

    def at_datasheet_peaks(self) -> "ReplicaModel":
        return (
            self if self.calibration.spec else ReplicaModel(self.deployment, self.calibration.datasheet(), Overheads())
        )

    @cached_property
    def error(self) -> ErrorRange:
        if self.calibration.spec:
            return find_error_range("datasheet", borrowed=False)
        costs = self.stepper.breakdown(_USUAL_STEP)
        borrowed = sum(cost.seconds for cost in costs if cost.source == "borrowed")
        much = borrowed > _MUCH_BORROWED * sum(cost.seconds for cost in costs)
        model = self.deployment.model
        unsure = much or self.is_unchecked_layout or bool(model.estimated)
        return find_error_range("moe" if model.is_moe else "dense", borrowed=unsure)

    @property
    def is_unchecked_layout(self) -> bool:
        """The benchmarks behind the error ranges all used plain tensor parallelism."""
        return self.parallelism.pp > 1 or self.parallelism.expert_parallel

    @property
    def caveats(self) -> list[str]:
        return self.stepper.caveats(_USUAL_STEP)

    def requests_that_fit(self, workload: Workload) -> int:
        return max(1, self.memory.requests_that_fit(workload.mean_length, workload.shared_prefix))

    def most_running(self, workload: Workload) -> int:
        return min(self.requests_that_fit(workload), self.memory.max_num_seqs)

    def utilisation(self, workload: Workload, replicas: int) -> float | None:
        """The design rate over the rate that saturates so many replicas. A closed loop has none."""
        return workload.design_rate and workload.design_rate / replicas / self.capacity(workload)

    def forecast(self, workload: Workload, replicas: int) -> Forecast:
        served, error = self.serve(workload, replicas), self.error
        totals, load = served.totals, self.utilisation(workload, replicas) or 0
        # Clients that do not divide evenly make as much traffic as fewer replicas, each with the largest share.
        shares = replicas if load else workload.clients / math.ceil(workload.clients / replicas)
        if workload.design_rate and not workload.requests:
            rate = workload.design_rate / max(load, 1)
        else:
            rate = served.requests_per_s * shares
        tokens = rate * served.mean_reply
        # Short of saturation, an open loop delivers what is asked of it, whatever the error in step times.
        low, high = (min(1, ratio / load) * max(load, 1) if load else ratio for ratio in error.throughput)
        steps = typical_steps(totals, workload, self.parallelism.pp)
        decodes = min(served.traffic.clients or steps.batch, self.most_running(workload))
        decode_seconds = self.times.seconds(decodes, steps.context, ())
        pool = self.memory.kv_pool_bytes
        prefix = pool - self._server(workload.shared_prefix).pool
        return Forecast(
            ttft_ms=served.latency("ttft_ms", error.ttft),
            tpot_ms=served.latency("tpot_ms", error.tpot),
            queue_ms=served.latency("queue_ms", error.ttft),
            latency_ms=served.latency("latency_ms", error.tpot),
            output_tok_s=Throughput(tokens, tokens * low, tokens * high),
            requests_per_s=rate,
            decode_step_ms=1e3 * decode_seconds,
            decode_tok_s=shares * decodes / decode_seconds,
            mean_batch=totals.batch_integral / totals.busy_seconds,
            mean_context=steps.context,
            pool_use=(prefix + totals.pool_integral / totals.busy_seconds) / pool,
            peak_pool_use=(prefix + totals.peak_pool) / pool,
            preemptions_per_request=totals.preemptions * served.mean_reply / totals.output_tokens,
            overloaded=load >= 1,
            limit=limiting_resource(totals, steps, self.times),
            joules_per_token=joules_per_token(totals, steps, self.times),
        )

    def is_too_slow(self, targets: Targets, workload: Workload) -> bool:
        """By arithmetic alone: no token comes sooner than one sequence with no context would get it."""
        always_decodes = not (workload.trace or workload.cancellations) and workload.replies.shortest > 1
        return always_decodes and _SURELY * self.times.seconds(1, 1, ()) * 1e3 > (targets.tpot_ms or math.inf)

    def is_swamped(self, workload: Workload, rate: float) -> bool:
        """By arithmetic alone: the prompts that come at `rate` would take all its time, even in the fullest steps."""
        if (
            workload.trace
            or workload.shared_prefix
            or workload.cache_hit
            or workload.longest > self.deployment.max_model_len
        ):
            return False
        prompt = round(workload.mean_input)
        count = max(1, min(self.memory.max_num_batched_tokens // prompt, self.memory.max_num_seqs))
        seconds = self.times.pass_seconds(Batch(chunks=(Chunk(prompt, count=count),)))
        return _SURELY * rate * seconds > (count + 1) * self.parallelism.pp

    def serve(self, workload: Workload, replicas: int) -> Served:
        if (key := (workload, replicas, 1.0)) not in self._served:
            self._served[key] = self._run(workload, self._traffic(*key))
        return self._served[key]

    def meets(self, targets: Targets, workload: Workload, replicas: int, headroom: float = 1.0) -> bool:
        """`headroom` multiplies the rate of an open loop. A run ends as soon as a target is lost."""
        if (key := (workload, replicas, headroom)) not in self._served:
            traffic = self._traffic(*key)
            is_lost = targets.watch(traffic.requests[traffic.scored])
            if (totals := clock.serve(self._server(workload.shared_prefix), traffic, is_lost)) is None:
                return False
            self._served[key] = Served(traffic, totals)
        return not targets.misses(self._served[key])

    def _traffic(self, workload: Workload, replicas: int, headroom: float) -> Traffic:
        source = self._source(workload, replicas)
        if not workload.design_rate:
            return source.closed_loop(math.ceil(workload.clients / replicas))
        rate = headroom * workload.design_rate / replicas
        alone = workload.mean_output * self.times.seconds(1, workload.mean_length, ())
        idle_share = max(_LEAST_IDLE_SHARE, 1 - rate / self.capacity(workload))
        in_flight = min(self.most_running(workload), math.ceil(rate * alone / idle_share))
        return source.open_loop(rate, in_flight)

    def _serve_alone(self, workload: Workload) -> Served:
        """One request at a time: what no number of replicas can improve on."""
        return self._run(workload, self._source(workload, 1).steady_loop(1))

    def _capacity(self, workload: Workload) -> float:
        """Requests a second, when there are always as many as can run at once."""
        return self._run(workload, self._source(workload, 1).steady_loop(self.most_running(workload))).requests_per_s

    def _source(self, workload: Workload, replicas: int) -> Source:
        return Source(workload, replicas, self.deployment.max_model_len, self.memory.kv_pool_tokens)

    def _run(self, workload: Workload, traffic: Traffic) -> Served:
        totals = clock.serve(self._server(workload.shared_prefix), traffic)
        assert totals
        return Served(traffic, totals)

    def _server_for(self, shared_prefix: int) -> Server:
        memory = self.memory
        block = memory.block_size
        of_blocks = cache(lambda blocks: memory.sequence_bytes(max(blocks * block, shared_prefix + 1), shared_prefix))
        # A logged request may be shorter than the prefix, and must not seem to shrink as it crosses a block's edge.
        footprint = cache(lambda tokens: of_blocks(-(-tokens // block)))
        return Server(
            step_time=self.times.seconds,
            footprint=footprint,
            pool=max(
                memory.kv_pool_bytes - memory.prefix_bytes(shared_prefix), footprint(self.deployment.max_model_len)
            ),
            max_sequences=memory.max_num_seqs,
            max_tokens=memory.max_num_batched_tokens,
            policy=self.deployment.engine.sheet.policy,
            microbatches=self.parallelism.pp,
            intake_seconds=self.overheads.request_ms / 1e3,
        )
