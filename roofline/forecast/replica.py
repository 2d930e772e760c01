"""The performance model of one replica: one copy of a model, under one engine, on one layout of GPUs."""

import math
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple, Self

from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.overheads import Overheads, datasheet_error
from ..calibration import Calibration, Provenance
from ..engines.fits import Constants, engine_constants
from ..engines.memory_budget import memory_budget
from ..engines.setup import Deployment
from ..engines.step_time import EngineStepModel, Slowdown
from ..schema.cost import PricedGpus
from ..schema.plan import Forecast, Limit
from ..schema.prices import GpuPrice
from ..simulation.router import RouterName
from ..step.stepper import Batch, Chunk
from ..workload.metrics import Metrics, Throughput
from ..workload.workload import Workload
from .bottleneck import TypicalSteps, joules_per_token, limiting_resource, typical_steps
from .estimate import SteadyState
from .ranges import Ranges, datasheet_ranges, simulated_ranges
from .scheduler_config import scheduler_config
from .simulator import FleetSimulator, SimulationResult
from .uncertainty import FAST, SLOW, Exposure, exposure, exposure_of_fit

_USUAL_STEP = Batch(16, 1024, (Chunk(1024),))
_WORTH_MORE_ROOM = 1.05  # the gain in capacity from a batch twice as large
_ROUNDS_OF_EVICTION = 3  # misses slow a replica, so that more requests run, and leave less room for the cache


class WorkerPool(NamedTuple):
    """The replicas of a fleet that are alike, not counting spares."""

    replica: "ReplicaModel"
    workers: int
    price: PricedGpus  # of one worker
    min_workers: int = 0  # with no headroom, where that is known


