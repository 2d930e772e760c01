"""roofcast from Python. docs/api.md has examples."""

from collections.abc import Sequence

from ..catalog.errors import InfeasibleError, InputError, RoofcastError
from ..catalog.models import load_model
from ..catalog.models.sizes import size_model
from .calibration import Calibration, calibrate
from .calibration.resolve import own_profile, reference_profile
from .cards.health import check
from .cards.outliers import check_many
from .cards.summary import matmul_efficiency, summarize_card
from .engines.setup import Setup
from .planning.across_cards import compare_cards
from .planning.answer import Plan
from .planning.job import Job, Prices, Sizing
from .planning.one_step import time_step
from .planning.planner import Cards, solve
from .planning.replay import Scheduler, simulate
from .profiles.building import build_profile
from .profiles.store import load_profile, save_profile
from .step.stepper import Batch, Chunk, Stepper
from .validation.benchmark import benchmark_of
from .validation.fit import fit_and_store
from .validation.results import read_runs
from .workload.export import trace_records
from .workload.scenarios import read_scenarios
from .workload.scrapes import read_scrapes
from .workload.targets import Targets
from .workload.trace_file import read_trace
from .workload.workload import Workload

__all__ = [
    "Batch",
    "Calibration",
    "Chunk",
    "InfeasibleError",
    "InputError",
    "Job",
    "Plan",
    "Prices",
    "RoofcastError",
    "Scheduler",
    "Setup",
    "Sizing",
    "Stepper",
    "Targets",
    "Workload",
    "benchmark_of",
    "build_profile",
    "calibrate",
    "check",
    "check_many",
    "compare_cards",
    "fit_and_store",
    "load_model",
    "load_profile",
    "matmul_efficiency",
    "own_profile",
    "plan",
    "read_runs",
    "read_scenarios",
    "read_scrapes",
    "read_trace",
    "reference_profile",
    "save_profile",
    "simulate",
    "size_model",
    "solve",
    "summarize_card",
    "time_step",
    "trace_records",
]  # fmt: skip


def plan(
    model: str,
    gpu: Cards,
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
    scenarios = [workload] if isinstance(workload, Workload) else workload or [Workload()]
    parts = setup or Setup(), targets or Targets(), sizing or Sizing(), prices or Prices()
    return solve(Job(model, scenarios, *parts, spec=spec, sweep=sweep), gpu).plan
