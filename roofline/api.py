"""roofcast from Python. docs/api.md has examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..catalog.errors import InfeasibleError, InputError, RoofcastError
from ..catalog.models import load_model
from ..catalog.models.sizes import size_model
from .calibration import Calibration
from .cards import health
from .cards.lookup import calibrate, last_probed, own_profile, reference_profile
from .cards.outliers import check_many
from .cards.summary import matmul_efficiency, summarize_card
from .compare.gpus import SideBySide, compare_cards
from .compare.model_fit import Fitting, what_fits
from .engines.setup import Setup
from .frames import Rows
from .options import check_names, options_of, typed
from .planner.solve import Cards, solve
from .profiles.building import build_profile
from .profiles.profile import Profile
from .profiles.store import load_profile, save_profile
from .schema.job import OPTIONS, BatchJob, Job, Sizing, Split
from .schema.plan import Plan
from .schema.prices import Prices
from .schema.resolved_options import assumptions
from .step.stepper import Batch, Chunk, Stepper
from .tools import simulate_trace as replay
from .tools.simulate_trace import Scheduler, SimulatedLog
from .tools.step_breakdown import time_step
from .traces.export import trace_records
from .traces.prometheus import read_scrapes
from .traces.read import read_trace
from .traces.workload_file import read_routes, read_scenarios
from .validation.benchmark import Validation, benchmark_of
from .validation.fit import fit_and_store
from .validation.results import read_runs
from .workload.routes import Route
from .workload.slo import Targets
from .workload.trace import Trace
from .workload.workload import Workload

__all__ = [
    "Batch",
    "BatchJob",
    "Calibration",
    "Chunk",
    "InfeasibleError",
    "InputError",
    "Job",
    "Plan",
    "Prices",
    "RoofcastError",
    "Route",
    "Scheduler",
    "Setup",
    "Sizing",
    "Split",
    "Stepper",
    "Targets",
    "Workload",
    "assumptions",
    "benchmark_of",
    "build_profile",
    "calibrate",
    "check",
    "check_many",
    "compare",
    "compare_cards",
    "fit_and_store",
    "fits",
    "load_model",
    "load_profile",
    "matmul_efficiency",
    "own_profile",
    "plan",
    "read_routes",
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
    "validate",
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
    split: Split | None = None,
    optimize: bool = False,
    ranges: bool = False,
    batch: BatchJob | None = None,
    routes: Sequence[Route] = (),
) -> Plan:
    """Memory, latency, throughput, fleet, cost and launch command for `model` on the best of the cards in `gpu`.

    With a rate or a target, it searches TP, PP and replicas for a fleet that holds in every scenario. Otherwise it
    forecasts one replica on the fewest GPUs that fit. `spec` uses datasheet peaks; `sweep` adds latency against
    throughput. Raises InputError for bad input, and InfeasibleError if nothing fits or no fleet meets the targets.
    """
    scenarios = [workload] if isinstance(workload, Workload) else workload or [Workload()]
    parts = setup or Setup(), targets or Targets(), sizing or Sizing(), prices or Prices()
    job = Job(model, scenarios, *parts, spec, sweep, split or Split(), optimize, ranges, batch or BatchJob(), routes)
    return solve(job, gpu).plan


def compare(
    gpus: Sequence[str], model: str | None = None, *, baseline: str | None = None, **options: Any
) -> SideBySide:
    """Cards side by side and, with a model, ranked for it. `options` are those of `Job.of`."""
    if isinstance(gpus, str):
        gpus = [gpus]
    if model:
        return compare_cards(gpus, Job.of(model, **options), baseline=baseline)
    options = typed(options, OPTIONS)
    if options.keys() - {"gpu_hour", "purchase_price", "lifetime_years", "electricity_price"}:
        raise InputError("A workload or an engine's set-up needs a model: add --model.")
    return compare_cards(gpus, prices=Prices(**options), baseline=baseline)


def fits(
    models: str | Sequence[str] = (),
    gpu: str | Calibration | None = None,
    *,
    together: bool = False,
    input_len: int | None = None,
    output_len: int | None = None,
    **setup: Any,
) -> Rows[Fitting]:
    """What the card gives each model, or each of the catalog's. `setup` holds fields of Setup."""
    setup = typed(setup, options_of(Setup))
    card = gpu if isinstance(gpu, Calibration) else calibrate(gpu or last_probed())
    request = Workload(input_len=input_len, output_len=output_len)
    return what_fits([models] if isinstance(models, str) else models, card, setup, request, together)


def check(
    profile: Profile | str | Path, against: Profile | str | Path | None = None, tolerance: float | None = None
) -> health.Health:
    """Is the card as fast as what ships for its kind, or as `against`? `tolerance` replaces every allowance."""
    own = profile if isinstance(profile, Profile) else own_profile(str(profile))
    reference = reference_profile(str(against)) if isinstance(against, str | Path) else against
    return health.check(own, reference, tolerance)


def validate(results: str | Path | Sequence[str | Path], **server: Any) -> Rows[Validation]:
    """Forecasts beside the runs in benchmark files. `server` holds `model`, `gpu` and fields of Setup."""
    check_names(server, ["model", "gpu", *options_of(Setup)])
    paths = [results] if isinstance(results, str | Path) else results
    return Rows(benchmark_of(run, server).validate() for path in paths for run in read_runs(Path(path)))


def simulate(trace: Trace | str | Path, scheduler: Scheduler | None = None, **options: Any) -> SimulatedLog:
    """A request log through the scheduler alone. Give a Scheduler, or its fields."""
    check_names(options, () if scheduler else Scheduler.__struct_fields__)
    return replay.simulate(trace, scheduler or Scheduler(**options))
