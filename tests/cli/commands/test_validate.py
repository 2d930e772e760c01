import json
import math
import shlex

import pytest

from roofcast.cli.app import main
from roofcast.cli.commands import validate
from roofcast.roofline import api
from roofcast.roofline.validation.benchmark import benchmark_of
from roofcast.roofline.validation.results import Means, read_runs

MODEL = "Qwen/Qwen3-8B"
TOTALS = {"completed": 40, "total_input_tokens": 20_000, "total_output_tokens": 4000, "max_concurrency": 4}
MEANS = {"mean_ttft_ms": 50.0, "mean_tpot_ms": 8.0, "output_throughput": 450.0}
VLLM = {"model_id": MODEL, "num_prompts": 40, "request_rate": "inf", **TOTALS, **MEANS}
SERVER = {"model_path": MODEL, "tp_size": 2, "kv_cache_dtype": "fp8_e4m3", "version": "0.5.8", "context_length": None}
SGLANG = {"backend": "sglang", "request_rate": math.inf, "server_info": SERVER, **TOTALS, **MEANS}
GUIDELLM_METRICS = {
    name: {"successful": {"mean": mean}}
    for name, mean in {
        "prompt_token_count": 500,
        "output_token_count": 100,
        "time_to_first_token_ms": 50,
        "time_per_output_token_ms": 8.42,
        "inter_token_latency_ms": 8,
        "output_tokens_per_second": 450,
    }.items()
}
STRATEGY = {"strategy": {"type_": "concurrent", "streams": 4}}
FORTY = {"request_totals": {"successful": 40}}
OLD_GUIDELLM = {"args": STRATEGY, "worker": {"backend_model": MODEL}, "metrics": GUIDELLM_METRICS, **FORTY}
NEW_GUIDELLM = {"config": {**STRATEGY, "backend": {"model": MODEL}}, "metrics": GUIDELLM_METRICS | FORTY}
AIPERF_CONFIG = {"input_config": {"endpoint": {"model_names": [MODEL]}, "loadgen": {"concurrency": 4}}}
AIPERF_RECORDS = {
    "input_sequence_length": {"avg": 500},
    "output_sequence_length": {"avg": 100},
    "request_count": {"avg": 40},
    "inter_token_latency": {"avg": 8, "unit": "ms"},
    "output_token_throughput": {"avg": 450},
}


@pytest.fixture
def save(tmp_path):
    def save(*documents, name="result.json"):
        text = "".join(d if isinstance(d, str) else json.dumps(d) + "\r\n" for d in documents)
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "document",
    [
        VLLM,
        SGLANG,
        {"benchmarks": [OLD_GUIDELLM]},
        {"metadata": {"version": 2}, "benchmarks": [NEW_GUIDELLM]},
        {"records": AIPERF_RECORDS | {"ttft": {"avg": 50, "unit": "ms"}}, **AIPERF_CONFIG},
        {"time_to_first_token": {"avg": 0.05, "unit": "sec"}, **AIPERF_RECORDS, **AIPERF_CONFIG},
    ],
)
def test_each_tool_tells_the_same_story(save, document):
    [run] = read_runs(save(document))
    assert run.workload == api.Workload(name="result.json", input_len=500, output_len=100, concurrency=4, requests=40)
    assert (run.measured, run.server["model"]) == (Means(50, 8, 450), MODEL)


def test_json_lines_hold_a_run_each_with_the_servers_arguments(save):
    first, second = read_runs(save(SGLANG, SGLANG | {"request_rate": 3, "max_concurrency": None}))
    assert first.server == {"model": MODEL, "engine": "sglang", "engine_version": "0.5.8", "tp": 2, "kv_dtype": "fp8"}
    assert (second.workload.name, second.workload.rate, second.workload.concurrency) == ("result.json #2", 3, None)


