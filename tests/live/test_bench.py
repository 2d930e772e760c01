"""`bench` against stand-ins. Their speed is not the point: these tests are of what is sent, read, kept and refused."""

import asyncio
import json
import signal
import subprocess
import sys
import time

import pytest
from aiohttp import web
from real_vllm import free_port
from stand_in import CONTEXT, MODEL, POOL, event, standing_in, stream

from roofcast.cli.app import main
from roofcast.roofline import api
from roofcast.server import bench as loading, client, load

KEY = "sk-do-not-repeat"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(loading, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(load, "_BUSY_CLIENT", 2.0)  # the stand-in shares this process


@pytest.fixture
def bench(capsys):
    def bench(url, *more):
        code = main(["bench", url, "--gpu", "l40s", "--duration", "1.5s", "--json", *map(str, more)])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out else None, err

    return bench


def test_vllm_is_read_loaded_and_its_runs_are_saved_for_validate(bench, tmp_path, monkeypatch, home):
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    (log := tmp_path / "log").write_bytes(b"non-default args: {'max_num_batched_tokens': 1024}\r\n\xff\r\n")
    with standing_in(key=KEY) as server:
        more = "--log", log, "--max-model-len", 4096, "--link", "pcie4", "--fit", "-o", tmp_path / "page.html"
        _, found, err = bench(f"{server.url}/v1/", *more)
    facts, origins = found["server"], found["server"]["origins"]
    assert {
        name: (facts[name], origins[name])
        for name in ("kv_pool_tokens", "max_model_len", "max_num_batched_tokens", "link", "kv_dtype")
    } == {
        "kv_pool_tokens": (POOL, "the server"),
        "max_model_len": (CONTEXT, "the server"),
        "max_num_batched_tokens": (1024, "its log"),
        "link": ("pcie4", "your options"),
        "kv_dtype": ("bf16", "assumed"),
    }
    assert "You gave --max-model-len 4096" in err
    assert {path for method, path in server.seen if method != "GET"} == {"/v1/completions"}
    assert len({tuple(prompt[:8]) for prompt in server.prompts}) == len(server.prompts)
    runs = api.read_runs(found["runs_file"])
    assert [run.workload.name for run in runs] == [run["run"] for run in found["runs"]]
    assert [run.workload.name for run in runs if run.is_held_out] == ["open loop"]
    assert all(run.workload.mean_length <= CONTEXT for run in runs)
    assert runs[0].workload.mean_output >= 16  # of four chunks
    assert (home / "fits" / f"{found['name']}.json").exists()
    assert "Measured points" in (tmp_path / "page.html").read_text()
    assert not any(KEY in text for text in (err, *(path.read_text() for path in home.rglob("*.json*"))))
    assert api.plan(MODEL, "l40s", setup=api.Setup(use_fit=found["name"])).memory.kv_pool_tokens == POOL


@pytest.mark.parametrize(
    ("engine", "said"),
    [
        (
            "sglang",
            {"kv_pool_tokens": POOL, "max_num_seqs": 48, "max_num_batched_tokens": 4096, "engine_version": "1.0.1"},
        ),
        ("trtllm", {"engine_version": "1.2.0", "checkpoint": "Qwen3-8B"}),
    ],
)
def test_each_dialect_is_read(bench, engine, said, home):
    with standing_in(engine) as server:
        _, found, _ = bench(server.url)
    facts = found["server"]
    assert (
        said.items()
        <= {name: facts[name] for name, origin in facts["origins"].items() if origin == "the server"}.items()
    )
    assert (facts["engine"], ("GET", "/metrics") in server.seen) == (engine, engine == "sglang")
    assert "never to be stored" not in next(home.rglob("*.jsonl")).read_text()


@pytest.mark.parametrize(("target", "met"), [("10s", True), ("1", False)])
def test_a_workload_is_replayed_and_judged(bench, target, met):
    load = "--rate", 30, "--requests", 12, "--input-len", 200, "--output-len", 8, "--shared-prefix", 64
    with standing_in() as server:
        code, found, _ = bench(server.url, *load, "--ttft-slo", target)
    [replay] = found["replays"]
    assert (not replay["problems"], met or code == 1) == (met, True)
    assert [len({tuple(prompt[:end]) for prompt in server.prompts[-12:]}) for end in (64, 65)] == [1, 12]


async def cuts_replies(server, request, body):
    return await server.complete(request, body["max_tokens"] - 1)


async def has_other_users(server, request, body):
    server.counts["requests"] += 1


async def errs_in_the_stream(server, request, body):
    response = await stream(request)
    await response.write(event({"error": {"message": f"bad id, with {request.headers.get('Authorization')}"}}))
    return response


async def never_ends(server, request, body):
    response = await stream(request)
    while True:
        await response.write(event({"choices": [{"text": "x" * 10_000}]}))
        await asyncio.sleep(0)


async def never_answers(server, request, body):
    await asyncio.Event().wait()


async def refuses(server, request, body):
    return web.json_response({"message": "no such\nmodel"}, status=404)


async def hangs_up(server, request, body):
    return await stream(request)


def elsewhere():
    return web.Response(status=307, headers={"Location": "/elsewhere"})


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"fault": cuts_replies}, "replies short"),
        ({"fault": has_other_users}, "served others during it"),
        ({"fault": errs_in_the_stream}, "A stream held an error"),
        ({"fault": never_ends}, "far more than was asked"),
        ({"fault": never_answers}, "finished no request"),
        ({"fault": refuses}, "HTTP 404"),
        ({"fault": hangs_up}, "without a count"),
        ({"key": "another"}, "Check the key"),
        ({"engine": "ollama"}, "is not vLLM"),
        ({"pages": {"/v1/models": "<html>"}}, "lists no model"),
        ({"pages": {"/v1/models": elsewhere}}, "does not follow"),
        ({"pages": {"/v1/models": " " * (client.MOST_BYTES + 1)}}, "over 16 MiB"),
    ],
)
def test_a_faulty_server_gets_one_clear_line(bench, monkeypatch, server, cause):
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    monkeypatch.setattr(loading, "FIRST_REPLY_SECONDS", 0.3 if server.get("fault") is never_answers else 30)
    with standing_in(**server) as running:
        code, _, err = bench(running.url)
    [line] = [line for line in err.splitlines() if "finished runs" not in line]
    assert (code, cause in line, KEY in line) == (2, True, False)
    assert ("GET", "/elsewhere") not in running.seen


