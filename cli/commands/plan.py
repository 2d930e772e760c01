"""The `plan` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...catalog.errors import InfeasibleError, InputError
from ..options import common as options
from ..options import job as about
from ..options.cases import Answer
from ..options.job import given_fields
from ..report.output import ChartName, ReportFile, check_output, write_report
from ..terminal import figure, gib

if TYPE_CHECKING:
    from ...roofline.api import Workload
    from ...roofline.planning.across_cards import Job

Gpus = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="GPU",
        help=f"{options.GPU_HELP} Several, with commas, are searched together. By default, your newest profile.",
    ),
]
Sweep = Annotated[bool, typer.Option("--sweep", help="Add latency against throughput as concurrency rises.")]


def plan(
    model: options.ModelName,
    gpu: Gpus = None,
    spec: options.Spec = False,
    tp: options.Tp = None,
    pp: options.Pp = None,
    expert_parallel: options.ExpertParallel = False,
    weights: options.Weights = None,
    kv_dtype: options.KvDtype = None,
    engine: about.Engine = None,
    engine_version: about.EngineVersion = None,
    memory_fraction: about.MemoryFraction = None,
    max_model_len: about.MaxModelLen = None,
    max_num_seqs: about.MaxNumSeqs = None,
    max_num_batched_tokens: about.MaxNumBatchedTokens = None,
    input_len: about.InputLen = None,
    input_p95: about.InputP95 = None,
    input_p99: about.InputP99 = None,
    output_len: about.OutputLen = None,
    output_p95: about.OutputP95 = None,
    output_p99: about.OutputP99 = None,
    length_spread: about.LengthSpread = None,
    shared_prefix: about.SharedPrefix = None,
    cache_hit: about.CacheHit = None,
    concurrency: about.Concurrency = None,
    requests: about.Requests = None,
    sweep: Sweep = False,
    rate: about.Rate = None,
    peak_rate: about.PeakRate = None,
    burstiness: about.Burstiness = None,
    burst: about.Burst = None,
    burst_seconds: about.BurstSeconds = None,
    conversations: about.Conversations = None,
    retries: about.Retries = None,
    cancellations: about.Cancellations = None,
    growth: about.Growth = None,
    workload: about.WorkloadFile = None,
    trace: about.TraceFile = None,
    trace_columns: about.TraceColumns = None,
    seed: about.Seed = None,
    ttft_ms: about.TtftSlo = None,
    tpot_ms: about.TpotSlo = None,
    latency_ms: about.LatencySlo = None,
    queue_ms: about.QueueSlo = None,
    statistic: about.SloPercentile = None,
    utilisation: about.Utilisation = None,
    spare: about.Spare = None,
    replicas: about.Replicas = None,
    gpus_per_node: about.GpusPerNode = None,
    precisions: about.Precisions = None,
    objective: about.Objective = None,
    price: about.Price = None,
    api_output: about.ApiPrice = None,
    api_input: about.ApiInputPrice = None,
    report: ReportFile = None,
    chart: ChartName = None,
) -> Answer:
    """Memory, latency and throughput; with --rate or a target, the fleet and its cost; and the launch command."""
    # Each option is named after the field that it fills.
    given = dict(locals())
    from ...roofline import api
    from ..report.plan_view import show_plan

    check_output(report, chart)
    given["gpu_hour"] = about.parse_prices(price) if price else None
    job, prices = job_from(given), api.Prices(**given_fields(api.Prices, given))
    cards = [api.calibrate(name) for name in _cards(gpu)]
    result = api.plan(
        model,
        cards,
        job.scenarios,
        setup=job.setup,
        targets=job.targets,
        sizing=job.sizing,
        prices=prices,
        spec=spec,
        sweep=sweep or report is not None,
    )
    if not gpu:
        result.notes.insert(0, "No --gpu was given, so this uses your newest profile.")
    if report:
        from ..report.reports import plan_report

        write_report(report, chart, *plan_report(result, job, cards))
    headline = {
        "GPUs": f"{result.fleet.gpus:,}",
        "KV pool": gib(result.memory.kv_pool_bytes),
        "TTFT ms": figure(result.ttft_ms.mean),
        "TPOT ms": figure(result.tpot_ms.mean),
        "Tokens/s": figure(result.output_tok_s.mean),
        "Source": result.calibration.source,
    }
    return Answer(result, lambda: show_plan(result), headline, InfeasibleError.exit_code if result.problems else 0)


def job_from(given: Mapping[str, Any]) -> "Job":
    """From the options that `plan` and `compare` share."""
    from ...roofline.api import Setup, Sizing, Targets
    from ...roofline.planning.across_cards import Job

    given = {**given, "precisions": given["precisions"] and about.parse_precisions(given["precisions"])}
    return Job(
        given["model"],
        scenarios_from(given),
        Setup(**given_fields(Setup, given)),
        Targets(**given_fields(Targets, given)),
        Sizing(**given_fields(Sizing, given)),
    )


def scenarios_from(given: Mapping[str, Any]) -> "list[Workload]":
    """From a command's options, which also replace the shared keys of a --workload file."""
    from ...roofline.api import Workload, read_scenarios, read_trace

    fields, columns = given_fields(Workload, given), given.get("trace_columns")
    if "trace" in fields:
        fields["trace"] = read_trace(fields["trace"], about.parse_columns(columns) if columns else None)
    elif columns:
        raise InputError("--trace-columns names the columns of a --trace, and none was given.")
    return read_scenarios(given["workload"], fields) if given.get("workload") else [Workload(**fields)]


def _cards(gpu: str | None) -> list[str]:
    from ...roofline.profiles.store import stored_profiles

    if gpu:
        return [gpu] if "," not in gpu or Path(gpu).is_file() else [name.strip() for name in gpu.split(",")]
    for stored in stored_profiles():
        if stored.profile and stored.profile.measurements:
            return [stored.name]
    raise InputError("Name a card with --gpu (`roofcast list gpus`), or measure this one with `roofcast probe`.")
