"""The layouts that a job is offered, and the load that their servers are set up for."""

import pytest

from roofcast.roofline import api
from roofcast.roofline.engines.layouts import layouts_to_search

GGUF = {"weights": "q4_k_m", "input_len": 200, "output_len": 100}


def plan(model="Qwen3-8B", gpu="l40s", **options):
    return api.solve(api.Job.of(model, **options), gpu).plan


def slots(plan):
    words = plan.launch.command.split()
    return int(words[words.index("-np") + 1])


def test_a_quiet_server_reserves_few_slots_and_a_batch_job_many():
    assert slots(plan(**GGUF, rate=0.01)) < 10
    assert slots(plan(**GGUF, batch_requests=100_000)) >= 64


def test_break_even_is_not_held_to_the_slots_of_todays_traffic():
    prices = {"price": 1, "api_output": 0.5, "api_input": 0.1}
    same_bill = 1 / 3600 / ((200 * 0.1 + 100 * 0.5) / 1e6)
    assert plan(**GGUF, rate=0.01, **prices).cost.break_even_rate == pytest.approx(same_bill)


def test_a_logs_spike_gets_a_slot_for_each_request(tmp_path):
    times = sorted([*range(0, 6000, 30), *[3001] * 40])
    (log := tmp_path / "log.csv").write_text(
        "timestamp,input_tokens,output_tokens\n" + "".join(f"{t},200,40\n" for t in times)
    )
    assert slots(plan(weights="q4_k_m", trace=api.read_trace(log), replicas=1)) >= 40


def test_llama_cpp_spreads_layers_over_cards_whether_or_not_tp_1_is_given():
    assert {plan("Llama-3.3-70B-Instruct", "l4", weights="q4_k_m", tp=tp).layout.pp for tp in (None, 1)} == {2}


def test_a_given_number_of_cards_may_form_a_pipeline_across_nodes():
    deployment = api.Setup().deploy(api.load_model("Qwen3-8B"), api.calibrate("l40s").gpu, 4096)
    assert {each.parallelism.pp for each in layouts_to_search(deployment, node_size=1, gpus=2)} == {1, 2}
