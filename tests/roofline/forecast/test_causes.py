"""The host, a mixed step, the link, and ranges that come from them."""

import pytest

from roofcast.roofline import api


def solve(model="Qwen3-8B", gpu="h100-sxm", **options):
    return api.solve(api.Job.of(model, **options), gpu)


def test_a_short_prompt_adds_little_to_a_step_that_reads_every_expert():
    steps = solve("mistralai/Mixtral-8x7B-Instruct-v0.1", tp=2).chosen.replica.step_model
    assert 1 < steps.seconds(64, 700, [(16, 0)]) / steps.seconds(64, 700, ()) < 1.1


def test_a_host_that_is_the_limit_is_named_and_makes_cards_tie():
    load = {"concurrency": 512, "requests": 512, "input_len": 32, "output_len": 2000, "max_num_seqs": 512, "tp": 1}
    cards = api.compare(["h200-sxm", "b200"], "Qwen3-0.6B", **load)
    plans = [outcome.plan for outcome in cards.outcomes]
    overheads = cards.outcomes[0].solution.chosen.replica.overheads
    each_token_ms = (overheads.detokenise_us + overheads.stream_us) / 1e3
    assert [plan.tpot_ms.mean for plan in plans] == pytest.approx([512 * each_token_ms] * 2, rel=0.2)
    assert ({plan.limit for plan in plans}, len(cards.tied)) == ({"API server"}, 2)
    assert solve("Qwen3-0.6B", "b200", **load, api_server_count=4).plan.tpot_ms.mean < 0.7 * plans[1].tpot_ms.mean


def test_cards_without_peer_access_pay_for_all_reduce_in_proportion_to_their_link():
    def ttft(**link):
        return solve(gpu="rtx-4090", tp=2, input_len=2000, **link).plan.ttft_ms.mean

    assert ttft(link="pcie3") > 1.1 * ttft() > 1.1 * ttft(p2p="on")


def test_a_closed_loops_ranges_agree_with_littles_law():
    plan = solve(concurrency=32, input_len=64, output_len=500).plan
    latency, tokens = plan.latency_ms, plan.output_tok_s
    assert (tokens.low * latency.high, tokens.high * latency.low) == pytest.approx([32 * 500 * 1e3] * 2, rel=0.01)


def test_a_range_opens_up_near_saturation():
    capacity = solve(rate=1, replicas=1).plan.fleet.replica_capacity
    light, heavy = (solve(rate=share * capacity, replicas=1).plan.ttft_ms for share in (0.2, 0.9))
    assert heavy.high / heavy.low > 2 * light.high / light.low


def test_cards_tie_only_when_the_range_of_their_ratio_holds_one():
    load = {"concurrency": 8, "input_len": 200, "output_len": 400, "tp": 1}
    apart = api.compare(["h100-sxm", "h200-sxm"], "Qwen3-30B-A3B", **load)
    slow, fast = (outcome.plan.latency_ms for outcome in apart.outcomes)
    assert slow.low < fast.high
    assert [outcome.plan.layout.gpu for outcome in apart.tied] == ["h200-sxm"]
    assert (
        len(
            api.compare(["h100-sxm", "h200-sxm"], "Qwen3-30B-A3B", **load, price=[1, slow.mean / fast.mean * 1.02]).tied
        )
        == 2
    )
