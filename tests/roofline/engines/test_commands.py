"""A launch command loads the checkpoint that was planned, and gives the server what the load needs."""

import json
import shlex

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api
from roofcast.roofline.api import InfeasibleError, Job, RoofcastError


def plan(model="Qwen3-8B", gpu="h100-sxm", **options):
    return api.solve(Job.of(model, **options), gpu).plan


def test_experts_are_kept_whole_where_slicing_would_cut_their_blocks():
    result = plan("Qwen3-235B-A22B", "l40s", weights="fp8-block", tp=8)  # 1,536 / 8 is one and a half blocks
    assert "--enable-expert-parallel" in result.launch.command


def test_a_tp_that_cuts_a_checkpoints_groups_is_refused_and_never_chosen():
    awq = "Qwen/Qwen2.5-72B-Instruct-AWQ"  # its MLP is 232 groups wide
    with pytest.raises(RoofcastError, match="quantisation groups of 128"):
        plan(awq, tp=16, gpus_per_node=16)
    assert plan("Qwen2.5-72B-Instruct", "l40s", weights="fp8-block", rate=1).layout.tp == 1  # 231 blocks


def test_int4_weights_that_are_yet_to_be_chosen_get_groups_that_suit_the_tp():
    launch = plan("GLM-4.5-Air", "rtx-5090", weights="int4", tp=4).launch  # its experts are 4 x 11 x 32 wide
    assert "in groups of 32" in launch.advice[0]


def test_a_fraction_that_overflows_is_refused_with_one_that_does_not():
    with pytest.raises(InfeasibleError, match="Give --memory-fraction") as refusal:
        plan(engine="sglang", memory_fraction=0.995)
    safe = float(str(refusal.value).split("Give --memory-fraction ")[1].partition(",")[0])
    assert plan(engine="sglang", memory_fraction=safe).memory.unused_bytes >= 0


@pytest.mark.parametrize(
    ("gpu", "version", "runs"), [("h100-sxm", "0.21", True), ("rtx-pro-6000-server", "1.0", False)]
)
def test_block_fp8_needs_a_version_that_has_it_for_the_card(gpu, version, runs):
    command = ["plan", "Qwen3-8B", "--gpu", gpu, "--weights", "fp8-block", "--engine", "trtllm"]
    assert main([*command, "--engine-version", version]) == (0 if runs else 1)


def test_an_int8_cache_is_in_the_command_or_refused():
    assert "--kv-cache-dtype int8_per_token_head" in plan(kv_dtype="int8").launch.command
    with pytest.raises(InfeasibleError, match="--kv-dtype fp8 is the same size"):
        plan(kv_dtype="int8", engine="sglang")


def test_deepseek_v4_has_the_cache_that_its_engines_force():
    assert plan("DeepSeek-V4-Flash", "b200").memory.kv_dtype == "fp8"
    with pytest.raises(RoofcastError, match="Leave out --kv-dtype"):
        plan("DeepSeek-V4-Flash", "b200", kv_dtype="bf16")


def test_the_context_is_the_trained_length_where_that_costs_nothing():
    free, short = plan(concurrency=64), plan(concurrency=64, max_model_len=2048)
    assert free.max_model_len == 40_960
    assert free.output_tok_s.mean == pytest.approx(short.output_tok_s.mean, rel=0.01)


def test_the_context_is_cut_to_what_the_pool_holds():
    result = plan("Llama-3.1-8B-Instruct", "l4")
    assert 0.8 < result.max_model_len / result.memory.kv_pool_tokens <= 0.9 < 131_072 / result.memory.kv_pool_tokens


def test_vision_stays_on_and_its_memory_is_counted():
    seeing, text = plan("Qwen3.5-27B"), plan("Qwen3.5-27B", language_model_only=True)
    assert ["--language-model-only" in each.launch.command for each in (seeing, text)] == [False, True]
    assert seeing.memory.weight_bytes > text.memory.weight_bytes
    assert seeing.memory.kv_pool_bytes < text.memory.kv_pool_bytes - (
        seeing.memory.weight_bytes - text.memory.weight_bytes
    )


def test_sglang_sizes_a_hybrid_models_pools_for_the_load():
    load = {"input_len": 4000, "output_len": 4000, "concurrency": 24}
    result = plan("Qwen3-Next-80B-A3B-Instruct", "rtx-pro-6000-server", engine="sglang", weights="fp8", tp=1, **load)
    assert result.mean_batch > 23


