"""One model and workload on each of several cards, and which of them serves it best."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.gpus import Gpu
from ...catalog.models import load_model
from ..api import Batch, Calibration, Chunk, Plan, Prices, Setup, Sizing, Stepper, Targets, Workload
from ..cards.card import Card
from ..engines.budget import Deployment
from ..step.stepper import Cost
from .cost import Cost as FleetCost
from .layouts import layouts_to_search
from .planner import Planner

_MOST_STAGES = 8


@dataclass(frozen=True)
class Contender:
    card: Card
    count: int | None = None  # exactly so many; otherwise as many as the work needs
    price: float | None = None  # of an hour on one


@dataclass(frozen=True)
class Outcome:
    contender: Contender
    plan: Plan | None
    problems: Sequence[str]  # why there is no plan, or why it does not hold
    fits_on: int | None = None  # the fewest GPUs that hold the model and its longest request

    @property
    def fits(self) -> bool:
        return bool(self.plan or (self.fits_on and self.fits_on <= (self.contender.count or math.inf)))

    @property
    def name(self) -> str:
        gpus = self.plan.fleet.gpus if self.plan else self.contender.count
        return f"{gpus:,} × {self.contender.card.name}" if gpus else self.contender.card.name


@dataclass(frozen=True)
class Job:
    model: str
    scenarios: Sequence[Workload] = (Workload(),)
    setup: Setup = field(default_factory=Setup)
    targets: Targets = field(default_factory=Targets)
    sizing: Sizing = field(default_factory=Sizing)

    def run_on(self, contender: Contender, sweep: bool = False) -> Outcome:
        calibration = contender.card.calibration
        if calibration is None:
            return Outcome(contender, None, ["Its profile is too thin to plan from. Probe it without --only."])
        fits_on = self._fewest_gpus(calibration.gpu)
        try:
            setup, sizing = self._best_split(calibration, contender) if contender.count else (self.setup, self.sizing)
            plan = self._plan(calibration, contender.price, setup, sizing, sweep)
        except InfeasibleError as refusal:
            return Outcome(contender, None, [str(refusal)], fits_on)
        return Outcome(contender, plan, plan.problems, fits_on)

    def ranked(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Those that hold, the best first: the cheapest where there are prices, or else the one with fewest GPUs."""

        def merit(outcome: Outcome) -> tuple[float, ...]:
            assert outcome.plan
            cost, gpus, wait = outcome.plan.cost, outcome.plan.fleet.gpus, outcome.plan.latency_ms.mean
            bill = round(self.bill(cost), 9) if cost else 0
            return (gpus, bill, wait) if self.sizing.objective == "gpus" else (bill, gpus, wait)

        return sorted((outcome for outcome in outcomes if not outcome.problems), key=merit)

    def bill(self, cost: FleetCost) -> float:
        return cost.per_hour if self.has_goal else cost.per_million_output_tokens

    @property
    def has_goal(self) -> bool:
        """With a rate or a target, every fleet that holds does the same job. Without, a faster one does more."""
        return bool(self.targets.limits) or any(workload.design_rate for workload in self.scenarios)

    def steps(self, plan: Plan, calibration: Calibration) -> dict[str, list[Cost]]:
        """The plan's usual decode step and the prefill of its mean prompt, operation by operation."""
        layout = plan.layout
        searched = next((dtype for dtype in self.sizing.precisions if dtype == layout.weights), None)
        model = load_model(self.model, searched or self.setup.weights)
        stepper = Stepper(model, calibration, layout.tp, layout.pp, layout.expert_parallel, plan.memory.kv_dtype)
        decode = Batch(decode_batch(plan), round(plan.mean_context) or plan.load.input_len)
        prefill = Batch(chunks=(Chunk(plan.load.input_len),))
        return {"decode": stepper.breakdown(decode), "prefill": stepper.breakdown(prefill)}

    def _fewest_gpus(self, gpu: Gpu) -> int | None:
        longest = max(workload.longest for workload in self.scenarios)
        models = [load_model(self.model, weights) for weights in self.sizing.precisions or (self.setup.weights,)]
        layouts: list[Deployment] = []
        for model in models:
            with suppress(InfeasibleError):
                layouts += layouts_to_search(
                    self.setup.deploy(model, gpu, longest), self.setup, self.sizing.gpus_per_node
                )
        return min((layout.tp * layout.pp for layout in layouts), default=None)

    def _plan(self, card: Calibration, price: float | None, setup: Setup, sizing: Sizing, sweep: bool = False) -> Plan:
        planner = Planner(self.model, self.scenarios, setup, self.targets, sizing, Prices(gpu_hour=price))
        return planner.plan([card], sweep)

    def _best_split(self, card: Calibration, contender: Contender) -> tuple[Setup, Sizing]:
        """Of the ways to use all the cards, the one that holds and replies soonest."""
        merits, refusals, mistakes = {}, [], []
        for split in self._splits(card, contender.count or 1):
            try:
                plan = self._plan(card, contender.price, *split)
                merits[split] = len(plan.problems), plan.latency_ms.mean
            except InfeasibleError as refusal:
                refusals.append(refusal)
            except InputError as mistake:  # a TP that the model does not allow, unless every split says the same
                mistakes.append(mistake)
        if merits:
            return min(merits, key=merits.__getitem__)
        unusable = InputError(
            f"{contender.count} × {contender.card.name} cannot be split as --tp, --pp and --spare ask."
        )
        raise (refusals[-1:] or mistakes or [unusable])[0]

    def _splits(self, card: Calibration, count: int) -> Iterator[tuple[Setup, Sizing]]:
        """The smallest replicas first."""
        sizes = [size for size in range(1, count + 1) if count % size == 0] if card.gpu.compute_capability else [1]
        for size in sizes:
            for tp in (tp for tp in sizes if size % tp == 0):
                pp, replicas = size // tp, count // size - self.sizing.spare
                allowed = tp == self.setup.tp if self.setup.tp else tp <= self.sizing.gpus_per_node
                if allowed and replicas > 0 and (pp == self.setup.pp if self.setup.pp else pp <= _MOST_STAGES):
                    yield replace(self.setup, tp=tp, pp=pp), replace(self.sizing, replicas=replicas)


def decode_batch(plan: Plan) -> int:
    """The sequences in one pass. Under PP each stage has its own share of those running."""
    return math.ceil(max(1, round(plan.mean_batch)) / plan.layout.pp)
