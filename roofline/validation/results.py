"""Reads what the benchmark tools write: `vllm bench serve`, SGLang's bench_serving, guidellm and aiperf."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import MIB, read_json, read_text
from ..arguments import FilePath, checked
from ..engines.fit_store import Means
from ..options import Count, options_of
from ..traces.export import LOAD_PREFIX
from ..traces.formats import json_lines
from ..workload.limits import MAX_TOKENS
from ..workload.trace import Trace
from ..workload.workload import LENGTH_FIELDS, Workload
from .documents import find, find_number
from .measured_run import BENCH_KEY, BenchNotes, MeasuredRun
from .printed import HEADING, printed_results
from .server_info import server_facts, unmodelled
from .table import read_table_of_runs

MAX_BYTES = 256 * MIB
MAX_RUNS = 500
GUIDELLM_FORMAT = 2
_EVENLY_SPACED = 1000.0  # as a burstiness
_KEPT_UP = 0.9  # of the rate that was asked for
_ALL_AT_ONCE = 0.9  # of the requests, in flight together
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


@checked
def read_runs(path: FilePath) -> list[MeasuredRun]:
    path = Path(path)
    if path.suffix.casefold() in (".csv", ".tsv"):
        return read_table_of_runs(path, MAX_RUNS)
    documents = _documents(path)
    try:
        runs = [run for document in documents for run in runs_in(document)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not 0 < len(runs) <= MAX_RUNS:
        raise InputError(f"{path} holds {len(runs)} runs, and must hold from 1 to {MAX_RUNS}.")
    names = [path.name] if len(runs) == 1 else [f"{path.name} #{number + 1}" for number in range(len(runs))]
    return [run if run.is_from_bench else _named(run, name) for run, name in zip(runs, names, strict=True)]


def _named(run: MeasuredRun, name: str) -> MeasuredRun:
    return replace(run, workload=replace(run.workload, name=name))


def _documents(path: Path) -> list[Any]:
    text = read_text(path, MAX_BYTES)
    if HEADING in text and not text.lstrip().startswith("{"):
        return printed_results(text)
    try:
        document = read_json(path, MAX_BYTES)
    except InputError as error:
        if "Extra data" not in str(error):  # which is how JSON Lines fail as JSON
            raise
        return [document for _, documents in json_lines(path, MAX_BYTES) for document in documents]
    return document if isinstance(document, list) else [document]


def runs_in(document: Any) -> list[MeasuredRun]:
    all_failed = find(document, "completed") in (0, "0")
    if all_failed or find_number(document, "mean_ttft_ms", "mean_tpot_ms", "output_throughput"):
        run = _bench_serve(document)
        return [_with_bench_notes(run, notes) if (notes := find(document, BENCH_KEY)) else run]
    if isinstance(benchmarks := find(document, "benchmarks"), list):
        if (version := find_number(document, "metadata.version") or 1) > GUIDELLM_FORMAT:
            raise InputError(f"guidellm's format {version:g} is newer than this roofcast reads. Upgrade roofcast.")
        return [_guidellm(benchmark) for benchmark in benchmarks]
    if find(document, "input_config"):
        return [_aiperf(document)]
    raise InputError("this is not a result of vllm bench serve, SGLang's bench_serving, guidellm or aiperf.")


def _bench_serve(result: dict[str, Any]) -> MeasuredRun:
    """A result of `vllm bench serve`, or of SGLang's tool, which descends from it and keeps its names."""
    completed = _required(result, "completed")
    if result.get("load_is_stated") is False:
        raise InputError(
            "its table gives neither a rate nor a concurrency. Save the lines before it too, or use --save-result."
        )
    rate, clients = find_number(result, "request_rate"), find_number(result, "max_concurrency")
    if rate and clients and (find_number(result, "request_throughput") or 0) >= _KEPT_UP * rate:
        clients = None  # the cap was not what held the load back
    assumed = []
    if not (rate or clients):
        rate, peak = (
            find_number(result, f"{LOAD_PREFIX}rate"),
            find_number(result, "max_concurrent_requests") or completed,
        )
        if not rate and peak < _ALL_AT_ONCE * completed:
            rate = _required(result, "request_throughput")
            assumed.append(
                f"A run had at most {peak:,.0f} of its {completed:,.0f} requests in flight, so a trace paced it. It is"
                f" taken as {rate:.3g} requests/s with nothing shared. The benchmarks that `plan` prints record more."
            )
    workload = _workload(
        _required(result, "total_input_tokens") / completed,
        _required(result, "total_output_tokens") / completed,
        completed,
        rate=rate,
        clients=clients,
        burstiness=min(find_number(result, "burstiness") or 1.0, _EVENLY_SPACED),
        spread=_length_spread(result),
    )
    recorded = _recorded_load(result)
    is_plain = not recorded.keys() & {"turns", "burst", "cancellations"}
    if is_plain and (lengths := _lengths_of_each(result, workload.requests)):
        recorded = {name: value for name, value in recorded.items() if name not in LENGTH_FIELDS}
        workload = replace(workload, trace=lengths, input_len=None, output_len=None, length_spread=0.0)
    workload = _with_recorded_load(workload, recorded)
    # Older versions of SGLang give only the gap between tokens, whose mean is TPOT weighted by the replies' lengths.
    tpot = find_number(result, "mean_tpot_ms", "mean_itl_ms")
    measured = Means(find_number(result, "mean_ttft_ms"), tpot, find_number(result, "output_throughput"))
    failed = find_number(result, "failed") or max(0, (find_number(result, "num_prompts") or 0) - completed)
    return MeasuredRun(workload, measured, server_facts(result), unmodelled(result), round(failed), tuple(assumed))


