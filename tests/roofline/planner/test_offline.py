"""Batch jobs."""

import json

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

ONE_GPU = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 250}
OWNED = {"purchase_price": 8760.0, "lifetime_years": 2, "electricity_price": 0.2}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **ONE_GPU | options), gpu).plan


def test_a_batch_job_takes_the_fewest_gpus_that_end_in_time():
    job = {"batch_requests": 500_000, "deadline": 8 * 3600, "gpu_hour": 2.0}
    result = plan(**job)
    run, gpus = result.batch, result.fleet.gpus
    assert run.hours_low < run.hours <= 8
    assert run.cost == pytest.approx(2 * gpus * run.hours)
    assert "deadline" in plan(**job, replicas=gpus - 1).problems[0]
    saturated = plan(concurrency=result.requests_that_fit, length_spread=0.05)
    assert run.hours == pytest.approx(500_000 / (gpus * saturated.requests_per_s) / 3600, rel=0.1)


def test_a_small_job_runs_at_its_own_speed_and_is_set_against_the_api(capsys):
    assert plan(batch_requests=1).batch.output_tok_s == pytest.approx(plan().output_tok_s.mean, rel=0.02)
    job = "l40s --model Qwen3-8B --tp 1 --pp 1 --batch-requests 10k --output-len 100 --price 1 --api-price 0.01"
    assert main(["compare", *job.split()]) == 0
    assert "cheapest is the API, at 0.0100 for the job" in capsys.readouterr().out
    assert main(["compare", *job.split(), "--csv"]) == 0
    assert "serving.batch.api_cost" in capsys.readouterr().out


def test_a_reply_of_one_token_is_as_sure_as_its_first_token():
    result = plan(output_len=1, concurrency=4)
    assert (result.latency_ms.low, result.latency_ms.high) == pytest.approx((result.ttft_ms.low, result.ttft_ms.high))


def test_a_cell_of_prices_is_a_list_for_several_cards_and_a_number_for_one(tmp_path, capsys):
    (path := tmp_path / "cases.csv").write_text("model;gpu;price\nQwen3-8B;l40s,h100-sxm;1,3\nQwen3-8B;l40s;1,3\n")
    assert main(["plan", "--cases", str(path), "--json"]) == 0
    assert [each["cost"]["per_hour"] for each in json.loads(capsys.readouterr().out)] == [1, 1.3]


def test_a_short_deadline_allows_for_the_last_reply():
    alone = plan().latency_ms.mean / 1e3
    assert plan(batch_requests=1, deadline=60).batch.hours * 3600 == pytest.approx(alone, rel=0.02)
    assert plan(batch_requests=100, deadline=alone + 2).batch.hours * 3600 <= alone + 2
    with pytest.raises(api.InfeasibleError, match="One request alone"):
        plan(batch_requests=100, deadline=alone / 2)


def test_a_batch_job_takes_only_lengths_from_a_log(tmp_path):
    (path := tmp_path / "log.csv").write_text("prompt_tokens,completion_tokens\n" + "750,250\n" * 3)
    logged = plan(batch_requests=10_000, trace=path, input_len=None, output_len=None)
    assert logged.batch.hours == pytest.approx(plan(batch_requests=10_000).batch.hours, rel=0.05)
