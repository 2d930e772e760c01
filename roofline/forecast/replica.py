"""One copy of a model under an engine, and how it serves its share of a workload."""

import math
from collections.abc import Iterator
from functools import cache, cached_property

from ...catalog.errors import InputError
from ...catalog.files import GIB
from ...catalog.models import Recurrent
from ...catalog.overheads import Doubt, ErrorRange, Overheads, datasheet_error_range, error_range
from ..calibration import Calibration, Provenance
from ..engines.fits import Constants, engine_constants
from ..engines.memory_budget import budget
from ..engines.setup import Deployment
from ..engines.step_time import StepTimes
from ..operations import HostToDevice
from ..schema.cost import PricedGpus
from ..schema.plan import Forecast
from ..schema.prices import Tariff
from ..simulation.kv_cache import PoolShape
from ..simulation.router import RouterName
from ..simulation.scheduler import Server
from ..step.stepper import Batch, Chunk, OperationTime
from ..workload.metrics import Throughput
from ..workload.slo import Targets
from ..workload.workload import Workload
from .bottleneck import joules_per_token, limiting_resource, typical_steps
from .simulator import Trials
from .uncertainty import doubts

HOST_TRANSFER = HostToDevice("fp32", GIB)

_USUAL_STEP = Batch(16, 1024, (Chunk(1024),))
_ROUNDS_OF_LITTLES_LAW = 5
_SURELY = 0.8  # for a bound by arithmetic, since measured times do not rise evenly with the batch


