"""Reads what the benchmark tools write: `vllm bench serve`, SGLang's bench_serving, guidellm and aiperf."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.files import MIB, read_data, read_json, read_text
from ..arguments import FilePath, checked
from ..engines.fit_store import Means
from ..options import Count, options_of
from ..traces.export import LOAD_PREFIX
from ..traces.formats import json_lines
from ..workload.limits import MAX_TOKENS
from ..workload.trace import Trace
from ..workload.workload import LENGTH_FIELDS, Workload
from .printed import HEADING, printed_results

MAX_BYTES = 256 * MIB
MAX_RUNS = 500
GUIDELLM_FORMAT = 2
_EVENLY_SPACED = 1000.0  # as a burstiness
_KEPT_UP = 0.9  # of the rate that was asked for
_ALL_AT_ONCE = 0.9  # of the requests, in flight together
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_SERVER_INFO = ("server_info.server_args", "server_info")

_SPECULATION = {"EAGLE3": "eagle3", "STANDALONE": "draft", "NGRAM": "ngram", "NEXTN": "mtp"}


class MeasuredRun(msgspec.Struct, frozen=True):
    """One benchmark. `server` holds whatever the file says of the set-up: `model`, `gpu` and fields of Setup."""

    workload: Workload
    measured: Means
    server: dict[str, Any]
    unmodelled: tuple[str, ...] = ()  # what the server did that no forecast allows for
    failed: int = 0  # requests
    assumed: tuple[str, ...] = ()  # sentences on what the file left to be inferred


@checked
def read_runs(path: FilePath) -> list[MeasuredRun]:
    path = Path(path)
    documents = _documents(path)
    try:
        runs = [run for document in documents for run in _runs_in(document)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not 0 < len(runs) <= MAX_RUNS:
        raise InputError(f"{path} holds {len(runs)} runs, and must hold from 1 to {MAX_RUNS}.")
    names = [path.name] if len(runs) == 1 else [f"{path.name} #{number + 1}" for number in range(len(runs))]
    return [replace(run, workload=replace(run.workload, name=name)) for run, name in zip(runs, names, strict=True)]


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


def _runs_in(document: Any) -> list[MeasuredRun]:
    all_failed = _find(document, "completed") in (0, "0")
    if all_failed or _number(document, "mean_ttft_ms", "mean_tpot_ms", "output_throughput"):
        return [_bench_serve(document)]
    if isinstance(benchmarks := _find(document, "benchmarks"), list):
        if (version := _number(document, "metadata.version") or 1) > GUIDELLM_FORMAT:
            raise InputError(f"guidellm's format {version:g} is newer than this roofcast reads. Upgrade roofcast.")
        return [_guidellm(benchmark) for benchmark in benchmarks]
    if _find(document, "input_config"):
        return [_aiperf(document)]
    raise InputError("this is not a result of vllm bench serve, SGLang's bench_serving, guidellm or aiperf.")


def _bench_serve(result: dict[str, Any]) -> MeasuredRun:
    """A result of `vllm bench serve`, or of SGLang's tool, which descends from it and keeps its names."""
    completed = _required(result, "completed")
    if result.get("load_is_stated") is False:
        raise InputError(
            "its table gives neither a rate nor a concurrency. Save the lines before it too, or use --save-result."
        )
    rate, clients = _number(result, "request_rate"), _number(result, "max_concurrency")
    if rate and clients and (_number(result, "request_throughput") or 0) >= _KEPT_UP * rate:
        clients = None  # the cap was not what held the load back
    assumed = []
    if not (rate or clients):
        rate, peak = _number(result, f"{LOAD_PREFIX}rate"), _number(result, "max_concurrent_requests") or completed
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
        burstiness=min(_number(result, "burstiness") or 1.0, _EVENLY_SPACED),
        spread=_length_spread(result),
    )
    recorded = _recorded_load(result)
    is_plain = not recorded.keys() & {"turns", "burst", "cancellations"}
    if is_plain and (lengths := _lengths_of_each(result, workload.requests)):
        recorded = {name: value for name, value in recorded.items() if name not in LENGTH_FIELDS}
        workload = replace(workload, trace=lengths, input_len=None, output_len=None, length_spread=0.0)
    workload = _with_recorded_load(workload, recorded)
    # Older versions of SGLang give only the gap between tokens, whose mean is TPOT weighted by the replies' lengths.
    tpot = _number(result, "mean_tpot_ms", "mean_itl_ms")
    measured = Means(_number(result, "mean_ttft_ms"), tpot, _number(result, "output_throughput"))
    failed = _number(result, "failed") or max(0, (_number(result, "num_prompts") or 0) - completed)
    return MeasuredRun(workload, measured, _server(result), _unmodelled(result), round(failed), tuple(assumed))


def _recorded_load(result: dict[str, Any]) -> dict[str, Any]:
    """The fields of Workload that a benchmark printed by `plan` has put in its result."""
    names = (name for name in options_of(Workload) if name not in ("trace", "rate"))
    values = {name: _number(result, LOAD_PREFIX + name) for name in names}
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
    return _number(result, "length_spread") or 0.0


def _dp_attention_ranks(info: Any) -> int | None:
    size = _number(info, "dp_size") if _find(info, "enable_dp_attention") else _number(info, "attn_dp_size")
    return int(size) if size and size > 1 else None


