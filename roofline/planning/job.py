"""A question for the planner. `OPTIONS` gathers every option of its parts, for the commands and for `Job.of`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from ...catalog.errors import InputError, did_you_mean
from ...catalog.models.quantization import precisions
from ..engines.setup import MAX_GPUS, Setup, usual_engine
from ..options import Amount, Choice, Count, Flag, Options, Text, options_of
from ..parallel.parallelism import GPUS_PER_HOST
from ..simulation.router import RouterName
from ..workload.files import LogFormat, TrafficFiles
from ..workload.targets import Targets
from ..workload.workload import Workload
from .spellings import EngineSpellings

Objective = Literal["gpus", "cost"]

MAX_REPLICAS = 100_000
MAX_PRICE = 1_000_000


def _precisions(text: str) -> tuple[str, ...]:
    known = {name: name for name in precisions()}
    try:
        return tuple(dict.fromkeys(known[name.strip().casefold()] for name in text.split(",")))
    except KeyError as error:
        raise ValueError(f"it takes a list from {', '.join(known)}, not {error}.") from None


def _prices(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(price.strip(" $€£")) for price in text.split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or a list such as 2.50,0.90.") from None


class Sizing(Options, frozen=True, kw_only=True):
    # The design rate, as a share of the most at which the fleet still meets its targets.
    utilisation: Annotated[
        float,
        Amount(
            "--utilisation", "--utilization", help="Share of capacity to plan on; 0.7 by default.", least=0.01, most=1
        ),
    ] = 0.7
    spare: Annotated[int, Count("--spare", help="Replicas to add as spares.", least=0, most=MAX_REPLICAS)] = 0
    replicas: Annotated[
        int | None, Count("--replicas", help="Judge a fleet of this size instead.", most=MAX_REPLICAS)
    ] = None
    router: Annotated[
        RouterName,
        Choice(
            "--router",
            among=get_args(RouterName),
            spellings={name.replace("-", "_"): name for name in get_args(RouterName)} | {"cache_aware": "prefix"},
            help="How requests are dealt to replicas; least-busy by default.",
        ),
    ] = "least-busy"
    gpus_per_node: Annotated[
        int, Count("--gpus-per-node", help="GPUs in one machine; 8 by default.", most=MAX_GPUS)
    ] = GPUS_PER_HOST
    precisions: Annotated[
        tuple[str, ...],
        Text(
            "--precisions",
            metavar="LIST",
            parse=_precisions,
            help="Weight precisions to search, such as bf16,fp8,int4.",
        ),
    ] = ()
    objective: Annotated[
        Objective | None,
        Choice("--objective", among=get_args(Objective), help="What to minimise; cost if there are prices."),
    ] = None


class Split(Options, frozen=True, kw_only=True):
    """Workers of their own for prefill. The set-up and the count of replicas then describe the decode workers."""

    disaggregate: Annotated[
        bool, Flag("--disaggregate", help="Search for prefill and decode workers, and compare with the ordinary fleet.")
    ] = False
    prefill_replicas: Annotated[
        int | None, Count("--prefill-replicas", help="Workers that only read prompts.", most=MAX_REPLICAS)
    ] = None
    prefill_tp: Annotated[int | None, Count("--prefill-tp", help="Their --tp.", most=MAX_GPUS)] = None
    prefill_dp_attention: Annotated[
        int | None, Count("--prefill-dp-attention", help="Their --dp-attention.", most=MAX_GPUS)
    ] = None
    prefill_gpu: Annotated[str | None, Text("--prefill-gpu", metavar="GPU", help="Their card, if not the same.")] = None

    @property
    def is_asked(self) -> bool:
        return self != Split()


class Prices(Options, frozen=True, kw_only=True):
    """In any one currency."""

    gpu_hour: Annotated[
        float | Sequence[float] | None,
        Text(
            "--price", metavar="PRICE", parse=_prices, help="Of a GPU-hour; with several cards, a list in their order."
        ),
    ] = None
    prefill_gpu_hour: Annotated[
        float | None, Amount("--prefill-price", help="Of an hour on the --prefill-gpu.", least=1e-6, most=MAX_PRICE)
    ] = None
    api_input: Annotated[
        float, Amount("--api-input-price", help="An API's, for a million input tokens.", most=MAX_PRICE)
    ] = 0.0
    api_output: Annotated[
        float, Amount("--api-price", help="An API's, for a million output tokens.", most=MAX_PRICE)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < price <= MAX_PRICE for price in self._hourly):
            raise InputError(f"The price of a GPU-hour must be above 0, and at most {MAX_PRICE:,}.")
        if (self.api_input or self.api_output) and not self._hourly:
            raise InputError("To compare with an API, give the price of a GPU-hour too: --price.")

    @property
    def _hourly(self) -> tuple[float, ...]:
        if isinstance(self.gpu_hour, Sequence):
            return tuple(self.gpu_hour)
        return () if self.gpu_hour is None else (self.gpu_hour,)

    def for_cards(self, cards: int) -> tuple[float | None, ...]:
        if self._hourly and len(self._hourly) != cards:
            raise InputError(f"Give one price for each card, with a decimal point: {cards}, not {len(self._hourly)}.")
        return self._hourly or (None,) * cards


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
        bool, Flag("--optimize", "--optimise", help="Also search the KV dtype and the limits of a step.")
    ] = False

    @classmethod
    def of(cls, model: str, **options: Any) -> Self:
        """From flat options, named as the fields of its parts are. None stands for the default."""
        for name in options.keys() - OPTIONS.keys():
            raise InputError(f"There is no option {name!r}.{did_you_mean(name, OPTIONS)}")

        precision = options.get("weights") or next(iter(options.get("precisions") or ()), None)
        options["engine"] = options.get("engine") or usual_engine(model, precision)
        options = EngineSpellings(**{name: options.get(name) for name in options_of(EngineSpellings)}).applied(
            model, options
        )

        def given(part: type[Options]) -> dict[str, Any]:
            return {name: options[name] for name in options_of(part) if options.get(name) is not None}

        scenarios = TrafficFiles(**given(TrafficFiles)).scenarios(given(Workload), LogFormat(**given(LogFormat)))
        return cls(model, scenarios, **{name: part(**given(part)) for name, part in _PARTS.items()}, **given(Job))

    @property
    def precisions(self) -> tuple[str | None, ...]:
        return self.sizing.precisions or (self.setup.weights,)

    @property
    def searches(self) -> bool:
        """Whether layouts and counts are tried, rather than the smallest that fits."""
        return (self.has_goal or self.optimize) and not self.sizing.replicas

    @property
    def has_goal(self) -> bool:
        """With a rate or a target, every fleet that holds does the same job. Without, a faster one does more."""
        return bool(self.targets.limits) or any(workload.design_rate for workload in self.scenarios)


_PARTS: dict[str, Any] = {"setup": Setup, "targets": Targets, "sizing": Sizing, "prices": Prices, "split": Split}
OPTIONS = {
    name: option
    for part in (Job, Setup, Workload, TrafficFiles, LogFormat, Targets, Sizing, Split, Prices, EngineSpellings)
    for name, option in options_of(part).items()
}
