"""Each benchmark that a plan prints, run on a server that does what roofcast forecasts, validates with no error."""

import argparse
import json
import shlex

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

MODEL, GPU = "Qwen/Qwen3-8B", "h100-sxm"


def arguments_of(command):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ["random-input-len", "random-output-len", "random-prefix-len", "max-concurrency", "num-prompts"]:
        parser.add_argument(f"--{name}", type=int, default=0)
    for name, default in {"request-rate": None, "random-range-ratio": 0, "burstiness": 1}.items():
        parser.add_argument(f"--{name}", type=float, default=default)
    parser.add_argument("--metadata", nargs="*")
    return parser.parse_known_args(shlex.split(command))[0]


def run_benchmark(command):
    """What `vllm bench serve --save-result` would write. Its prefix comes on top of its input length."""
    traffic, _, command = command.rpartition(" && ")
    if command.startswith("for users"):
        command = command.split("; do ")[1].removesuffix("; done")
        command = command.replace("$((10 * users))", "40").replace("$users", "4")
    given = arguments_of(command)
    load = {"concurrency": given.max_concurrency or None, "requests": given.num_prompts}
    if traffic:
        assert main(shlex.split(traffic)[1:]) == 0
        load["trace"] = "planned-load.jsonl"
    else:
        load |= {"input_len": given.random_input_len + given.random_prefix_len, "output_len": given.random_output_len}
        load |= {"shared_prefix": given.random_prefix_len, "length_spread": given.random_range_ratio}
        load |= {"rate": given.request_rate, "burstiness": given.burstiness}
    served = api.solve(api.Job.of(MODEL, replicas=1, **load), GPU).plan
    return dict(pair.split("=", 1) for pair in given.metadata) | {
        "model_id": MODEL,
        "completed": given.num_prompts,
        "request_rate": given.request_rate or "inf",
        "burstiness": given.burstiness,
        "max_concurrency": given.max_concurrency or None,
        "total_input_tokens": served.load.input_len * given.num_prompts,
        "total_output_tokens": served.load.output_len * given.num_prompts,
        "mean_ttft_ms": served.ttft_ms.mean,
        "mean_tpot_ms": served.tpot_ms.mean,
        "output_throughput": served.output_tok_s.mean,
    }


@pytest.mark.parametrize(
    "traffic",
    [
        {"concurrency": 16},
        {"rate": 12, "input_len": 6000, "shared_prefix": 5500},
        {"rate": 8, "input_p95": 3000, "burstiness": 0.5},
        {"rate": 6, "turns": 4, "input_len": 500, "shared_prefix": 2000},
        {"concurrency": 24, "input_len": 4000, "cache_hit": 0.8},
    ],
    ids=str,
)
def test_every_printed_benchmark_is_read_back_as_it_ran(tmp_path, monkeypatch, traffic):
    monkeypatch.chdir(tmp_path)
    plan = api.solve(api.Job.of(MODEL, replicas=1, **traffic), GPU).plan
    for name, command in plan.launch.benchmarks.items():
        (tmp_path / "result.json").write_text(json.dumps(run_benchmark(command)))
        [validation] = api.validate("result.json")
        # A trace is one draw of the traffic, and `validate` makes another.
        allowed = 0.12 if "roofcast traffic" in command else 0.01
        assert validation.metrics["tpot_ms"].error == pytest.approx(0, abs=allowed), name


def test_a_paced_run_with_no_record_of_its_load_is_not_taken_as_sent_at_once(tmp_path):
    result = {"completed": 300, "total_input_tokens": 30_000, "total_output_tokens": 30_000, "mean_tpot_ms": 7}
    result |= {"request_rate": "inf", "request_throughput": 4.0, "max_concurrent_requests": 9}
    (tmp_path / "result.json").write_text(json.dumps(result))
    [run] = api.read_runs(tmp_path / "result.json")
    assert (run.workload.rate, run.workload.concurrency) == (4, None)


def test_a_table_with_only_the_gap_between_tokens_gives_that_as_tpot(tmp_path):
    rows = {"Max request concurrency": 4, "Successful requests": 40, "Total input tokens": 20_000}
    rows |= {"Total generated tokens": 4000, "Output token throughput (tok/s)": 450, "Mean ITL (ms)": "8.25"}
    table = "".join(f"{label + ':':<41}{value}\n" for label, value in rows.items())
    (tmp_path / "run.log").write_text(f"{' Serving Benchmark Result ':=^50}\n{table}{'=' * 50}\n")
    assert api.read_runs(tmp_path / "run.log")[0].measured.tpot_ms == 8.25
