"""A question for the planner. `OPTIONS` gathers every option of its parts, for the commands and for `Job.of`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from msgspec.structs import asdict, replace

from ...catalog.errors import InputError
from ...catalog.models.quantization import precisions
from ..arguments import FilePath
from ..calibration import Calibration
from ..engines.setup import MAX_GPUS, Setup, usual_engine
from ..options import Amount, Choice, Count, Flag, Options, Seconds, Text, options_of, typed
from ..parallel.parallelism import GPUS_PER_HOST
from ..simulation.router import RouterName
from ..traces.log_options import LogFormat
from ..traces.options import TrafficFiles
from ..workload.routes import Route
from ..workload.slo import Targets
from ..workload.workload import Workload
from .engine_flags import EngineFlags
from .prices import Prices
from .serve_command import with_serve_command

Objective = Literal["gpus", "cost"]

MAX_REPLICAS = 100_000


_ROUTERS = {name.replace("-", "_"): name for name in get_args(RouterName)} | {"cache_aware": "prefix"}
_ROUTER_HELP = "How requests are dealt to replicas. By default, the router that suits the traffic."


def _precisions(text: str) -> tuple[str, ...]:
    precision = Choice(among=precisions(), help="")
    return tuple(dict.fromkeys(str(precision.parse(name)) for name in text.split(",")))


class Sizing(Options, frozen=True, kw_only=True):
    # The design rate, as a share of the most at which the fleet still meets its targets.
    utilisation: Annotated[
        float,
        Amount("--utilisation", "--utilization", help="Share of capacity; 0.7 by default.", least=0.01, most=1),
    ] = 0.7
    spare: Annotated[int, Count("--spare", help="Replicas to add as spares.", least=0, most=MAX_REPLICAS)] = 0
    spare_nodes: Annotated[
        int,
        Count("--spare-nodes", help="Whole nodes to add as spares, so that so many can be lost.", least=0, most=1000),
    ] = 0
    replicas: Annotated[int | None, Count("--replicas", help="Forecast a fleet this size.", most=MAX_REPLICAS)] = None
    router: Annotated[
        RouterName | None,
        Choice("--router", among=get_args(RouterName), spellings=_ROUTERS, help=_ROUTER_HELP),
    ] = None
    gpus_per_node: Annotated[
        int, Count("--gpus-per-node", help="GPUs in one machine; 8 by default.", most=MAX_GPUS)
    ] = GPUS_PER_HOST
    precisions: Annotated[
        tuple[str, ...], Text("--precisions", metavar="LIST", parse=_precisions, help="Weights to try, as in bf16,fp8.")
    ] = ()
    objective: Annotated[
        Objective | None, Choice("--objective", among=get_args(Objective), help="What to minimise; cost if priced.")
    ] = None
    max_rejected: Annotated[
        float, Amount("--max-rejected", help="Share of requests that may be too long for the context.", most=0.5)
    ] = 0.0

    def ordered(self, cost: float, gpus: float) -> tuple[float, float]:
        """A fleet's cost and its GPUs, with the one that is to be minimised first."""
        return (gpus, cost) if self.objective == "gpus" else (cost, gpus)


class Split(Options, frozen=True, kw_only=True):
    """The options of disaggregation. With them, the set-up and the number of replicas describe the decode workers."""

    disaggregate: Annotated[
        bool, Flag("--disaggregate", help="Search for prefill and decode workers, and compare with a colocated fleet.")
    ] = False
    prefill_replicas: Annotated[
        int | None, Count("--prefill-replicas", help="Workers that only prefill.", most=MAX_REPLICAS)
    ] = None
    prefill_tp: Annotated[int | None, Count("--prefill-tp", help="The prefill workers' --tp.", most=MAX_GPUS)] = None
    prefill_dp_attention: Annotated[
        int | None, Count("--prefill-dp-attention", help="The prefill workers' --dp-attention.", most=MAX_GPUS)
    ] = None
    prefill_gpu: Annotated[str | None, Text("--prefill-gpu", metavar="GPU", help="The prefill workers' card.")] = None

    @property
    def is_asked(self) -> bool:
        return self != Split()


