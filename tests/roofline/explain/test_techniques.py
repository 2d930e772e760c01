"""Speculation, data-parallel attention, prefill workers and `--optimize`, against limits that are known beforehand."""

import json
import shlex

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

DENSE, MOE, MLA = "Qwen3-8B", "Qwen3-30B-A3B", "DeepSeek-V3"
SHORT = {"input_len": 256, "output_len": 64}
SPLIT = {"prefill_replicas": 1, "replicas": 1}


def plan(model=DENSE, gpu="h100-sxm", **options):
    return api.solve(api.Job.of(model, **SHORT | options), gpu).plan


def flag(command, name):
    words = shlex.split(command)
    return words[words.index(name) + 1]


@pytest.mark.parametrize("users", [1, 64])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (DENSE, {"speculative": "ngram"}),
        (DENSE, {"speculative": "draft", "draft_model": "Qwen3-0.6B"}),
        (MOE, {"speculative": "eagle3", "draft_tokens": 1}),
        ("Qwen3.5-35B-A3B", {"speculative": "mtp"}),
    ],
)
def test_drafts_that_are_never_accepted_only_cost(model, options, users):
    usual = {"concurrency": users, "weights": "fp8"}
    plain, wasted = plan(model, **usual), plan(model, **usual, **options, acceptance_length=1)
    assert wasted.tpot_ms.mean > plain.tpot_ms.mean
    assert wasted.output_tok_s.mean < plain.output_tok_s.mean
    assert wasted.speculation.stops_paying_at == 1


def test_twice_the_acceptance_halves_the_time_for_a_token():
    slow, fast = (plan(speculative="eagle3", acceptance_length=length).decode_step_ms for length in (1.5, 3))
    assert slow == pytest.approx(2 * fast, rel=0.01)


def test_a_draft_model_takes_its_weights_and_its_cache_from_the_pool():
    plain, drafted = plan().memory, plan(speculative="draft", draft_model="Qwen3-0.6B").memory
    assert drafted.weight_bytes - plain.weight_bytes == pytest.approx(2 * 596e6, rel=0.03)
    layers, drafts = 36 + 28, 3  # each layer has 8 KV heads of 128
    assert drafted.sequence_bytes(1024) == (1024 + drafts) * layers * 2 * 8 * 128 * 2


def test_an_assumed_acceptance_is_said_and_widens_the_range():
    assumed = plan(speculative="eagle3")
    stated = plan(speculative="eagle3", acceptance_length=assumed.speculation.acceptance_length)
    assert any("--acceptance-length" in note for note in assumed.notes)
    assert assumed.tpot_ms.low < stated.tpot_ms.low < stated.tpot_ms.high < assumed.tpot_ms.high