class ReplicaModel:
    upstream: tuple[WorkerPool, ...] = ()  # that requests pass through before they come to a replica like this one

    def __init__(
        self,
        deployment: Deployment,
        calibration: Calibration,
        overheads: Overheads | None = None,
        router: RouterName = "least-busy",
    ) -> None:
        """Without `overheads`, it takes the engine's constants for this deployment."""
        self.deployment, self.parallelism, self.gpus = deployment, deployment.parallelism, deployment.parallelism.gpus
        self.calibration = calibration = calibration.of(deployment.gpu)
        self.constants = Constants(Overheads(), "none") if calibration.spec else engine_constants(deployment)
        self.overheads = overheads or self.constants.overheads
        self.memory = memory_budget(deployment)
        graph_tokens = deployment.engine.graph_tokens(deployment, self.memory)
        self.step_model = EngineStepModel(deployment, calibration, self.overheads, graph_tokens)
        self.forward_pass = self.step_model.forward_pass
        self._exposures: dict[tuple[Workload, int], Exposure] = {}
        self._set_up_simulator(router)

    def _set_up_simulator(self, router: RouterName) -> None:
        deployment = self.deployment
        self.config = scheduler_config(deployment, self.memory, self.step_model, self.calibration)
        jitter = deployment.speculation.acceptance_jitter if deployment.speculation else 0.0
        prefill_only = deployment.role == "prefill"
        self.simulator = FleetSimulator(self.config, deployment.max_model_len, router, prefill_only, jitter)
        self._slowed: dict[Slowdown, Self] = {}

    def __str__(self) -> str:
        deployment, way = self.deployment, self.parallelism
        ranks = f", DP attention {way.dp_attention}" if way.dp_attention > 1 else ""
        return f"{deployment.gpu.id}, {deployment.model.precision}, TP {way.tp}, PP {way.pp}{ranks}"

    def with_deployment(self, deployment: Deployment) -> "ReplicaModel":
        return ReplicaModel(deployment, self.calibration, router=self.simulator.router)

    def with_upstream_scaled(self, factor: float) -> "ReplicaModel":
        """The same replica, behind `factor` times as many workers in each upstream pool."""
        return self

    def at_datasheet_peaks(self) -> "ReplicaModel":
        if self.calibration.spec:
            return self
        return ReplicaModel(self.deployment, self.calibration.datasheet(), router=self.simulator.router)

    def slowed(self, slowdown: Slowdown) -> Self:
        """The same replica on a server that is so much slower, or faster."""
        if slowdown not in self._slowed:
            self._slowed[slowdown] = other = copy(self)
            other.step_model = self.step_model.slowed(slowdown)
            other._set_up_simulator(self.simulator.router)
        return self._slowed[slowdown]

    def at_end(self, end: int, workload: Workload, replicas: int) -> Self:
        """The fastest or the slowest that this replica is likely to be, in the steps that it runs for this load."""
        if self.calibration.spec:
            return self.slowed(Slowdown(*[datasheet_error().tpot[end]] * 3))
        return self.slowed(self.exposure(workload, replicas).slowdown(end))

    @property
    def source(self) -> Provenance:
        return self.forward_pass.source(_USUAL_STEP)

    @property
    def description(self) -> str:
        return self.forward_pass.description(_USUAL_STEP)

    @property
    def caveats(self) -> list[str]:
        return self.forward_pass.caveats(_USUAL_STEP)

    def warnings(self) -> Iterator[str]:
        yield from (*self.constants.warnings, *self.calibration.warnings, *self.caveats, *self.memory.warnings)
        for pool in self.upstream:
            yield from pool.replica.warnings()

    def priced(self, price: GpuPrice, workload: Workload) -> PricedGpus:
        """Its GPUs at that price. They draw the power that was probed for steps like these, or else their rating."""
        prompts = _USUAL_STEP.decodes * (1 - workload.reusable_share) * workload.mean_input / workload.mean_output
        chunk = Chunk(max(1, min(round(prompts), self.memory.max_num_batched_tokens)))
        step, gpu = Batch(_USUAL_STEP.decodes, round(workload.mean_input), (chunk,)), self.deployment.gpu
        price = price._replace(sold_in=price.sold_in or gpu.sold_in)
        if price.purchase and (joules := self.forward_pass.joules(step)):
            watts = joules / self.forward_pass.seconds(step) / self.parallelism.width
            return PricedGpus(self.gpus, price, watts, "probed", gpu.id)
        if price.electricity and not gpu.tdp_w:
            raise InputError(f"The power of {gpu.name} is not known. Leave out --electricity-price.")
        return PricedGpus(self.gpus, price, gpu.tdp_w or 0, "datasheet", gpu.id)

    def estimate(self, workload: Workload, rate: float = 0) -> SteadyState:
        """The analytic estimate. At a `rate`, a chat is found again only if the cache outlasts its pause."""
        prefix, reusable = workload.shared_prefix, workload.reusable_share * workload.mean_input
        estimate = SteadyState(self.config, workload, reusable, self.simulator.prefill_only)
        for _ in range(_ROUNDS_OF_EVICTION) if rate and workload.think_time and not self.upstream else ():
            chats = self.simulator.cache_tokens(workload, 1, 1) / (workload.mean_length - prefix)
            memory_seconds = max(0, chats - estimate.in_flight(rate)) / rate
            kept = 1 - math.exp(-memory_seconds / workload.think_time)
            estimate = estimate._replace(cached_tokens=prefix + kept * (reusable - prefix))
        return estimate

    def requests_that_fit(self, workload: Workload) -> int:
        return max(1, self.memory.requests_that_fit(workload.mean_length, workload.shared_prefix))

    def conversations_kept(self, workload: Workload) -> int:
        on_host = self.config.pool.host_capacity // self.memory.sequence_bytes(workload.mean_length)
        return max(self.requests_that_fit(workload), on_host)

    def most_running(self, workload: Workload) -> int:
        return min(self.requests_that_fit(workload), self.config.max_sequences)

    @property
    def memory_limits_sequences(self) -> bool:
        """Whether --max-num-seqs was lowered to what the recurrent states or the slots allow."""
        deployment = self.deployment
        asked = deployment.setup.max_num_seqs or deployment.engine.default_limits(deployment)[1]
        return self.memory.max_num_seqs < min(asked, self.memory.max_num_batched_tokens)

    def utilisation(self, workload: Workload, replicas: int) -> float | None:
        """The design rate over the rate that saturates so many replicas. A closed loop has none."""
        rate = workload.design_rate
        return rate and rate / replicas / self.simulator.max_throughput(workload, replicas)

    def exposure(self, workload: Workload, replicas: int) -> Exposure:
        if self.constants.error and (measured := exposure_of_fit(self.constants.error)):
            return measured
        if (key := (workload, replicas)) not in self._exposures:
            steps = self._typical_steps(self.simulator.run(workload, replicas), workload)
            decode, prefill = map(self.forward_pass.breakdown, steps.passes)
            self._exposures[key] = exposure(self.deployment, decode, prefill)
        return self._exposures[key]

    def ranges(self, workload: Workload, replicas: int) -> Ranges:
        result = self.simulator.run(workload, replicas)
        if self.calibration.spec:
            return datasheet_ranges(result)
        ends = [self.at_end(end, workload, replicas) for end in (FAST, SLOW)]
        runs = [Metrics(each.simulator.run(workload, replicas).samples[0]) for each in ends]
        capacities = [each.speed_over(self, workload) for each in ends if workload.design_rate]
        return simulated_ranges(Metrics(result.samples[0]), runs, capacities)

    def speed_over(self, other: "ReplicaModel", workload: Workload) -> float:
        """The rate that saturates this replica over the rate that saturates the other, by the analytic estimate."""
        return self.estimate(workload).max_rate / other.estimate(workload).max_rate

    def limit_in(self, result: SimulationResult, workload: Workload) -> Limit:
        limit = limiting_resource(result.stats, self._typical_steps(result, workload), self.step_model)
        return "KV pool" if limit == "sequence limit" and self.memory_limits_sequences else limit

    def limit_at_saturation(self, workload: Workload) -> Limit:
        """What holds the batch down, if a larger one would serve more, or else what takes most of a full one's time."""
        steady, config = self.estimate(workload), self.config
        pool = replace(config.pool, capacity=2 * config.pool.capacity)
        roomy = steady._replace(config=replace(config, pool=pool, max_sequences=2 * config.max_sequences))
        if roomy.max_rate > _WORTH_MORE_ROOM * steady.max_rate:
            return self.limit_on_the_batch(workload)
        full = workload.as_closed_loop(self.most_running(workload), think_time=0)
        return self.limit_in(self.simulator.run(full, 1), full)

    def limit_on_the_batch(self, workload: Workload) -> Limit:
        by_pool = self.estimate(workload).max_batch < self.config.max_sequences or self.memory_limits_sequences
        return "KV pool" if by_pool else "sequence limit"

    def _typical_steps(self, result: SimulationResult, workload: Workload) -> TypicalSteps:
        return typical_steps(result.stats, workload, self.deployment.microbatches * self.memory.ranks)

    def ceiling(self, workload: Workload, replicas: int) -> Forecast:
        """The forecast at datasheet peaks. A load that the real fleet keeps up with is scaled, not measured again."""
        ideal, load = self.at_datasheet_peaks(), self.utilisation(workload, replicas) or 0
        speed_up = ideal.speed_over(self, workload) if 0 < load < 1 else 0
        return ideal.forecast(workload, replicas, load / max(1, speed_up) if speed_up else None)

    def forecast(self, workload: Workload, replicas: int, utilisation: float | None = None) -> Forecast:
        result, ranges = self.simulator.run(workload, replicas), self.ranges(workload, replicas)
        stats, load = result.stats, utilisation or self.utilisation(workload, replicas) or 0
        # Clients that do not divide evenly make as much traffic as fewer replicas, each with the largest share.
        simulated_clients = math.ceil(workload.clients * result.replicas / replicas)
        groups = replicas / result.replicas if load else workload.clients / simulated_clients
        is_steady = workload.design_rate and not workload.requests
        rate = (workload.design_rate or 0) / max(load, 1) if is_steady else result.requests_per_s * groups
        tokens = rate * result.mean_reply
        # Short of saturation, an open loop delivers what is asked of it, whatever the error in step times.
        low, high = (min(1, ratio / load) * max(load, 1) if load else ratio for ratio in ranges.throughput)
        steps = self._typical_steps(result, workload)
        always_busy = 0 if workload.think_time else math.ceil((result.clients or 0) / result.replicas)
        decodes = min(always_busy or steps.batch, self.most_running(workload))
        decode_seconds = self.step_model.seconds(decodes, steps.context, ())
        pool = self.config.pool.capacity
        return Forecast(
            **{metric: result.latency(metric, ratios) for metric, ratios in ranges.latencies.items()},
            output_tok_s=Throughput(tokens, tokens * low, tokens * high),
            requests_per_s=rate,
            decode_step_ms=1e3 * decode_seconds,
            decode_tok_s=groups * result.replicas * decodes / decode_seconds,
            mean_batch=stats.batch_integral / stats.busy_seconds,
            mean_context=steps.context,
            pool_use=stats.pool_integral / stats.busy_seconds / pool,
            peak_pool_use=stats.peak_pool / pool,
            preemptions_per_request=stats.preemptions * result.mean_reply / stats.output_tokens,
            cache_hit_share=result.cache_hit_share,
            overloaded=load >= 1,
            limit=self.limit_in(result, workload),
            joules_per_token=joules_per_token(stats, steps, self.step_model),
        )