class ReplicaModel:
    def __init__(
        self,
        deployment: Deployment,
        calibration: Calibration,
        overheads: Overheads | None = None,
        router: RouterName = "least-busy",
    ) -> None:
        """Without `overheads`, it takes the engine's constants for this deployment."""
        self.deployment = deployment
        self.calibration = calibration = calibration.of(deployment.gpu)
        self.constants = Constants(Overheads(), "none") if calibration.spec else engine_constants(deployment)
        self.overheads = overheads or self.constants.overheads
        self.memory = budget(deployment)
        self.gpus = deployment.parallelism.gpus
        self.parallelism = deployment.parallelism
        graph_tokens = deployment.engine.graph_tokens(deployment, self.memory)
        self.times = StepTimes(deployment, calibration, self.overheads, graph_tokens)
        self.stepper = self.times.stepper
        luck = deployment.speculation.luck if deployment.speculation else 0.0
        self.trials = Trials(self._server(), deployment.max_model_len, router, deployment.role == "prefill", luck)

    def __str__(self) -> str:
        deployment, parallelism = self.deployment, self.parallelism
        ranks = f", DP attention {parallelism.dp_attention}" * (parallelism.dp_attention > 1)
        return f"{deployment.gpu.id}, {deployment.model.precision}, TP {parallelism.tp}, PP {parallelism.pp}{ranks}"

    def of(self, deployment: Deployment) -> "ReplicaModel":
        """The same card and engine, set up otherwise."""
        return ReplicaModel(deployment, self.calibration, router=self.trials.router)

    def with_overheads(self, overheads: Overheads) -> "ReplicaModel":
        return ReplicaModel(self.deployment, self.calibration, overheads, self.trials.router)

    def at_each_end(self) -> tuple["ReplicaModel", "ReplicaModel"]:
        """With the most and the least acceptance, where that was only assumed."""
        if not (speculation := self.deployment.speculation) or speculation.given_length:
            return self, self
        least, _, most = (self.of(self.deployment.set(acceptance_length=each)) for each in speculation.likely_lengths)
        return most, least

    def token_seconds(self, workload: Workload, users: int) -> float:
        """By arithmetic: a user waits for each step, and for the prompts of all who join the batch meanwhile."""
        context, lanes = workload.mean_input + workload.mean_output / 2, self.memory.ranks * self.parallelism.pp
        step, joining = self.times.seconds(users, context, ()), (users - 1) / workload.mean_output
        if self.deployment.role:
            return step
        cached = min(round(workload.reusable_share * workload.mean_input), round(workload.mean_input) - 1)
        prompt = round(workload.mean_input) - cached, cached
        together = max(1, min(round(joining), lanes * self.memory.max_num_batched_tokens // prompt[0]))
        return step + joining * (self.times.seconds(users, context, [prompt] * together) - step) / together

    def at_datasheet_peaks(self) -> "ReplicaModel":
        if self.calibration.spec:
            return self
        return ReplicaModel(self.deployment, self.calibration.datasheet(), router=self.trials.router)

    @property
    def source(self) -> Provenance:
        return self.stepper.source(_USUAL_STEP)

    @property
    def description(self) -> str:
        return self.stepper.description(_USUAL_STEP)

    def doubts(self, workload: Workload, replicas: int) -> list[Doubt]:
        totals, load = self.trials.serve(workload, replicas).totals, self.utilisation(workload, replicas) or 0
        return list(doubts(self.deployment, self._usual_step, totals, load))

    def error(self, workload: Workload, replicas: int) -> ErrorRange:
        if self.calibration.spec:
            return datasheet_error_range()
        # Where the engine was measured on slower expert kernels than it has, the range reaches down to the faster.
        slowed = sum(cost.seconds for cost in self._usual_step if (cost.op.name, cost.op.dtype) == ("moe", "int4"))
        least = 1 - (1 - 1 / self.overheads.int4_experts_factor) * slowed / sum(
            cost.seconds for cost in self._usual_step
        )
        error = error_range(self.doubts(workload, replicas)).widened(ErrorRange((least, 1), (least, 1), (1, 1 / least)))
        if not (speculation := self.deployment.speculation):
            return error
        low, usual, high = speculation.likely_lengths
        return error.widened(ErrorRange((1, 1), (usual / high, usual / low), (low / usual, high / usual)))

    def reply_error(self, workload: Workload, replicas: int) -> tuple[float, float]:
        """TTFT's and TPOT's, each for its share of a reply's time."""
        served, error = self.trials.serve(workload, replicas), self.error(workload, replicas)
        share = served.statistic("ttft_ms", "mean") / served.statistic("latency_ms", "mean")
        low, high = (share * first + (1 - share) * rest for first, rest in zip(error.ttft, error.tpot, strict=True))
        return low, high

    @cached_property
    def _usual_step(self) -> list[OperationTime]:
        return self.stepper.breakdown(_USUAL_STEP)

    @property
    def compile_seconds(self) -> float:
        recurs = any(isinstance(mixer, Recurrent) for layer, _ in self.deployment.model.kinds for mixer in layer.mixers)
        return recurs * self.overheads.compile_s

    @property
    def caveats(self) -> list[str]:
        return self.stepper.caveats(_USUAL_STEP)

    def priced(self, tariff: Tariff, workload: Workload) -> PricedGpus:
        """Its GPUs draw what was probed on steps with this traffic's share of prompts, or else their rated power."""
        prompts = _USUAL_STEP.decodes * (1 - workload.reusable_share) * workload.mean_input / workload.mean_output
        chunk = Chunk(max(1, min(round(prompts), self.memory.max_num_batched_tokens)))
        step = Batch(_USUAL_STEP.decodes, round(workload.mean_input), (chunk,))
        if tariff.purchase and (joules := self.stepper.joules(step)):
            return PricedGpus(self.gpus, tariff, joules / self.stepper.seconds(step) / self.parallelism.width, "probed")
        if tariff.electricity and not self.deployment.gpu.tdp_w:
            raise InputError(f"The power of {self.deployment.gpu.name} is not known. Leave out --electricity-price.")
        return PricedGpus(self.gpus, tariff, self.deployment.gpu.tdp_w or 0, "datasheet")

    def warnings(self) -> Iterator[str]:
        yield from (*self.constants.warnings, *self.calibration.warnings, *self.caveats, *self.memory.warnings)

    def requests_that_fit(self, workload: Workload) -> int:
        return max(1, self.memory.requests_that_fit(workload.mean_length, workload.shared_prefix))

    def conversations_kept(self, workload: Workload) -> int:
        on_host = self.trials.server.pool.host_capacity // self.memory.sequence_bytes(workload.mean_length)
        return max(self.requests_that_fit(workload), on_host)

    def most_running(self, workload: Workload) -> int:
        return min(self.requests_that_fit(workload), self.trials.server.max_sequences)

    @property
    def memory_limits_sequences(self) -> bool:
        """Whether the most sequences in a step were lowered to what the recurrent states or the slots allow."""
        deployment = self.deployment
        asked = deployment.setup.max_num_seqs or deployment.engine.default_limits(deployment)[1]
        return self.memory.max_num_seqs < min(asked, self.memory.max_num_batched_tokens)

    def utilisation(self, workload: Workload, replicas: int) -> float | None:
        """The design rate over the rate that saturates so many replicas. A closed loop has none."""
        return workload.design_rate and workload.design_rate / replicas / self.trials.capacity(workload, replicas)

    def forecast(self, workload: Workload, replicas: int) -> Forecast:
        served, error = self.trials.serve(workload, replicas), self.error(workload, replicas)
        totals, load = served.totals, self.utilisation(workload, replicas) or 0
        # Clients that do not divide evenly make as much traffic as fewer replicas, each with the largest share.
        cells = (
            replicas / served.replicas
            if load
            else workload.clients / -(-workload.clients * served.replicas // replicas)
        )
        if workload.design_rate and not workload.requests:
            rate = workload.design_rate / max(load, 1)
        else:
            rate = served.requests_per_s * cells
        tokens = rate * served.mean_reply
        # Short of saturation, an open loop delivers what is asked of it, whatever the error in step times.
        low, high = (min(1, ratio / load) * max(load, 1) if load else ratio for ratio in error.throughput)
        steps = typical_steps(totals, workload, self.deployment.microbatches * self.memory.ranks)
        always_busy = served.clients and not workload.think_time
        decodes = min(
            -(-(served.clients or 0) // served.replicas) if always_busy else steps.batch, self.most_running(workload)
        )
        decode_seconds = self.times.seconds(decodes, steps.context, ())
        pool, limit = self.trials.server.pool.capacity, limiting_resource(totals, steps, self.times)
        return Forecast(
            ttft_ms=served.latency("ttft_ms", error.ttft),
            tpot_ms=served.latency("tpot_ms", error.tpot),
            queue_ms=served.latency("queue_ms", error.ttft),
            latency_ms=served.latency("latency_ms", self.reply_error(workload, replicas)),
            output_tok_s=Throughput(tokens, tokens * low, tokens * high),
            requests_per_s=rate,
            decode_step_ms=1e3 * decode_seconds,
            decode_tok_s=cells * served.replicas * decodes / decode_seconds,
            mean_batch=totals.batch_integral / totals.busy_seconds,
            mean_context=steps.context,
            pool_use=totals.pool_integral / totals.busy_seconds / pool,
            peak_pool_use=totals.peak_pool / pool,
            preemptions_per_request=totals.preemptions * served.mean_reply / totals.output_tokens,
            cache_hit_share=served.cache_hit_share,
            overloaded=load >= 1,
            limit="KV pool" if limit == "sequence limit" and self.memory_limits_sequences else limit,
            joules_per_token=joules_per_token(totals, steps, self.times),
        )

    def is_too_slow(self, targets: Targets, workload: Workload, rate: float = 0) -> bool:
        """By arithmetic alone: a token takes a step, at the batch that `rate` builds up, between the prompts."""
        if not targets.tpot_ms or workload.trace or workload.cancellations or workload.replies.shortest < 2:
            return False
        share, with_a_prompt = self._prefill_load(workload, rate)
        seconds, most = 0.0, self.most_running(workload) // 2
        for _ in range(_ROUNDS_OF_LITTLES_LAW):
            step = self.times.seconds(max(1, min(int(rate * workload.mean_output * seconds), most)), 1, ())
            seconds = _SURELY * min(step / max(1 - share, 1e-9), max(step, with_a_prompt))
        return seconds * 1e3 > targets.tpot_ms

    def is_swamped(self, workload: Workload, rate: float) -> bool:
        """By arithmetic alone: the prompts that come at `rate` would take all its time, even in the fullest steps."""
        return self._prefill_load(workload, rate)[0] > 1

    def _prefill_load(self, workload: Workload, rate: float) -> tuple[float, float]:
        """The least share of its time that prompts can take, and the seconds of a step that holds one."""
        if workload.trace or workload.reusable_share or workload.longest > self.deployment.max_model_len:
            return 0, 0
        if self.deployment.role == "decode":
            return 0, 0
        prompt, budget = round(workload.mean_input), self.memory.max_num_batched_tokens
        count = max(1, min(budget // prompt, self.memory.max_num_seqs))
        seconds = self.times.pass_seconds(Batch(chunks=(Chunk(prompt, count=count),)))
        one = self.times.pass_seconds(Batch(chunks=(Chunk(min(prompt, budget)),)))
        return _SURELY * rate * seconds / (count + 1) / self.parallelism.pp / self.memory.ranks, one

    def _server(self) -> Server:
        memory, deployment = self.memory, self.deployment
        block, paging = memory.block_size, memory.paging

        @cache
        def prefix_bytes(blocks: int) -> int:
            """A recurrent layer can only go on from a saved state."""
            return paging.prefix_bytes(blocks * block) + (paging.state_bytes if blocks else 0)

        @cache
        def sequence_bytes(blocks: int, found: int) -> int:
            return paging.sequence_bytes(blocks * block, found * block) + prefix_bytes(found)

        def passing_bytes(blocks: int) -> int:
            return paging.passing_bytes(blocks, -(-memory.max_num_batched_tokens // block))

        host_bytes = round(deployment.setup.kv_offload * GIB / self.gpus * memory.ranks)
        pool = PoolShape(
            capacity=memory.ranks * memory.kv_pool_bytes,
            block_size=block,
            sequence_bytes=sequence_bytes,
            prefix_bytes=prefix_bytes,
            passing_bytes=None if deployment.engine.sheet.window_share else cache(passing_bytes),
            host_capacity=host_bytes,
            host_rate=HOST_TRANSFER.bytes / self.calibration.seconds(HOST_TRANSFER) if host_bytes else math.inf,
        )
        return Server(
            step_time=self.times.seconds,
            pool=pool,
            max_sequences=memory.ranks * memory.max_num_seqs,
            max_tokens=memory.max_num_batched_tokens,
            policy=deployment.engine.sheet.policy,
            microbatches=deployment.microbatches,
            ranks=memory.ranks,
            receives_caches=deployment.role == "decode",
            intake_seconds=self.overheads.request_ms / 1e3 / memory.ranks * (deployment.role != "decode"),
            compile_seconds=self.compile_seconds,
            delay_seconds=(self.overheads.handover_ms if deployment.role == "decode" else self.overheads.delay_ms)
            / 1e3,
        )
