"""What the measurements of a server come to: its facts, its runs beside their forecasts, a diagnosis and any fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..roofline.api import (
    Diagnosis,
    Fit,
    MeasuredServer,
    Validation,
    benchmark_of,
    diagnose,
    fit_and_store,
)
from .bench import Measurements, Replay
from .describe import Server


class Findings(NamedTuple):
    server: dict[str, Any]
    diagnosis: Diagnosis
    runs: list[Validation]
    replays: Sequence[Replay]
    measured: MeasuredServer | None  # from its metrics, if it was not loaded
    fit: Fit | None
    name: str | None  # under which the fit is stored
    warnings: list[str]


def findings(server: Server, measured: Measurements, fits: bool) -> Findings:
    """The forecasts use no earlier fit unless one is named, since they are to show what the card should do."""
    summary, workload = server.summary(), measured.workload
    benchmarks = [benchmark_of(run, {"use_fit": "none"} | server.described) for run in measured.runs]
    fit, path = fit_and_store(benchmarks) if fits else (None, None)
    runs = [each.validate() for each in benchmarks if each.run.is_from_bench]
    scraped = None
    if workload and workload.observed and not runs:
        forecast = benchmarks[0].replica().forecast(benchmarks[0].run.workload, 1)
        scraped = MeasuredServer(observed=workload.observed, forecast=forecast)
    warnings = [*server.facts.warnings, *measured.warnings, *(warning for run in runs for warning in run.warnings)]
    if server.pool_bounds and len(set(server.pool_bounds)) > 1:
        warnings.append(
            f"Its slots may share one KV pool of {server.pool_bounds[0]:,} tokens, as they do without -np. If so, give"
            " that as --kv-pool-tokens."
        )
    diagnosis = diagnose(benchmarks, fit.overheads if fit else None, workload)
    return Findings(
        summary,
        diagnosis,
        runs,
        measured.replays,
        scraped,
        fit,
        path.stem if path else None,
        list(dict.fromkeys(warnings)),
    )
