"""Whole `roofcast plan` commands, start-up included: `pytest benchmarks/test_planner_speed.py`."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

SUPPORT_BOT = "Qwen3-32B --weights fp8 --rate 12 --input-len 700 --input-p95 2800 --output-len 300"


@pytest.fixture
def plan(benchmark, tmp_path):
    """Times the command, holds it to its budgets, and returns its answer."""

    def run(words):
        command = [sys.executable, "-m", "roofcast.cli", "plan", *words, "--json"]
        environment = os.environ | {"ROOFCAST_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        benchmark.extra_info["peak_mb"] = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return json.loads(output)

    def timed(arguments, *, seconds, rounds=3):
        answer = benchmark.pedantic(run, (arguments.split(),), rounds=rounds)
        assert benchmark.disabled or benchmark.stats["min"] < seconds
        assert benchmark.extra_info["peak_mb"] < 1000
        return answer

    return timed


def test_one_replica(plan):
    assert plan("Llama-3.1-70B --gpu h100-sxm --concurrency 64 --length-spread 0.1", seconds=1)["tpot_ms"]["mean"] > 0


@pytest.mark.parametrize("gpu", ["h100-sxm", "l40s", "rtx-pro-6000-server"])
def test_fleet_search(plan, gpu):
    assert plan(f"{SUPPORT_BOT} --gpu {gpu} --ttft-slo 1s --tpot-slo 50", seconds=3)["fleet"]["gpus"] > 1


def test_300_cases(plan, tmp_path):
    models, cards = ["Qwen3-8B", "Qwen3-32B", "Qwen3-30B-A3B"], ["h100-sxm", "h200-sxm", "b200", "a100-sxm-80"]
    cases = itertools.product(models, cards, [256, 1024, 2048, 4096, 8192], [4, 16, 32, 64, 128])
    rows = "".join(f"{model},{gpu},{prompt},{users},{10 * users}\n" for model, gpu, prompt, users in cases)
    (tmp_path / "cases.csv").write_text(f"model,gpu,input_len,concurrency,requests\n{rows}")
    answers = plan("--cases cases.csv --length-spread 0.1", seconds=30, rounds=1)
    assert sum("tpot_ms" in answer for answer in answers) == 300


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_million_row_trace(plan, tmp_path, name):
    random, rows = np.random.default_rng(0), 1_000_000
    times = np.datetime64("2025-01-01") + random.exponential(50, rows).cumsum().astype("timedelta64[ms]")
    lengths = random.lognormal((6.5, 5), 0.7, (rows, 2)).astype(int) + 1
    as_csv = name.endswith(".csv")
    line = "{},{},{}\n" if as_csv else '{{"timestamp": "{}", "prompt_tokens": {}, "completion_tokens": {}}}\n'
    with (tmp_path / name).open("w") as file:
        file.write("timestamp,prompt_tokens,completion_tokens\n" if as_csv else "")
        file.writelines(line.format(time, *pair) for time, pair in zip(times, lengths, strict=True))
    assert plan(f"Qwen3-8B --gpu h100-sxm --trace {name}", seconds=30, rounds=1)["load"]["rate"] > 20


@pytest.mark.parametrize("requests", [10_000, 100_000])
def test_cost_follows_the_requests_simulated(plan, requests):
    load = f"--concurrency 64 --length-spread 0.5 --requests {requests}"
    assert plan(f"Qwen3-8B --gpu h100-sxm {load}", seconds=1 + requests / 10_000, rounds=1)["tpot_ms"]["mean"] > 0