class BatchJob(Options, frozen=True, kw_only=True):
    batch_requests: Annotated[
        int | None, Count("--batch-requests", help="Plan a batch job of this many requests.", most=10**12)
    ] = None
    deadline: Annotated[
        float | None,
        Seconds("--deadline", help="The batch job's time limit, such as 8h.", days=365, needs_unit=True),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deadline and not self.batch_requests:
            raise InputError("--deadline is for a batch job: add --batch-requests.")


class Job(Options, frozen=True):
    model: str
    scenarios: Sequence[Workload] = (Workload(),)
    setup: Setup = Setup()
    targets: Targets = Targets()
    sizing: Sizing = Sizing()
    prices: Prices = Prices()
    spec: Annotated[bool, Flag("--spec", help="Use datasheet peaks: a ceiling, not a forecast.")] = False
    sweep: Annotated[bool, Flag("--sweep", help="Add latency against throughput as concurrency rises.")] = False
    split: Split = Split()
    optimize: Annotated[
        bool, Flag("--optimize", "--optimise", help="Also search --kv-dtype and the scheduler's limits.")
    ] = False
    ranges: Annotated[bool, Flag("--ranges", help="Also size the fleet at each end of its error range.")] = False
    batch: BatchJob = BatchJob()
    routes: Sequence[Route] = ()
    exact_gpus: int | None = None  # that the fleet must use, in whichever layout does best
    ignored_flags: tuple[str, ...] = ()  # of the user's own command

    @classmethod
    def of(cls, model: FilePath | None = None, **options: Any) -> Self:
        """A job from flat options, each named after its field or its flag. None stands for the default."""
        model, options, ignored = with_serve_command(None if model is None else str(model), typed(options, OPTIONS))
        if model is None:
            raise InputError("No model is named. Give MODEL, or a --serve-command that names one.")
        precision = options.get("weights") or next(iter(options.get("precisions") or ()), None)
        options["engine"] = options.get("engine") or usual_engine(model, precision)
        options = EngineFlags(**{name: options.get(name) for name in options_of(EngineFlags)}).applied(model, options)

        def given(part: type[Options]) -> dict[str, Any]:
            return {name: options[name] for name in options_of(part) if options.get(name) is not None}

        files, parts = TrafficFiles(**given(TrafficFiles)), {name: part(**given(part)) for name, part in _PARTS.items()}
        has_log = options.get("trace") or files.workload
        # A batch job takes only the lengths of a log, as one client would.
        untimed = {"concurrency": 1} if parts["batch"].batch_requests and has_log and not options.get("rate") else {}
        scenarios = files.scenarios(untimed | given(Workload), LogFormat(**given(LogFormat)))
        return cls(model, scenarios, **parts, **given(Job), routes=files.routes(), ignored_flags=tuple(ignored))

    def with_setup(self, **changes: object) -> Self:
        return replace(self, setup=replace(self.setup, **changes))

    def with_sizing(self, **changes: object) -> Self:
        return replace(self, sizing=replace(self.sizing, **changes))

    def with_traffic_scaled(self, factor: float, **changes: object) -> Self:
        """The job with every open loop's rate multiplied by `factor`."""
        scenarios = [each.scaled(factor) if each.design_rate else each for each in self.scenarios]
        return replace(self, scenarios=scenarios, **changes)

    def node_size(self, card: Calibration) -> int:
        return min(self.sizing.gpus_per_node, card.gpu.per_host or MAX_GPUS)

    def spare_replicas(self, card: Calibration, gpus_each: int) -> int:
        return self.sizing.spare + self.sizing.spare_nodes * max(1, self.node_size(card) // gpus_each)

    def at_rate(self, rate: float) -> Self:
        return replace(
            self,
            scenarios=[
                replace(each, rate=rate, think_time=each.has_chats * each.think_time) for each in self.scenarios
            ],
        )

    @property
    def asks_capacity(self) -> bool:
        """Whether it has a fleet and targets but no load, so that the highest rate is what is to be found."""
        has_load = any(
            each.design_rate or each.concurrency or each.conversations or each.requests for each in self.scenarios
        )
        return bool(self.has_fixed_size and self.targets.limits and not (has_load or self.batch.batch_requests))

    @property
    def mean_length(self) -> int:
        return max(each.mean_length for each in self.scenarios)

    @property
    def longest(self) -> int:
        return max(each.longest for each in self.scenarios)

    @property
    def has_ranges(self) -> bool:
        return self.ranges or self.sweep or self.prices.has_gpus

    @property
    def router(self) -> RouterName:
        """The given router, or else the first to try. Only `prefix` sends a chat back to its history."""
        return self.sizing.router or ("prefix" if any(each.has_chats for each in self.scenarios) else "least-busy")

    @property
    def precisions(self) -> tuple[str | None, ...]:
        return self.sizing.precisions or (self.setup.weights,)

    @property
    def has_fixed_size(self) -> bool:
        return bool(self.sizing.replicas or self.exact_gpus)

    @property
    def headroom(self) -> float:
        """The multiple of its peak rate that a fleet must carry. One of a given size is judged at that rate itself."""
        return 1.0 if self.has_fixed_size else 1 / self.sizing.utilisation

    @property
    def most_in_flight(self) -> int | None:
        """A bound on the requests under way at once. None if the plan also runs its servers at loads yet unknown."""
        has_spikes = any(each.trace and each.design_rate for each in self.scenarios)
        if has_spikes or self.asks_capacity or self.batch.batch_requests or self.prices.has_api or self.sweep:
            return None
        return max(each.most_in_flight(self.headroom) for each in self.scenarios)

    @property
    def searches(self) -> bool:
        """Whether the number of replicas is to be found."""
        return (self.has_goal or self.optimize) and not self.has_fixed_size

    @property
    def has_rate(self) -> bool:
        return any(each.design_rate for each in self.scenarios)

    @property
    def has_goal(self) -> bool:
        """Whether every fleet that holds does the same job. With no rate or target, a faster one does more."""
        return bool(self.targets.limits or self.has_rate or self.batch.batch_requests)


# The fields of a Job that are groups of options, such as `setup`, with their types.
_PARTS: dict[str, Any] = {name: type(part) for name, part in asdict(Job("")).items() if isinstance(part, Options)}
_IN_HELP_ORDER = Job, Setup, Workload, TrafficFiles, LogFormat, Targets, Sizing, Split, BatchJob, Prices, EngineFlags
OPTIONS = {name: option for part in _IN_HELP_ORDER for name, option in options_of(part).items()}