def _with_bench_notes(run: MeasuredRun, notes: Any) -> MeasuredRun:
    try:
        read = msgspec.convert(notes, BenchNotes)
    except msgspec.ValidationError as error:
        raise InputError(f"its `{BENCH_KEY}` is damaged: {error}.") from error
    fields = {name: getattr(read, name) for name in ("is_held_out", "flaws", "preemptions", "untuned")}
    return replace(_named(run, read.name), is_from_bench=True, **fields)


def _recorded_load(result: dict[str, Any]) -> dict[str, Any]:
    """The fields of Workload that a benchmark printed by `plan` has put in its result."""
    names = (name for name in options_of(Workload) if name not in ("trace", "rate"))
    values = {name: find_number(result, LOAD_PREFIX + name) for name in names}
    is_whole = {name for name, option in options_of(Workload).items() if isinstance(option, Count)}
    return {name: round(value) if name in is_whole else value for name, value in values.items() if value}


def _with_recorded_load(workload: Workload, recorded: dict[str, Any]) -> Workload:
    """The workload with the recorded fields, less its burst's requests, and less any tails that its mean rules out."""
    recorded = recorded | {"requests": max(1, (workload.requests or 1) - recorded.get("burst", 0))}
    with suppress(InputError):
        return replace(workload, **recorded)
    return replace(workload, **{name: value for name, value in recorded.items() if "_p9" not in name})


def _lengths_of_each(result: dict[str, Any], completed: int | None) -> Trace | None:
    """Every request's lengths, if the result is detailed. Failed requests, whose replies are 0, are left out."""
    try:
        lengths = np.array([result["input_lens"], result["output_lens"]], dtype=np.int64).reshape(2, -1)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    prompts, replies = lengths[:, ((lengths > 0) & (lengths <= MAX_TOKENS)).all(axis=0)]
    if len(prompts) != completed:
        return None
    return Trace("the result", prompts, replies, np.zeros_like(prompts), arrivals=None)


def _length_spread(result: dict[str, Any]) -> float:
    """The spread of lengths. SGLang samples each from `random_range_ratio` of its nominal value up to all of it."""
    ratio = result.get("random_range_ratio")
    if isinstance(ratio, int | float) and 0 <= ratio <= 1 and result.get("dataset_name", "random") == "random":
        return (1 - ratio) / (1 + ratio)
    return find_number(result, "length_spread") or 0.0


