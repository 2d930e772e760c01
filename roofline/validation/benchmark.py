"""A measured run, joined to the set-up that it ran on, so that it can be forecast."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError, RoofcastError
from ...catalog.models import load_model
from ...catalog.overheads import Overheads
from ..arguments import FilePath, checked
from ..calibration import Calibration
from ..cards.lookup import calibrate
from ..engines.fit_store import Means
from ..engines.fits import engine_constants
from ..engines.layouts import smallest_layout
from ..engines.memory_budget import will_start
from ..engines.setup import LENGTH_STEP, Deployment, Setup
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..options import check_names, options_of
from ..schema.job import Job
from ..schema.serve_command import about_ignored
from ..workload.metrics import Latency, Throughput
from .measured_run import MeasuredRun
from .results import read_runs

_WILDLY_OFF = 2.0


class Agreement(msgspec.Struct, frozen=True):
    measured: float
    predicted: float
    low: float
    high: float
    error: float  # of the prediction, as a share of the measurement


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    run: str
    setup: str
    input_len: int
    output_len: int
    concurrency: int | None
    rate: float | None
    calibration: str
    engine_overheads: str
    metrics: dict[str, Agreement]  # of those that were measured
    warnings: list[str]


class Benchmark(msgspec.Struct, frozen=True):
    run: MeasuredRun
    deployment: Deployment
    calibration: Calibration
    assumed: tuple[str, ...] = ()

    def replica(self, overheads: Overheads | None = None) -> ReplicaModel:
        if self.run.is_from_bench:
            overheads = replace(overheads or engine_constants(self.deployment).overheads, tokenise_us=0)
        return ReplicaModel(self.deployment, self.calibration, overheads)

    def predict(self, overheads: Overheads) -> Means:
        served = self.replica(overheads).simulator.run(self.run.workload, 1)
        latencies = served.statistic("ttft_ms", "mean"), served.statistic("tpot_ms", "mean")
        return Means(*latencies, served.requests_per_s * served.mean_reply)

    def validate(self) -> Validation:
        deployment, workload = self.deployment, self.run.workload
        replica = self.replica()
        forecast = replica.forecast(workload, 1)
        measured = msgspec.structs.asdict(self.run.measured)
        metrics = {name: _compare(value, getattr(forecast, name)) for name, value in measured.items() if value}
        warnings = [*self.assumed, *self.run.assumed]
        warnings += [*replica.constants.warnings, *self.calibration.warnings, *replica.caveats]
        warnings += [f"{workload.name} ran with {feature}, which is not modelled." for feature in self.run.unmodelled]
        if self.run.flaws:
            warnings.append(f"The run {workload.name!r} is no measure of the server: {'; '.join(self.run.flaws)}.")
        elif failed := self.run.failed:
            warnings.append(
                f"{workload.name}: {failed:,} of {failed + (workload.requests or 0):,} requests failed. Its figures"
                " cover only the rest, and the server was probably under another load than is forecast."
            )
        if "tpot_ms" in metrics and metrics["tpot_ms"].predicted > _WILDLY_OFF * metrics["tpot_ms"].measured:
            warnings.append("The server is far faster than its forecast: check --gpu, --tp, --weights and --engine.")
        return Validation(
            run=workload.name,
            setup=f"{deployment.model.name} on {replica}, {deployment.engine.title} {deployment.engine.version}",
            input_len=round(workload.mean_input),
            output_len=round(workload.mean_output),
            concurrency=workload.concurrency,
            rate=workload.rate,
            calibration=replica.description,
            engine_overheads=replica.constants.origin,
            metrics=metrics,
            warnings=warnings,
        )


@checked
def validate(results: FilePath | Sequence[FilePath], **server: Any) -> Rows[Validation]:
    """A forecast beside each run in the benchmark files. `server` holds `model`, `gpu` and fields of Setup."""
    check_names(server, ["model", "gpu", "serve_command", *options_of(Setup)])
    server, _ = with_own_command(server)
    paths = [results] if isinstance(results, FilePath) else results
    return Rows(benchmark_of(run, server).validate() for path in paths for run in read_runs(path))


def with_own_command(server: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The server's description with what its `serve_command` says, and a note on any flags that are ignored."""
    if not server.get("serve_command"):
        return server, []
    job = Job.of(**{name: value for name, value in server.items() if name != "gpu"})
    if (job.sizing.replicas or 1) > 1:
        raise InputError("That command starts several replicas, and a run is forecast on one. Measure one of them.")
    card = {"gpu": server["gpu"]} if "gpu" in server else {}
    return {"model": job.model, "engine": job.setup.engine, **job.setup.given, **card}, about_ignored(job.ignored_flags)


@checked
def benchmark_of(run: MeasuredRun, given: Mapping[str, Any]) -> Benchmark:
    """The run with its deployment. `given` holds `model`, `gpu` and fields of Setup, and overrides the file."""
    facts = run.server | dict(given)
    if lacking := [f"--{name}" for name in ("model", "gpu") if name not in facts]:
        raise InputError(
            f"{run.workload.name} does not say what it ran on: add {' and '.join(lacking)} (and --tp, --engine and"
            " --weights, unless they were the defaults)."
        )
    try:
        calibration = calibrate(facts["gpu"])
        deployment = deployment_of(facts, calibration, run.workload.longest)
    except msgspec.ValidationError as error:
        raise InputError(f"{run.workload.name} states an impossible set-up: {error}.") from error
    except RoofcastError as error:
        raise type(error)(f"{run.workload.name}: {error}") from error
    if run.workload.mean_length > deployment.max_model_len:
        raise InputError(
            f"{run.workload.name}: its requests exceed the context of {deployment.max_model_len:,} tokens."
        )
    engine = deployment.engine
    defaults = {"tp": deployment.parallelism.tp, "engine": engine.name, "engine_version": engine.version}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in defaults.items() if name not in facts)
    assumed = (f"Assuming {flags}. If the server ran otherwise, give those options.",) if flags else ()
    return Benchmark(run, deployment, calibration, assumed)


def deployment_of(facts: Mapping[str, Any], calibration: Calibration, longest_request: int) -> Deployment:
    """The replica that `model` and the fields of Setup describe. A reported pool has no say in the layout."""
    setup = msgspec.convert(facts, Setup, strict=False)
    deployment = setup.deploy(load_model(str(facts["model"]), setup.weights), calibration.gpu, longest_request)
    # The server did start, so its context fitted, even if the forecast of its pool is a little too small for that.
    sized = deployment.with_context_for(LENGTH_STEP) if setup.tp or setup.kv_pool_tokens else deployment
    deployment = deployment.with_parallelism(smallest_layout(sized.with_settings(kv_pool_tokens=None)).parallelism)
    return deployment if will_start(deployment) else deployment.with_settings(kv_pool_tokens=deployment.max_model_len)


def _compare(measured: float, forecast: Latency | Throughput) -> Agreement:
    return Agreement(measured, forecast.mean, forecast.low, forecast.high, forecast.mean / measured - 1)
