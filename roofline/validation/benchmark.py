"""A measured run, joined to the set-up that it ran on, so that it can be forecast."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ...catalog.errors import InputError, RoofcastError
from ...catalog.models import load_model
from ...catalog.overheads import Overheads
from ..arguments import FilePath, checked
from ..calibration import Calibration
from ..cards.lookup import calibrate
from ..engines.fit_store import Means
from ..engines.layouts import smallest_layout
from ..engines.setup import Deployment, Setup
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..options import check_names, options_of
from ..workload.metrics import Latency, Throughput
from .results import MeasuredRun, read_runs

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

    def predict(self, overheads: Overheads) -> Means:
        served = ReplicaModel(self.deployment, self.calibration, overheads).simulator.run(self.run.workload, 1)
        latencies = served.statistic("ttft_ms", "mean"), served.statistic("tpot_ms", "mean")
        return Means(*latencies, served.requests_per_s * served.mean_reply)

    def validate(self) -> Validation:
        deployment, workload = self.deployment, self.run.workload
        replica = ReplicaModel(deployment, self.calibration)
        forecast = replica.forecast(workload, 1)
        measured = msgspec.structs.asdict(self.run.measured)
        metrics = {name: _compare(value, getattr(forecast, name)) for name, value in measured.items() if value}
        warnings = [*self.assumed, *self.run.assumed]
        warnings += [*replica.constants.warnings, *self.calibration.warnings, *replica.caveats]
        warnings += [f"{workload.name} ran with {feature}, which is not modelled." for feature in self.run.unmodelled]
        if failed := self.run.failed:
            warnings.append(
                f"{workload.name}: {failed:,} of {failed + (workload.requests or 0):,} requests failed. Its figures"
                " cover only the rest, and the server was probably under another load than is forecast."
            )
        if "tpot_ms" in metrics and not 1 / _WILDLY_OFF < 1 + metrics["tpot_ms"].error < _WILDLY_OFF:
            warnings.append(f"{workload.name} is far from its forecast: check its GPU, --tp, --weights and --engine.")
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
    check_names(server, ["model", "gpu", *options_of(Setup)])
    paths = [results] if isinstance(results, FilePath) else results
    return Rows(benchmark_of(run, server).validate() for path in paths for run in read_runs(path))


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
        setup = msgspec.convert(facts, Setup, strict=False)
        calibration = calibrate(facts["gpu"])
        deployment = setup.deploy(load_model(str(facts["model"]), setup.weights), calibration.gpu, run.workload.longest)
        deployment = smallest_layout(deployment)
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


def _compare(measured: float, forecast: Latency | Throughput) -> Agreement:
    return Agreement(measured, forecast.mean, forecast.low, forecast.high, forecast.mean / measured - 1)
