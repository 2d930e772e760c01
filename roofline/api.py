"""roofcast from Python. docs/api.md has examples."""

from collections.abc import Sequence

from ..catalog.errors import InfeasibleError, InputError, RoofcastError
from ..catalog.models import load_model
from .calibration import Calibration, calibrate
from .planning.answer import Plan
from .planning.goals import Prices, Sizing, Targets
from .planning.planner import Planner
from .planning.setup import Setup
from .step.stepper import Batch, Chunk, Stepper
from .workload.scenarios import read_scenarios
from .workload.trace_file import read_trace
from .workload.workload import Workload

__all__ = [
    "Batch",
    "Calibration",
    "Chunk",
    "InfeasibleError",
    "InputError",
    "Plan",
    "Prices",
    "RoofcastError",
    "Setup",
    "Sizing",
    "Stepper",
    "Targets",
    "Workload",
    "calibrate",
    "load_model",
    "plan",
    "read_scenarios",
    "read_trace",
]


def plan(
    model: str,
    gpu: str | Calibration | Sequence[str | Calibration],
    workload: Workload | Sequence[Workload] | None = None,
    *,
    setup: Setup | None = None,
    targets: Targets | None = None,
    sizing: Sizing | None = None,
    prices: Prices | None = None,
    spec: bool = False,
    sweep: bool = False,
) -> Plan:
    """Memory, latency, throughput, fleet, cost and launch command for `model` on the best of the cards in `gpu`.

    With a rate or a target, it searches TP, PP and replicas for a fleet that holds in every scenario. Otherwise it
    forecasts one replica on the fewest GPUs that fit. `spec` uses datasheet peaks; `sweep` adds latency against
    throughput. Raises InputError for bad input, and InfeasibleError if nothing fits or no fleet meets the targets.
    """
    named = [gpu] if isinstance(gpu, str | Calibration) else gpu
    if not named:
        raise InputError("Name at least one GPU.")
    cards = [calibrate(card) if isinstance(card, str) else card for card in named]
    scenarios = [workload] if isinstance(workload, Workload) else workload or [Workload()]
    planner = Planner(model, scenarios, setup or Setup(), targets or Targets(), sizing or Sizing(), prices or Prices())
    return planner.plan([card.datasheet() for card in cards] if spec else cards, sweep)
