"""`simulate`, and the traces that `traffic` writes for it and for real servers."""

import json
import shlex

import numpy as np
import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

SERVER = ["--step-ms", "10,0.1", "--kv-pool-tokens", "1m"]


@pytest.fixture
def ask(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(0, "a", 100, 3), (5, "b", 50, 2), (1000, "a", 130, 2)]
    keys = "timestamp", "session_id", "input_length", "output_length"
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))

    def ask(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


def test_a_replay_worked_by_hand(ask):
    """Steps of 100, 1 + 50 and 2 tokens; then the 34 that are not cached, and 1."""
    result = ask("simulate", "chat.jsonl", *SERVER)
    assert result["ttft_ms"]["mean"] == pytest.approx((20 + 30.1 + 13.4) / 3)
    assert result["tpot_ms"]["mean"] == pytest.approx((25.3 / 2 + 10.2 + 10.1) / 3)
    assert (result["cache_hit_share"], result["preemptions"], result["duration_s"]) == pytest.approx(
        (96 / 280, 0, 1.0235)
    )


def test_clients_ignore_the_times(ask):
    assert ask("simulate", "chat.jsonl", *SERVER, "--concurrency", "1")["duration_s"] == pytest.approx(0.0888)


def test_in_words_it_says_what_it_read(ask, capsys):
    assert main(["simulate", "chat.jsonl", *SERVER]) == 0
    printed = capsys.readouterr().out
    assert "3 requests" in printed
    assert "34% of prompt tokens were cached" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (SERVER[2:], "--step-ms"),
        (SERVER[:2], "--kv-pool-tokens"),
        *((["--step-ms", bad, *SERVER[2:]], "BASE,PER_TOKEN") for bad in ("8", "8,x", "-1,1", "0,0", "nan,1", "1,2,3")),
        ([*SERVER[:3], "140"], "raise --kv-pool-tokens"),
        ([*SERVER, "--replicas", "5000"], "--replicas"),
    ],
)
def test_a_bad_replay_is_one_line(ask, capsys, words, cause):
    assert main(["simulate", "chat.jsonl", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def printed_trace(ask, *options):
    plan = ask("plan", "Qwen3-8B", "--gpu", "h100-sxm", *options)
    write, replay = plan["launch"]["benchmarks"]["the same, drawn as it was planned"].split(" && ")
    assert main(shlex.split(write)[1:]) == 0
    return plan, api.read_trace("planned-load.jsonl"), shlex.split(replay)


def test_the_printed_benchmarks_carry_the_rate_burstiness_prefix_and_tails(ask):
    load = "--rate 10 --burstiness 0.25 --shared-prefix 320 --input-len 1000 --input-p95 3000 --replicas 1"
    plan, trace, replay = printed_trace(ask, *load.split())
    gaps = np.diff(trace.arrivals)
    assert (trace.rate, trace.mean_prompt, np.percentile(trace.prompts, 95)) == pytest.approx(
        (10, 1000, 3000), rel=0.03
    )
    assert (gaps.std() / gaps.mean(), trace.reusable_share) == pytest.approx((2, 0.32), rel=0.15)
    assert replay[replay.index("--num-prompts") + 1] == str(len(trace.prompts))
    random = plan["launch"]["benchmarks"]["one replica's planned load"]
    for flag in ("--random-input-len 680", "--random-prefix-len 320", "--burstiness 0.25", "--request-rate 10"):
        assert flag in random


def test_a_written_chat_replays_with_its_reuse(ask):
    load = "--concurrency 8 --turns 5 --input-len 1600 --output-len 2 --replicas 2"
    plan, trace, replay = printed_trace(ask, *load.split())
    assert replay[replay.index("--max-concurrency") + 1] == "4"
    replayed = ask("simulate", "planned-load.jsonl", *SERVER, "--concurrency", "4")
    assert replayed["cache_hit_share"] == pytest.approx(plan["cache_hit_share"], abs=0.02)
    assert trace.mean_prompt == plan["load"]["input_len"]


def test_a_log_is_read_again_as_it_was_for_the_plan(ask, tmp_path):
    (tmp_path / "-my log.csv").write_text("at,a,b\n" + "".join(f"{500 * n},{100 + n},9\n" for n in range(240)))
    flags = "--trace=-my log.csv", "--trace-columns", "input=a,output=b,time=at", "--time-unit", "ms"
    _, trace, _ = printed_trace(ask, *flags)
    assert (trace.rate, trace.mean_prompt) == pytest.approx((2, 219.5), rel=0.02)
