"""Whole commands, start-up included, as multiples of `python -c "import pandas"` in the same run.

Run as `pytest benchmarks/test_planner_speed.py`. Each figure is the best of a few rounds.
"""

import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

SUPPORT_BOT = "Qwen3-32B --weights fp8 --rate 12 --input-len 700 --input-p95 2800 --output-len 300"


@pytest.fixture
def python(benchmark, tmp_path, capsys):
    """Times Python with some arguments, holds it to `most` imports of pandas, and returns what it printed."""
    environment = os.environ | {"ROOFCAST_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, as pandas does
    yardsticks = []

    def run(*arguments):
        with subprocess.Popen(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        ) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        benchmark.extra_info["peak_mb"] = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return output

    def time_the_yardstick():
        for _ in range(2):
            start = time.perf_counter()
            run("-c", "import pandas")
            yardsticks.append(time.perf_counter() - start)

    def timed(*arguments, most, rounds=5):
        output = benchmark.pedantic(lambda: run(*arguments), setup=time_the_yardstick, rounds=rounds)
        assert benchmark.extra_info["peak_mb"] < 1000
        if not benchmark.disabled:
            ratio = benchmark.extra_info["imports_of_pandas"] = benchmark.stats["min"] / min(yardsticks)
            with capsys.disabled():
                print(f"\n{benchmark.name}: {benchmark.stats['min']:.2f} s, or {ratio:.2f}x, of at most {most}x")
            assert ratio <= most
        return output

    return timed


@pytest.fixture
def plan(python):
    return lambda words, **budget: json.loads(python("-m", "roofcast.cli", "plan", *words.split(), "--json", **budget))


ONE_REPLICA = "Llama-3.1-70B --gpu h100-sxm --concurrency 64 --length-spread 0.1"


def test_one_plan(plan):
    assert plan(ONE_REPLICA, most=0.75)["tpot_ms"]["mean"] > 0


def test_one_plan_in_words(python):
    assert b"TPOT" in python("-m", "roofcast.cli", "plan", *ONE_REPLICA.split(), most=0.75)


@pytest.mark.parametrize("gpu", ["h100-sxm", "l40s", "rtx-pro-6000-server"])
def test_fleet_search(plan, gpu):
    assert plan(f"{SUPPORT_BOT} --gpu {gpu} --ttft-slo 1s --tpot-slo 50", most=3)["fleet"]["gpus"] > 1


def test_three_cards_compared_with_prices(python):
    words = "h100-sxm l40s rtx-pro-6000-server --model Qwen3-32B --weights fp8 --rate 14 --input-len 700"
    words += " --output-len 300 --price 2.50,0.90,1.80 --json"
    assert len(json.loads(python("-m", "roofcast.cli", "compare", *words.split(), most=4))["ranking"]) == 3


def test_a_chat_fleet_with_a_price(plan):
    chats = "Qwen3-32B --weights fp8 --rate 20 --input-len 700 --input-p95 2000 --output-len 300 --turns 6"
    chats += " --think-time 20s --shared-prefix 400 --router prefix --ttft-slo 1s --tpot-slo 50 --price 2.5"
    assert plan(f"{chats} --gpu h100-sxm", most=10, rounds=3)["fleet"]["gpus_high"] > 1


def test_300_cases(plan, tmp_path):
    models, cards = ["Qwen3-8B", "Qwen3-32B", "Qwen3-30B-A3B"], ["h100-sxm", "h200-sxm", "b200", "a100-sxm-80"]
    cases = itertools.product(models, cards, [256, 1024, 2048, 4096, 8192], [4, 16, 32, 64, 128])
    rows = "".join(f"{model},{gpu},{prompt},{users},{10 * users}\n" for model, gpu, prompt, users in cases)
    (tmp_path / "cases.csv").write_text(f"model,gpu,input_len,concurrency,requests\n{rows}")
    answers = plan("--cases cases.csv --length-spread 0.1", most=60, rounds=1)
    assert sum("tpot_ms" in answer for answer in answers) == 300


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_million_row_trace(python, tmp_path, name):
    random, rows = np.random.default_rng(0), 1_000_000
    times = np.datetime64("2025-01-01") + random.exponential(50, rows).cumsum().astype("timedelta64[ms]")
    lengths = random.lognormal((6.5, 5), 0.7, (rows, 2)).astype(int) + 1
    as_csv = name.endswith(".csv")
    line = "{},{},{}\n" if as_csv else '{{"timestamp": "{}", "prompt_tokens": {}, "completion_tokens": {}}}\n'
    with (tmp_path / name).open("w") as file:
        file.write("timestamp,prompt_tokens,completion_tokens\n" if as_csv else "")
        file.writelines(line.format(time, *pair) for time, pair in zip(times, lengths, strict=True))
    script = f"from roofcast.roofline import api; print(api.read_trace({name!r}).rate)"
    assert float(python("-c", script, most=5, rounds=3)) == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize("requests", [10_000, 100_000])
def test_cost_follows_the_requests_simulated(plan, requests):
    load = f"--concurrency 64 --length-spread 0.5 --requests {requests}"
    assert plan(f"Qwen3-8B --gpu h100-sxm {load}", most=2 + requests / 5_000, rounds=1)["tpot_ms"]["mean"] > 0


def test_a_search_for_hundreds_of_replicas(plan):
    load = SUPPORT_BOT.replace("--rate 12", "--rate 300")
    assert plan(f"{load} --gpu l40s --ttft-slo 1s --tpot-slo 50", most=10, rounds=2)["fleet"]["replicas"] > 200