def test_speculation_pays_below_the_batch_that_is_named_and_not_above():
    drafts, varied = {"speculative": "eagle3", "acceptance_length": 1.8}, {"length_spread": 0.3}
    at = plan(**drafts).speculation.stops_paying_at
    for users, pays in ((at // 3, True), (2 * at, False)):
        drafted, plain = (plan(concurrency=users, **varied, **more).tpot_ms.mean for more in (drafts, {}))
        assert (drafted < plain) == pays


def test_one_rank_changes_nothing():
    assert plan(MOE, tp=2, dp_attention=1, concurrency=8) == plan(MOE, tp=2, concurrency=8)


def test_ranks_store_a_latent_cache_once_where_tp_copies_it():
    copied, ranked = plan(MLA, "b200", tp=8).memory, plan(MLA, "b200", tp=1, dp_attention=8).memory
    a_token = 61 * (512 + 64) * 2
    assert copied.kv_pool_tokens == pytest.approx(copied.kv_pool_bytes / a_token, rel=0.01)
    assert ranked.kv_pool_tokens == pytest.approx(8 * ranked.kv_pool_bytes / a_token, rel=0.01)
    assert ranked.weight_bytes > copied.weight_bytes


def test_the_search_finds_ranks_where_the_cache_is_the_limit():
    result = plan(MLA, "h200-sxm", rate=8, input_len=4000, output_len=1000)
    assert result.layout.dp_attention > 1
    assert result.fleet.gpus == result.fleet.replicas * result.layout.tp * result.layout.dp_attention


@pytest.mark.parametrize(
    ("model", "options", "shape"),
    [
        (MOE, {"data_parallel_size": 4}, (1, 4, 1)),
        (DENSE, {"data_parallel_size": 4}, (1, 1, 4)),
        (MOE, {"engine": "sglang", "tp": 4, "attn_dp_size": 2}, (2, 2, 1)),
    ],
)
def test_the_engines_own_flags_mean_what_they_mean_there(model, options, shape):
    result = plan(model, **options)
    assert (result.layout.tp, result.layout.dp_attention, result.fleet.replicas, result.fleet.gpus) == (*shape, 4)


def test_a_split_with_a_free_network_and_idle_prefill_workers_only_decodes():
    load = {"concurrency": 32, "input_len": 2000, "output_len": 2000, "length_spread": 0.2}
    split = plan(**load, **SPLIT | {"prefill_replicas": 8}, network_gbps=1e9)
    assert split.tpot_ms.mean == pytest.approx(split.decode_step_ms, rel=0.03)
    assert split.tpot_ms.mean < plan(**load).tpot_ms.mean
    assert split.fleet.gpus == 9


def test_a_slow_network_adds_the_time_that_the_cache_takes_to_cross():
    slow, free = (plan(input_len=4096, **SPLIT, network_gbps=gbps) for gbps in (10, 1e9))
    at_line_rate_ms = 4096 * 36 * 2 * 8 * 128 * 2 * 8 / 10e9 * 1e3
    assert at_line_rate_ms < slow.ttft_ms.mean - free.ttft_ms.mean < 1.2 * at_line_rate_ms


def test_each_kind_of_card_in_a_split_has_its_own_price_and_speed():
    prices = {"gpu_hour": 1.0, "prefill_gpu_hour": 3.0}
    mixed, alike = (plan(gpu="l40s", input_len=4096, **SPLIT, **prices, prefill_gpu=g) for g in ("h100-sxm", "l40s"))
    assert (mixed.cost.per_hour, mixed.hardware()) == (4, "1 × L40S + 1 × H100 SXM")
    assert mixed.ttft_ms.mean < alike.ttft_ms.mean
    assert mixed.tpot_ms.mean == pytest.approx(alike.tpot_ms.mean)


def test_prefill_workers_are_enough_for_chats_whose_replies_outlast_their_caches():
    chats = {"rate": 6.5, "turns": 4, "input_len": 1024, "output_len": 256, "tp": 1, "pp": 1, "prefill_tp": 1}
    assert plan("Qwen3-32B", weights="fp8", **chats, disaggregate=True).ttft_ms.p95 < 2000
    assert "overload" in plan("Qwen3-32B", weights="fp8", **chats, prefill_replicas=1, replicas=2).problems[0]


def test_a_batch_job_is_set_against_the_ordinary_fleet_too():
    job = {"batch_requests": 1000, "deadline": "1h", "tp": 1, "pp": 1}
    assert plan(**job, disaggregate=True).versus.ordinary.gpus == plan(**job).fleet.gpus


def test_no_acceptance_makes_a_batch_job_faster_than_its_prompts_allow():
    job = {"batch_requests": 10_000, "input_len": 4000, "tp": 1, "pp": 1}
    assert plan(**job, speculative="ngram").batch.hours_low > plan(**job, output_len=1).batch.hours_low


def test_a_split_cannot_beat_one_gpu():
    result = plan(rate=1, disaggregate=True)
    assert (result.fleet.gpus, result.versus.ordinary.gpus, result.versus.split_wins) == (2, 1, False)


def test_optimize_names_the_narrower_cache_that_saves_gpus_and_keeps_the_weights():
    question = {"gpu": "l40s", "tp": 1, "pp": 1, "rate": 3, "input_len": 4000, "output_len": 1000}
    plain, tuned = plan(**question), plan(**question, optimize=True)
    assert tuned.fleet.gpus < plain.fleet.gpus
    assert (tuned.layout.weights, tuned.memory.kv_dtype) == ("bf16", "fp8")
    assert "FP8 KV cache" in tuned.optimized.affects_quality[0]
    assert plan(**question, **tuned.optimized.settings).fleet.gpus == tuned.fleet.gpus
    assert plan(**question, kv_dtype="bf16", optimize=True).memory.kv_dtype == "bf16"


def test_the_frontier_trades_one_speed_for_the_other_as_a_simulation_does():
    question = {"tp": 1, "pp": 1, "kv_dtype": "bf16", "length_spread": 0.5, "output_len": 256}
    frontier = plan(**question, optimize=True).optimized.frontier
    by_user, by_gpu = (frontier.to_frame()[name] for name in ("tok_s_per_user", "tok_s_per_gpu"))
    assert by_user.is_monotonic_decreasing
    assert by_gpu.is_monotonic_increasing
    point = next(at for at in frontier if at.users == 32)
    assert plan(**question, concurrency=32).output_tok_s.mean == pytest.approx(point.tok_s_per_gpu, rel=0.1)


def test_commands_carry_the_techniques():
    drafted = plan(speculative="draft", draft_model="Qwen3-0.6B", draft_tokens=5).launch.command
    wanted = {"method": "draft_model", "model": "Qwen/Qwen3-0.6B", "num_speculative_tokens": 5}
    assert json.loads(flag(drafted, "--speculative-config")) == wanted
    ranked = plan(MOE, engine="sglang", tp=2, dp_attention=2, max_num_seqs=10).launch.command
    assert [flag(ranked, name) for name in ("--tp-size", "--attn-dp-size", "--max-running-requests")] == [
        "4",
        "2",
        "20",
    ]
    split = plan(**SPLIT).launch
    roles = [
        json.loads(flag(each, "--kv-transfer-config"))["kv_role"] for each in (split.prefill_command, split.command)
    ]
    assert roles == ["kv_producer", "kv_consumer"]
    trtllm = plan(MOE, engine="trtllm", dp_attention=2).launch
    assert json.loads(trtllm.files[flag(trtllm.command, "--extra_llm_api_options")])["enable_attention_dp"]


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (f"{DENSE} --speculative mtp", 2, "no layer for multi-token prediction"),
        (f"{DENSE} --speculative draft", 2, "--draft-model"),
        (f"{DENSE} --speculative ngram --acceptance-length 5", 2, "at most 4"),
        (f"{DENSE} --draft-tokens 2", 2, "add --speculative"),
        (f"{DENSE} --dp-attention 2", 2, "Give --replicas"),
        (f"{DENSE} --prefill-gpu l40s --price 2", 2, "--prefill-price"),
        (f"{DENSE} --disaggregate --rate 1 --ttft-slo 10", 1, "target"),
        (f"{DENSE} --engine llama.cpp --disaggregate", 1, "no separate prefill workers"),
        (f"{MOE} --engine trtllm --tp 2 --dp-attention 2", 1, "--tp above 1 with --dp-attention"),
        (f"{MOE} --engine sglang --dp-attention 2 --speculative ngram", 1, "ngram with --dp-attention"),
    ],
)
def test_what_cannot_be_done_gets_one_line(words, code, cause, capsys):
    assert main(["plan", *words.split(), "--gpu", "h100-sxm"]) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