def _speculation(info: Any, result: dict[str, Any]) -> dict[str, Any]:
    """The speculative fields of Setup. SGLang calls a model's own MTP layer EAGLE too."""
    algorithm, drafter = _find(info, "speculative_algorithm"), _find(info, "speculative_draft_model_path")
    is_own = algorithm == "EAGLE" and drafter and drafter == _find(info, "model_path")
    method = "mtp" if is_own else _SPECULATION.get(str(algorithm))
    facts = {
        "speculative": method,
        "draft_model": drafter if method == "draft" else None,
        "draft_tokens": int(_number(info, "speculative_num_draft_tokens") or 1) - 1 or None,
        "acceptance_length": _number(result, "accept_length"),
    }
    return facts if method else {}


def _unmodelled(result: dict[str, Any]) -> tuple[str, ...]:
    info = _find(result, *_SERVER_INFO)
    algorithm = _find(info, "speculative_algorithm")
    used = {
        "data parallelism": (_number(info, "dp_size") or 1) > 1 and not _dp_attention_ranks(info),
        f"speculative decoding by {algorithm}": algorithm and not _speculation(info, result),
        "a tree of drafts": _speculation(info, result) and (_number(info, "speculative_eagle_topk") or 1) > 1,
    }
    return tuple(feature for feature, on in used.items() if on)


def _server(result: dict[str, Any]) -> dict[str, Any]:
    info = _find(result, *_SERVER_INFO)
    stated = result | info if isinstance(info, dict) else result
    facts = {fact: _find(stated, *keys) for fact, keys in read_data("field_names.toml")["server"].items()}
    if not facts["engine"] and (info or str(result.get("backend")).startswith("sglang")):
        facts["engine"] = "sglang"
    elif not facts["engine"] and "num_prompts" in result:
        facts["engine"] = "vllm"
    if facts["engine"] != "sglang":
        del facts["state_ratio"]
    if stated.get("quantization") == "fp8":
        facts["weights"] = "fp8"
    if (_number(stated, "ep_size") or 1) > 1:
        facts["expert_parallel"] = True
    if ranks := _dp_attention_ranks(info):  # SGLang counts these for a whole replica
        whole = {name: _number(facts, name) for name in ("tp", "max_num_seqs")}
        facts |= {name: max(1, int(size) // ranks) for name, size in whole.items() if size} | {"dp_attention": ranks}
    facts |= _speculation(info, result)
    if isinstance(facts["kv_dtype"], str):
        facts["kv_dtype"] = facts["kv_dtype"].partition("_")[0].replace("bfloat16", "bf16")
    return {fact: value for fact, value in facts.items() if value not in (None, "auto", -1)}


def _guidellm(benchmark: Any) -> MeasuredRun:
    def mean(metric: str) -> str:
        return f"metrics.{metric}.successful.mean"

    strategy = _find(benchmark, "config.strategy", "args.strategy", "scheduler.strategy")
    kind = _find(strategy, "type_")
    paced = kind in ("constant", "poisson")
    clients = _number(strategy, "streams") or _number(benchmark, "metrics.request_concurrency.successful.max")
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
    model = _find(benchmark, "config.backend.model", "worker.backend_model")
    failed = _number(benchmark, "metrics.request_totals.errored", "request_totals.errored") or 0
    measured = Means(*(_number(benchmark, mean(metric)) for metric in metrics))
    return MeasuredRun(workload, measured, _model_only(model), failed=round(failed))


def _aiperf(result: dict[str, Any]) -> MeasuredRun:
    records = result.get("records", result)

    def milliseconds(*names: str) -> float | None:
        record = _find(records, *names)
        value, unit = _number(record, "avg"), str(_find(record, "unit"))
        if value and unit not in _MILLISECONDS:
            raise InputError(f"{names[0]} is in {unit!r}, which is not a known unit of time.")
        return value and value * _MILLISECONDS[unit]

    load = _aiperf_load(result["input_config"])
    rate, pacing = _number(load, "rate", "request_rate"), _find(load, "type", "request_rate_mode")
    workload = _workload(
        _required(records, "input_sequence_length.avg"),
        _required(records, "output_sequence_length.avg"),
        _required(records, "request_count.avg"),
        rate=rate,
        clients=None if rate else _number(load, "concurrency") or 1,
        burstiness=_EVENLY_SPACED if pacing == "constant" else _number(load, "smoothness", "arrival_smoothness") or 1.0,
    )
    measured = Means(
        milliseconds("time_to_first_token", "ttft"),
        milliseconds("inter_token_latency"),
        _number(records, "output_token_throughput.avg"),
    )
    models = _find(result, "input_config.endpoint.model_names", "input_config.models.items")
    model = models[0] if models and isinstance(models, list) else None
    failed = round(_number(records, "error_request_count.avg") or 0)
    return MeasuredRun(workload, measured, _model_only(_find(model, "name") or model), failed=failed)


def _aiperf_load(config: Any) -> Any:
    """The settings of the load. Later versions list phases, of which warm-ups are left out of the results."""
    if (load := _find(config, "loadgen")) is not None:
        return load
    phases = _find(config, "phases")
    measured = [
        phase
        for phase in (phases if isinstance(phases, list) else ())
        if "warmup" not in (_find(phase, "kind"), _find(phase, "name"))
        and not _find(phase, "exclude_from_results", "excludeFromResults")
    ]
    if len(measured) != 1 or not _number(measured[0], "rate", "concurrency"):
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


def _find(document: Any, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one."""
    for path in paths:
        value = document
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _number(document: Any, *paths: str) -> float | None:
    """A positive, finite number. The tools write `inf` for no limit, and 0 or NaN for what they did not measure."""
    try:
        value = float(_find(document, *paths))
    except (TypeError, ValueError, OverflowError):
        return None
    return value if 0 < value < math.inf else None


def _required(document: Any, *paths: str) -> float:
    if value := _number(document, *paths):
        return value
    raise InputError(f"{paths[0]} is missing or not above zero. Did any request succeed?")