def test_a_dead_server_gets_one_clear_line(bench):
    code, _, err = bench(f"127.0.0.1:{free_port()}")
    assert (code, err.count("\n"), "Cannot connect" in err) == (2, 1, True)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--model", "Qwen3-32B"], "which is not Qwen3-32B"),
        (["--engine", "sglang"], "The server is vllm"),
        (["--ttft-slo", "1s"], "needs a load"),
        (["--rate", 1, "--input-len", 3000], "the server takes 2,048"),
        (["--no-load", "--fit"], "--fit needs a load"),
        (["--runs", __file__], "exists already"),
        (["-o", "page.txt"], "end its name with .html"),
    ],
)
def test_bad_options_are_refused_before_any_load(bench, more, cause):
    with standing_in() as server:
        code, _, err = bench(server.url, *more)
    assert (code, cause in err, server.prompts) == (2, True, [])


@pytest.mark.parametrize("pages", [{}, {"/metrics": ""}])
def test_a_server_that_may_have_other_users_is_not_loaded(bench, pages):
    with standing_in(pages=pages) as server:
        server.counts["running"] = 1
        code, _, err = bench(server.url)
    assert (code, "--even-if-busy" in err, server.prompts) == (2, True, [])


def test_a_saturated_client_is_not_taken_for_the_server(bench, monkeypatch):
    monkeypatch.setattr(load, "_BUSY_CLIENT", 0.0)
    with standing_in() as server:
        assert "own client was" in bench(server.url)[2]


def scrapes(waiting, pool_use, preemptions, tpot_s):
    """Two reads of a server that finished 5 requests of 1,000 and 200 tokens between them."""
    for reads in (1, 2):
        figures = {"num_requests_running": 128, "num_requests_waiting": waiting, "kv_cache_usage_perc": pool_use}
        totals = {"request_success_total": 5, "num_preemptions_total": preemptions}
        for name, mean in {
            "request_prompt_tokens": 1000,
            "request_generation_tokens": 200,
            "time_to_first_token_seconds": 6,
            "inter_token_latency_seconds": tpot_s,
        }.items():
            totals |= {f"{name}_count": 5, f"{name}_sum": 5 * mean}
        figures |= {name: reads * value for name, value in totals.items()}
        yield "".join(f'vllm:{name}{{model_name="{MODEL}"}} {value}\n' for name, value in figures.items())


@pytest.mark.parametrize(
    ("state", "fault", "limit"),
    [((40, 0.99, 360, 0.1), "small KV pool", "KV pool"), ((40, 0.5, 0, 0.3), "slow steps", "sequence limit")],
)
def test_no_load_diagnoses_from_the_metrics_alone(bench, state, fault, limit):
    first, second = scrapes(*state)
    reads = iter([first, first, second])
    with standing_in(pages={"/metrics": lambda: next(reads)}) as server:
        code, found, _ = bench(server.url, "--no-load", "--duration", "1s")
    diagnosis, seen = found["diagnosis"], found["measured"]["observed"]
    assert (code, diagnosis["faults"][0]["name"], diagnosis["limit"]) == (1, fault, limit)
    assert (seen["ttft_ms"], seen["preemptions"], {method for method, _ in server.seen}) == (6000, state[2], {"GET"})


def test_ctrl_c_cancels_the_requests_and_keeps_the_finished_runs(tmp_path):
    runs = tmp_path / "runs.jsonl"

    async def hangs_after_a_run(server, request, body):
        return await server.complete(request, 10**6) if runs.exists() else None

    with standing_in(fault=hangs_after_a_run) as server:
        command = [
            sys.executable,
            "-m",
            "roofcast.cli",
            "bench",
            server.url,
            "--gpu=l40s",
            "--duration=2s",
            f"--runs={runs}",
        ]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (runs.exists() and server.counts["running"]):
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            err = process.communicate(timeout=60)[1]
        while server.counts["running"] and process.returncode == 130:
            time.sleep(0.02)
    assert (process.returncode, err.count("\n"), str(runs) in err) == (130, 1, True)
    assert [run.workload.name for run in api.read_runs(runs)] == ["one user"]
