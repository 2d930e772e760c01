"""The planner's answer. `plan --json` prints it as it stands."""

import math
from typing import Literal

import msgspec

from ..engines.memory_budget import Memory
from ..engines.setup import Deployment
from ..frames import Record, Rows
from ..workload.metrics import METRIC_NAMES, Latency, Throughput
from ..workload.observed import Observed
from ..workload.slo import Targets
from .cost import Cost

Limit = Literal[
    "memory bandwidth", "compute", "interconnect", "host", "API server", "KV pool", "sequence limit", "prefill workers"
]


class Forecast(Record, frozen=True, kw_only=True):
    """One workload on one fleet. Throughput is the whole fleet's; batch and pool are one replica's, while busy."""

    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency  # over tokens, so it shows the pauses that TPOT averages away
    queue_ms: Latency
    latency_ms: Latency
    output_tok_s: Throughput
    requests_per_s: float
    decode_step_ms: float  # with no prompt sharing the step, at the usual batch and context
    decode_tok_s: float  # what the fleet would give if it ran only such steps
    mean_batch: float
    mean_context: float
    pool_use: float
    peak_pool_use: float
    preemptions_per_request: float
    cache_hit_share: float  # of prompt tokens, found in a cache
    overloaded: bool  # requests come faster than they are served, so latency grows without end
    limit: Limit
    joules_per_token: float | None  # the GPUs' while busy, for each output token

    def as_ceiling_of(self, real: "Forecast") -> "Forecast":
        """This forecast, with no latency above the real one's. Slower steps can space requests out and cut a tail."""
        kept = {name: getattr(self, name).at_most(getattr(real, name)) for name in METRIC_NAMES}
        return msgspec.structs.replace(self, **kept)


class Outage(msgspec.Struct, frozen=True, kw_only=True):
    """How the remaining replicas fare at the peak rate, in the scenario that suffers most."""

    lost: str
    replicas_left: int
    holds: bool
    utilisation: float | None = None
    problems: tuple[str, ...] = ()


class TimingSource(msgspec.Struct, frozen=True):
    """Where the timings came from."""

    source: str  # probed, published, borrowed or spec
    description: str
    engine_overheads: str
    fit: str | None = None  # the name of the stored fit that those come from


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """The card, the precision and the parallelism of one replica."""

    gpu: str
    gpu_name: str
    tp: int
    pp: int
    expert_parallel: bool
    weights: str
    dp_attention: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp_attention

    @classmethod
    def of(cls, deployment: Deployment) -> "Layout":
        card, parallelism = deployment.gpu, msgspec.structs.asdict(deployment.parallelism)
        return cls(gpu=card.id, gpu_name=card.name, weights=deployment.model.precision, **parallelism)


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """A scenario as it was simulated: on the whole fleet, with its peak, growth and retries."""

    name: str
    input_len: int
    output_len: int
    concurrency: int | None
    rate: float | None
    requests: int | None


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    load: Load
    forecast: Forecast
    utilisation: float | None
    problems: list[str]


class FleetOption(msgspec.Struct, frozen=True, kw_only=True):
    """A fleet that would do. `replicas` and `gpus` include the spares, and `gpus` any prefill workers."""

    layout: Layout
    source: str
    replicas: int
    spare: int
    gpus: int
    cost_per_hour: float | None
    replica_capacity: float | None  # requests a second that saturate one replica; None in a closed loop
    utilisation: float | None  # of the replicas that are not spares
    ttft_ms: Latency
    tpot_ms: Latency
    room: float | None = None  # with a sweep: the traffic that it would be enough for, over the traffic given


class Saving(msgspec.Struct, frozen=True):
    """A change of the set-up, and the GPUs that the same layout would then need, by one sample of traffic."""

    change: str
    gpus: int
    affects_quality: bool


class Fleet(FleetOption, frozen=True, kw_only=True):
    nodes: int
    router: str
    minimum_gpus: int | None  # on any layout of this card, with no headroom and no spares; None if the size was given
    sized_by: str | None  # what one replica fewer would fail: a target's name, "capacity" or "conversations"
    is_close: bool  # this count or one fewer is within the simulation's noise of a target
    own_error: float  # the ratio by which this card's speed may be off while another card's is not
    sized_for_rate: float | None  # the design rate over the planned utilisation, at which the targets still hold
    outages: list[Outage]
    runners_up: list[FleetOption]
    # With ranges: if steps are as fast, or as slow, as they may be. No high means that a target would be out of reach.
    gpus_low: int | None = None
    gpus_high: int | None = None
    savings: list[Saving] = []  # the most first
    # For a fleet that was given with targets and no load. The plan is then for this rate.
    max_rate: float | None = None
    max_rate_low: float | None = None  # with ranges
    max_rate_high: float | None = None
    max_users: int | None = None  # who would send that rate, if each waited for a reply and then for `think_time`
    think_time: float = 0.0


class LoadPoint(msgspec.Struct, frozen=True, kw_only=True):
    ttft_ms: Latency
    tpot_ms: Latency
    output_tok_s: Throughput
    limit: str


class SweepPoint(LoadPoint, frozen=True, kw_only=True):
    """A steady closed loop, on one replica or on the whole of a disaggregated fleet."""

    concurrency: int
    replicas: int = 1