def test_a_detailed_result_supplies_each_requests_lengths(save):
    [run] = read_runs(save(VLLM | {"input_lens": [100, 900] * 20 + [7], "output_lens": [100] * 40 + [0]}))
    assert (run.workload.mean_input, run.workload.longest) == (500, 1000)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (json.dumps(VLLM)[:90], "truncated"),
        (json.dumps(VLLM) + "\n" + json.dumps(VLLM)[:90], "line 2: the file is truncated"),
        ({"hello": 1}, "not a result of"),
        (VLLM | {"completed": 0}, "Did any request succeed"),
        (VLLM | {"completed": 10**9}, "requests must be between"),
        (VLLM | {"tp": "two", "gpu": "l40s"}, "impossible set-up"),
        ({"metadata": {"version": 9}, "benchmarks": []}, "newer"),
        ({"benchmarks": [None]}, "missing"),
        (VLLM, "add --gpu"),
    ],
)
def test_a_bad_result_names_its_fault(save, capsys, document, cause):
    assert main(["validate", str(save(document))]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert message.count("\n") == 1


def test_the_prediction_is_the_plan_of_the_same_run(save, capsys):
    assert main(["validate", str(save(VLLM)), "--gpu", "l40s", "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    planned = api.plan(MODEL, "l40s", api.Workload(input_len=500, output_len=100, concurrency=4, requests=40))
    assert run["metrics"]["tpot_ms"]["predicted"] == planned.tpot_ms.mean
    assert run["metrics"]["tpot_ms"]["error"] == pytest.approx(planned.tpot_ms.mean / 8 - 1)
    assert "Assuming --tp 1" in run["warnings"][0]


def test_a_terminal_is_asked_for_what_the_file_lacks(save, capsys, monkeypatch):
    monkeypatch.setattr(validate, "_can_ask", lambda: True)
    monkeypatch.setattr("click.prompt", lambda question, **_: "l40s" if "GPU" in question else "2")
    assert main(["validate", str(save(VLLM))]) == 0
    assert "l40s, bf16, TP 2" in capsys.readouterr().out


def test_the_benchmark_that_a_plan_prints_records_its_set_up(save):
    setup = api.Setup(tp=2, weights="fp8", kv_dtype="fp8", engine_version="0.30")
    words = shlex.split(api.plan(MODEL, "l40s", setup=setup).launch.benchmark_tool)
    metadata = dict(word.split("=") for word in words[words.index("--metadata") + 1 :])
    benchmark = benchmark_of(read_runs(save(VLLM | metadata))[0], {})
    deployment = benchmark.deployment
    assert (deployment.gpu.id, deployment.parallelism.tp, deployment.model.weights, benchmark.assumed) == (
        "l40s",
        2,
        "fp8",
        (),
    )


def test_what_the_server_did_beyond_the_forecast_is_named(save, capsys):
    path = save(VLLM | {"server_info": {"dp_size": 2, "speculative_algorithm": "EAGLE"}})
    assert main(["validate", str(path), "--gpu", "h100-sxm"]) == 0
    warnings = capsys.readouterr().err
    assert "ran with data parallelism" in warnings
    assert "ran with speculative decoding" in warnings


def test_options_for_files_are_refused_with_a_model(capsys):
    assert main(["validate", MODEL, "--fit"]) == 2
    assert "--fit is for benchmark files" in capsys.readouterr().err


def test_aiperf_gives_its_load_in_phases_and_warm_ups_do_not_count(save):
    phases = [{"name": "warmup", "concurrency": 1}, {"name": "profiling", "type": "concurrency", "concurrency": 4}]
    config = {"input_config": {"models": {"items": [{"name": MODEL}]}, "phases": phases}}
    [run] = read_runs(save(AIPERF_RECORDS | config))
    assert (run.workload.concurrency, run.server["model"]) == (4, MODEL)
    with pytest.raises(api.InputError, match="one phase at a time"):
        read_runs(save(AIPERF_RECORDS | {"input_config": {"phases": phases[1:] * 2}}))


@pytest.mark.parametrize(
    "document", [VLLM | {"num_prompts": 50}, AIPERF_RECORDS | AIPERF_CONFIG | {"error_request_count": {"avg": 10}}]
)
def test_failed_requests_are_counted_aloud(save, capsys, document):
    assert main(["validate", str(save(document)), "--gpu", "l40s"]) == 0
    assert "10 of 50 requests failed" in " ".join(capsys.readouterr().err.split())


def test_a_saved_terminal_reads_like_the_result_file(save):
    figures = {
        "Successful requests": 40,
        "Total input tokens": 20_000,
        "Total generated tokens": 4000,
        "Output token throughput (tok/s)": "450.00",
        "Peak output token throughput (tok/s)": "900.00",
        "Mean TTFT (ms)": "50.00",
        "Mean TPOT (ms)": "8.00",
    }
    table = "".join(f"{label + ':':<41}{value}\r\n" for label, value in figures.items())
    text = f"Maximum request concurrency: 4\n{' Serving Benchmark Result ':=^50}\n{table}{'=' * 50}\n$ "
    [printed], [written] = read_runs(save(text)), read_runs(save(VLLM))
    assert (printed.workload, printed.measured) == (written.workload, written.measured)


def test_sglangs_ranks_and_speculation_are_read_from_its_record(save):
    server = {"model_path": "deepseek-ai/DeepSeek-V3", "tp_size": 8, "dp_size": 8, "enable_dp_attention": True}
    server |= {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 3, "max_running_requests": 64}
    server["speculative_draft_model_path"] = server["model_path"]
    (run,) = read_runs(save(SGLANG | {"server_info": server, "accept_length": 2.2}))
    setup = benchmark_of(run, {"gpu": "b200"}).deployment.setup
    assert (setup.tp, setup.dp_attention, setup.max_num_seqs, run.unmodelled) == (1, 8, 8, ())
    assert (setup.speculative, setup.draft_tokens, setup.acceptance_length) == ("mtp", 2, 2.2)


def test_the_api_gives_a_row_for_each_run(save):
    table = api.validate(save(VLLM, VLLM), gpu="h100-sxm").to_frame()
    assert table["metrics.tpot_ms.measured"].tolist() == [8, 8]
