"""`bench` against vLLM's real server. It takes ten minutes, and runs only if VLLM_PYTHON names a Python that has it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from real_vllm import vllm_serving

from roofcast.cli.app import main
from roofcast.roofline import api

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set VLLM_PYTHON, as docs/bench.md describes")

HEALTHY = {"base_ms": 21.5, "token_ms": 0.07, "sequence_ms": 0.02, "context_us": 0.18}  # much like an L40S


def slower(times):
    return {name: times * value for name, value in HEALTHY.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with vllm_serving(PYTHON, tmp_path_factory.mktemp("vllm"), "--max-model-len", 8192) as running:
        yield running


def bench(server, capsys, *more):
    code = main(["bench", server.url, "--gpu", "l40s", "--json", *map(str, more)])
    return code, json.loads(capsys.readouterr().out)


def vllm_bench(server, load):
    flags = {"random-input-len": load.input_len, "random-output-len": load.output_len, "num-prompts": load.requests}
    flags |= {"request-rate": load.rate} if load.rate else {"max-concurrency": load.concurrency}
    flags |= {"base-url": server.url, "model": server.model, "result-filename": server.folder / "result.json"}
    flags |= {"random-range-ratio": load.length_spread, "seed": load.input_len}
    command = [
        Path(PYTHON).with_name("vllm"),
        "bench",
        "serve",
        "--dataset-name=random",
        "--ignore-eos",
        "--save-result",
    ]
    subprocess.run([*command, *(f"--{k}={v}" for k, v in flags.items())], cwd=server.folder, env=server.env, check=True)
    return json.loads((server.folder / "result.json").read_text())


def test_a_fit_forecasts_loads_that_it_did_not_run(server, capsys):
    server.set_law(**slower(1.3))
    _, found = bench(server, capsys, "--fit")
    assert found["server"]["kv_pool_tokens"] == 24 * 2**30 // (2 * 32 * 8 * 128 * 2)
    for load in (
        api.Workload(concurrency=24, requests=120, input_len=700, output_len=150, length_spread=0.3),
        api.Workload(concurrency=6, requests=48, input_len=3000, output_len=100, length_spread=0.3),
    ):
        plan, real = api.plan(server.model, "l40s", load), vllm_bench(server, load)
        assert plan.memory.kv_pool_tokens == found["server"]["kv_pool_tokens"]
        bars = {("tpot_ms", "mean"): 0.04, ("tpot_ms", "p99"): 0.1, ("ttft_ms", "mean"): 0.1, ("ttft_ms", "p99"): 0.2}
        errors = {key: getattr(getattr(plan, key[0]), key[1]) / real[f"{key[1]}_{key[0]}"] - 1 for key in bars}
        with capsys.disabled():
            print({" ".join(key): f"{error:+.1%}" for key, error in errors.items()})
        assert all(abs(errors[key]) <= bar for key, bar in bars.items()), errors


@pytest.mark.parametrize(
    ("law", "faults"),
    [
        (HEALTHY, []),
        (HEALTHY | {"floor_ms": 50}, ["eager mode"]),
        (HEALTHY | {"sequence_ms": 1.0}, ["slow host"]),
        (slower(2.6), ["throttled card"]),
    ],
)
def test_a_planted_fault_is_named(server, capsys, law, faults):
    server.set_law(**law)
    code, found = bench(server, capsys, "--duration", "60s")
    assert ([fault["name"] for fault in found["diagnosis"]["faults"]], code) == (faults, len(faults))


def test_bad_settings_are_named(tmp_path, capsys):
    with vllm_serving(PYTHON, tmp_path, "--max-model-len", 8192, "--max-num-seqs", 8, pool_gib=2) as server:
        server.set_law(**HEALTHY)
        code, found = bench(server, capsys, "--duration", "60s")
    assert (found["server"]["max_num_seqs"], found["server"]["origins"]["max_num_seqs"]) == (8, "the load")
    assert ({fault["name"] for fault in found["diagnosis"]["faults"]}, code) == (
        {"small KV pool", "low sequence limit"},
        1,
    )