class RatePoint(LoadPoint, frozen=True, kw_only=True):
    rate: float  # on the whole fleet


class Instructions(msgspec.Struct, frozen=True):
    command: str  # for one replica
    benchmark_tool: str  # the words with which every benchmark begins
    benchmarks: dict[str, str]  # by what each checks
    advice: list[str]
    prefill_command: str | None = None  # for one prefill worker; `command` is then a decode worker's
    files: dict[str, str] = {}  # that the commands read, by name


class SpeculationSummary(msgspec.Struct, frozen=True, kw_only=True):
    method: str
    draft_tokens: int
    acceptance_length: float
    is_assumed: bool
    drafter_bytes: int  # on each GPU
    speed_up: float  # of replies, at the plan's batch
    stops_paying_at: int | None  # requests running on a replica; None if it pays for thousands


class PrefillWorkers(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    source: str
    replicas: int
    gpus: int
    memory: Memory
    utilisation: float
    transfer_ms: float  # of a mean prompt's cache
    network_gbps: float


class ColocatedBaseline(msgspec.Struct, frozen=True, kw_only=True):
    """A disaggregated fleet against the best colocated one, if there is any."""

    ordinary: FleetOption | None
    split_wins: bool  # on cost, or else on GPUs: in all, or for each token if there is no goal


class FrontierPoint(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    kv_dtype: str
    users: int  # on one replica
    tok_s_per_user: float
    tok_s_per_gpu: float


class Optimized(msgspec.Struct, frozen=True, kw_only=True):
    settings: dict[str, int | str]  # that were chosen over the defaults
    affects_quality: list[str]
    is_complete: bool  # whether every setting was tried
    frontier: list[FrontierPoint]  # from the fastest for a user to the most for a GPU


class BatchRun(msgspec.Struct, frozen=True, kw_only=True):
    requests: int
    deadline_hours: float | None
    hours: float  # from the first request to the last reply, with the servers already up
    hours_low: float
    hours_high: float
    output_tok_s: float  # over the whole job; the plan's own is at full throughput
    gpu_hours: float
    cost: float | None
    api_cost: float | None


class Routed(msgspec.Struct, frozen=True, kw_only=True):
    """One route's requests, at the usual load."""

    name: str
    model: str | None  # None for the API
    share: float  # of requests
    input_len: int
    output_len: int
    layout: Layout | None = None
    source: str | None = None
    replicas: int = 0
    gpus: int = 0
    cost_per_hour: float | None = None
    dearest_per_hour: float | None = None  # the API's bill in the scenario that sends it most
    ttft_ms: Latency | None = None
    tpot_ms: Latency | None = None
    command: str | None = None
    problems: list[str] = []


class Mixed(msgspec.Struct, frozen=True, kw_only=True):
    """The routes, set against one model for all requests. That model's figures are None if it cannot serve them."""

    routes: list[Routed]
    gpus: int
    cost_per_hour: float | None  # the API's bill included
    single_gpus: int | None
    single_cost_per_hour: float | None
    mix_wins: bool


class MeasuredServer(msgspec.Struct, frozen=True, kw_only=True):
    """The server that --metrics came from, and the forecast of one replica under its load."""

    observed: Observed
    forecast: Forecast | None


class Plan(Forecast, frozen=True, kw_only=True):
    """The answer to a Job. Its latency and throughput are for `load`, the scenario that needs the most replicas."""

    model: str
    estimated: bool
    engine: str
    engine_version: str
    layout: Layout
    calibration: TimingSource
    load: Load
    targets: Targets
    max_model_len: int
    memory: Memory
    requests_that_fit: int  # in one replica's pool, at the mean lengths
    requests_that_fit_at_max_len: int
    ceiling: Forecast  # the same load at datasheet peaks, with no engine overhead
    scenarios: list[Scenario]
    fleet: Fleet
    cost: Cost | None
    sweep: list[SweepPoint]
    launch: Instructions
    problems: list[str]  # only a fleet of a given size can have any
    notes: list[str]  # what was assumed
    warnings: list[str]
    speculation: SpeculationSummary | None = None
    # Beside prefill workers, `layout`, `memory` and `fleet.replicas` are the decode workers'.
    prefill: PrefillWorkers | None = None
    versus: ColocatedBaseline | None = None
    optimized: Optimized | None = None
    rate_sweep: list[RatePoint] = msgspec.field(default_factory=Rows)
    batch: BatchRun | None = None
    mixed: Mixed | None = None
    measured: MeasuredServer | None = None

    def hardware(self, card: str | None = None) -> str:
        """The fleet in words, such as `8 × L40S + 2 × H100 SXM`. `card` replaces the name of the first card."""
        prefill = self.prefill if self.prefill and self.prefill.layout.gpu != self.layout.gpu else None
        own = f"{self.fleet.gpus - (prefill.gpus if prefill else 0):,} × {card or self.layout.gpu_name}"
        return f"{own} + {prefill.gpus:,} × {prefill.layout.gpu_name}" if prefill else own

    @property
    def decode_batch(self) -> int:
        """The sequences in one pass. Each stage or rank has its own share of those running."""
        return math.ceil(max(1, round(self.mean_batch)) / self.layout.pp / self.layout.dp_attention)