def _guidellm(benchmark: Any) -> MeasuredRun:
    def mean(metric: str) -> str:
        return f"metrics.{metric}.successful.mean"

    strategy = find(benchmark, "config.strategy", "args.strategy", "scheduler.strategy")
    kind = find(strategy, "type_")
    paced = kind in ("constant", "poisson")
    clients = find_number(strategy, "streams") or find_number(benchmark, "metrics.request_concurrency.successful.max")
    workload = _workload(
        _required(benchmark, mean("prompt_token_count")),
        _required(benchmark, mean("output_token_count")),
        _required(benchmark, "metrics.request_totals.successful", "request_totals.successful"),
        rate=_required(strategy, "rate") if paced else None,
        clients=None if paced else 1 if kind == "synchronous" else clients,
        burstiness=_EVENLY_SPACED if kind == "constant" else 1.0,
    )
    # Its "time per output token" counts the first token too; everyone else's is its inter-token latency.
    metrics = ("time_to_first_token_ms", "inter_token_latency_ms", "output_tokens_per_second")
    model = find(benchmark, "config.backend.model", "worker.backend_model")
    failed = find_number(benchmark, "metrics.request_totals.errored", "request_totals.errored") or 0
    measured = Means(*(find_number(benchmark, mean(metric)) for metric in metrics))
    return MeasuredRun(workload, measured, _model_only(model), failed=round(failed))


def _aiperf(result: dict[str, Any]) -> MeasuredRun:
    records = result.get("records", result)

    def milliseconds(*names: str) -> float | None:
        record = find(records, *names)
        value, unit = find_number(record, "avg"), str(find(record, "unit"))
        if value and unit not in _MILLISECONDS:
            raise InputError(f"{names[0]} is in {unit!r}, which is not a known unit of time.")
        return value and value * _MILLISECONDS[unit]

    load = _aiperf_load(result["input_config"])
    rate, pacing = find_number(load, "rate", "request_rate"), find(load, "type", "request_rate_mode")
    workload = _workload(
        _required(records, "input_sequence_length.avg"),
        _required(records, "output_sequence_length.avg"),
        _required(records, "request_count.avg"),
        rate=rate,
        clients=None if rate else find_number(load, "concurrency") or 1,
        burstiness=_EVENLY_SPACED
        if pacing == "constant"
        else find_number(load, "smoothness", "arrival_smoothness") or 1.0,
    )
    measured = Means(
        milliseconds("time_to_first_token", "ttft"),
        milliseconds("inter_token_latency"),
        find_number(records, "output_token_throughput.avg"),
    )
    models = find(result, "input_config.endpoint.model_names", "input_config.models.items")
    model = models[0] if models and isinstance(models, list) else None
    failed = round(find_number(records, "error_request_count.avg") or 0)
    return MeasuredRun(workload, measured, _model_only(find(model, "name") or model), failed=failed)


def _aiperf_load(config: Any) -> Any:
    """The settings of the load. Later versions list phases, of which warm-ups are left out of the results."""
    if (load := find(config, "loadgen")) is not None:
        return load
    phases = find(config, "phases")
    measured = [
        phase
        for phase in (phases if isinstance(phases, list) else ())
        if "warmup" not in (find(phase, "kind"), find(phase, "name"))
        and not find(phase, "exclude_from_results", "excludeFromResults")
    ]
    if len(measured) != 1 or not find_number(measured[0], "rate", "concurrency"):
        raise InputError("it does not show one concurrency or rate. Profile one phase at a time, at a fixed load.")
    return measured[0]


def _workload(
    prompt: float,
    reply: float,
    requests: float,
    *,
    rate: float | None,
    clients: float | None,
    burstiness: float,
    spread: float = 0.0,
) -> Workload:
    """The workload of a run. With neither a rate nor a limit on clients, every request was sent at once."""
    paced = rate is not None and clients is None
    return Workload(
        input_len=max(1, round(prompt)),
        output_len=max(1, round(reply)),
        length_spread=spread,
        requests=round(requests),
        rate=rate if paced else None,
        burstiness=burstiness if paced else 1.0,
        concurrency=None if paced else round(min(clients or requests, requests)),
    )


def _model_only(model: Any) -> dict[str, Any]:
    return {"model": model} if model else {}


def _required(document: Any, *paths: str) -> float:
    if value := find_number(document, *paths):
        return value
    raise InputError(f"{paths[0]} is missing or not above zero. Did any request succeed?")