@pytest.mark.parametrize(
    "question",
    [
        "Qwen3-8B --gpu l40s --kv-dtype fp8",
        "Qwen3.5-27B --gpu h100-sxm",
        "Qwen3.5-27B --gpu h100-sxm --language-model-only --engine-version 0.27",
        "Qwen3-30B-A3B --gpu h100-sxm --tp 2 --expert-parallel --engine sglang",
        "Qwen3.5-27B --gpu h100-sxm --engine sglang",
        "Qwen3-8B --gpu h100-sxm --engine trtllm --tp 2",
    ],
)
def test_a_plans_own_flags_reproduce_it(capsys, question):
    def answer(*words):
        assert main(["plan", *words, "--concurrency", "96", "--input-len", "2000", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    first = answer(*question.split())
    words = shlex.split(first["launch"]["command"].partition(" --extra_llm_api_options")[0])
    flags = words[words.index(first["model"]) + 1 :]
    engine = ["--engine", first["engine"], "--engine-version", first["engine_version"]]
    again = answer(*question.split()[:3], *engine, *flags)
    assert (again["launch"]["command"], again["layout"]) == (first["launch"]["command"], first["layout"])
    assert again["memory"]["kv_pool_bytes"] == pytest.approx(first["memory"]["kv_pool_bytes"], rel=0.005)
    assert again["tpot_ms"]["mean"] == pytest.approx(first["tpot_ms"]["mean"], rel=0.005)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_weights_that_the_engine_cannot_make_are_asked_for_by_name(engine):
    launch = plan("Qwen3-32B", "l40s", weights="int4", engine=engine).launch
    assert "INT4_CHECKPOINT_OF_QWEN3_32B" in shlex.split(launch.command)
    assert "Qwen/Qwen3-32B" not in launch.command
    assert "int4 weights in groups of 128" in launch.advice[0]


@pytest.mark.parametrize(
    ("model", "weights", "gigabytes"),
    [("gpt-oss-20b", None, 12.1), ("gpt-oss-120b", None, 63.4), ("Qwen3-8B", "q4_k_m", 5.03)],
)
def test_llama_cpp_is_sized_for_the_published_gguf(model, weights, gigabytes):
    """The sizes are from llmfit's pull request 1059 and from llama-bench's tables."""
    served = api.solve(Job.of(model, engine="llama.cpp", weights=weights), "h100-sxm").chosen.replica.deployment.model
    assert served.weight_bytes == pytest.approx(1e9 * gigabytes, rel=0.02)


def test_llama_cpp_gets_no_more_slots_than_it_starts_with():
    with pytest.raises(RoofcastError, match="at most 256 slots"):
        plan("Qwen3-0.6B", engine="llama.cpp", max_num_seqs=300)
    assert plan("Qwen3-0.6B", engine="llama.cpp", concurrency=300).memory.max_num_seqs <= 256


def test_llama_cpp_trades_slots_that_a_light_load_cannot_use_for_context():
    assert plan("Qwen3-14B", "rtx-4090", weights="q4_k_m", rate=0.1).max_model_len >= 8192


def test_llama_cpp_serves_a_vision_model_with_its_projector():
    seeing, text = (plan("gemma-3-12b-it", weights="q4_k_m", language_model_only=only) for only in (False, True))
    assert ["--mmproj" in each.launch.command for each in (seeing, text)] == [True, False]
    assert seeing.memory.weight_bytes - text.memory.weight_bytes == 2 * api.load_model("gemma-3-12b-it").tower_params


def test_sglang_keeps_room_for_a_hybrid_models_chats_and_for_more_users_than_one():
    assert plan("Qwen3.5-27B", engine="sglang", tp=1).requests_that_fit > 16
    chats = {"rate": 1, "turns": 5, "think_time": 20, "input_len": 300}
    assert plan("Qwen3.5-27B", engine="sglang", tp=1, pp=1, **chats).cache_hit_share > 0.6


def test_a_pipeline_is_chosen_where_no_tp_alone_would_load():
    layout = plan("Qwen2.5-72B-Instruct", "rtx-4090", weights="int4").layout
    assert (layout.tp, layout.pp > 1) == (1, True)


def test_vllm_has_block_fp8_for_an_rtx_pro_only_from_a_version():
    assert plan(gpu="rtx-pro-6000-server", weights="fp8-block", engine_version="0.11").fleet.gpus == 1
    with pytest.raises(InfeasibleError, match="no block-FP8 kernel"):
        plan(gpu="rtx-pro-6000-server", weights="fp8-block", engine_version="0.9.2")
