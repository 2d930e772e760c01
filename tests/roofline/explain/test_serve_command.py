"""The launch command starts the server that was planned."""

import shlex
import subprocess

import msgspec
import pytest
from model_configs import write_config

from roofcast.roofline import api
from roofcast.roofline.api import Setup, Sizing, Workload


def plan(model="Qwen3-8B", gpu="h100-sxm", **more):
    return api.plan(model, gpu, **more)


@pytest.mark.parametrize(
    ("setup", "gpu", "present", "absent"),
    [
        (Setup(), "h100-sxm", "--max-model-len 40960", "--gpu-memory-utilization"),
        (Setup(engine_version="0.30"), "h100-sxm", "--gpu-memory-utilization 0.92", "--quantization"),
        (Setup(weights="fp8", kv_dtype="fp8"), "l40s", "--quantization fp8 --kv-cache-dtype fp8", "--dtype"),
        (Setup(engine="sglang", kv_dtype="fp8", tp=2), "h100-sxm", "--tp-size 2 --kv-cache-dtype fp8_e4m3", "flash"),
        (Setup(engine="sglang"), "rtx-pro-6000-server", "--mem-fraction-static", "flashinfer"),
        (Setup(weights="fp16"), "h100-sxm", "--dtype float16", "--quantization"),
        (Setup(), "t4", "--dtype float16", "--distributed"),
        (Setup(max_num_batched_tokens=512), "h100-sxm", "--max-num-seqs 512", "--dtype"),
        (Setup(engine="trtllm", pp=2), "h100-sxm", "--tp_size 1 --pp_size 2", "--tensor-parallel-size"),
    ],
)
def test_launch_flags_suit_the_engine_and_its_version(setup, gpu, present, absent):
    command = plan(gpu=gpu, setup=setup).launch.command
    assert present in command
    assert absent not in command


def test_a_quantised_checkpoint_needs_no_flag():
    assert "--quantization" not in plan(model="Qwen/Qwen2.5-72B-Instruct-AWQ").launch.command


def test_an_awkward_name_stays_one_word_and_a_short_context_shortens_the_default_load(tmp_path):
    folder = tmp_path / "it's a $(model); really"
    folder.mkdir()
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 640, **shape}
    (folder / "config.json").write_bytes(msgspec.json.encode(config))
    result = plan(model=str(folder))
    for command in (result.launch.command, *result.launch.benchmarks.values()):
        assert str(folder) in shlex.split(command)
    assert (result.load.input_len, result.load.output_len) == (512, 128)


@pytest.mark.parametrize("weights", ["fp8", "bf16"])
def test_a_quantised_checkpoint_is_not_converted_at_load(weights):
    launch = plan("Qwen3-32B-AWQ", setup=Setup(weights=weights)).launch
    assert not {"--quantization", "--dtype"} & set(launch.command.split())
    assert launch.advice[0].startswith(f"Put a checkpoint with {weights} weights")


def test_a_cache_wider_than_the_checkpoint_declares_is_asked_for(tmp_path):
    scheme = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    model = str(write_config(tmp_path, quantization_config=scheme))
    assert "--kv-cache-dtype fp8" in plan(model).launch.command
    assert "--kv-cache-dtype bfloat16" in plan(model, setup=Setup(kv_dtype="bf16")).launch.command


@pytest.mark.parametrize(
    ("model", "version", "forced"),
    [("Qwen3-30B-A3B", "0.5.8", True), ("Qwen3-30B-A3B", "0.5.10", False), ("gpt-oss-20b", "0.5.8", False)],
)
def test_flashinfer_is_forced_only_on_the_sglang_that_needs_it_and_a_model_that_takes_it(model, version, forced):
    launch = plan(model, "rtx-pro-6000-server", setup=Setup(engine="sglang", engine_version=version)).launch
    assert ("flashinfer" in launch.command, "FlashInfer" in str(launch.advice)) == (forced, forced)


def test_remote_code_is_allowed_only_where_it_is_needed_and_with_a_word_of_caution():
    launch = plan("Kimi-K2-Instruct", "b200").launch
    assert "--trust-remote-code" in launch.command
    assert "publisher's own Python" in " ".join(launch.advice)
    assert "remote" not in plan().launch.command


@pytest.mark.parametrize(("version", "flag"), [("0.11.0", "--limit-mm-per-prompt"), ("0.35", "--language-model-only")])
def test_an_encoder_is_turned_off_in_the_versions_own_way(version, flag):
    assert flag in plan("gemma-3-4b-it", setup=Setup(engine_version=version, language_model_only=True)).launch.command


@pytest.mark.parametrize(
    ("model", "gpu", "setup", "cause"),
    [
        ("gemma-3-4b-it", "t4", Setup(), "refuses this family in fp16"),
        ("gpt-oss-20b", "t4", Setup(tp=2, engine_version="0.11.0"), "compute capability 8.0"),
        ("gpt-oss-20b", "l40s", Setup(engine_version="0.10.0"), "came in 0.10.1"),
        ("DeepSeek-V3.2", "rtx-pro-6000-server", Setup(tp=8, engine_version="0.13"), "no sparse attention kernel"),
        ("Qwen3-8B", "l40s", Setup(pp=2, engine="sglang", engine_version="0.4.6"), "has no --pp"),
        ("Qwen3.5-27B", "h100-sxm", Setup(tp=1, max_num_seqs=1024), "will not start with --max-num-seqs"),
    ],
)
def test_what_an_engine_cannot_run_is_refused(model, gpu, setup, cause):
    with pytest.raises(api.InfeasibleError, match=cause):
        plan(model, gpu, setup=setup)


@pytest.mark.parametrize(
    ("engine", "version", "flag"),
    [
        ("vllm", "0.10", "--distributed-executor-backend ray"),
        ("vllm", None, "--nnodes 2"),
        ("sglang", None, "--nnodes 2"),
    ],
)
def test_a_replica_that_spans_machines(engine, version, flag):
    launch = plan(setup=Setup(engine=engine, engine_version=version, tp=4, pp=2), sizing=Sizing(gpus_per_node=4)).launch
    assert flag in launch.command
    assert "spans 2 machines" in launch.advice[0]


@pytest.mark.parametrize(("version", "warns"), [("0.6.3", True), ("0.10.1rc1", False), ("0.35.9", False), ("35", True)])
def test_a_version_that_the_catalog_does_not_describe_draws_a_warning(version, warns):
    assert any("roofcast knows vLLM" in w for w in plan(setup=Setup(engine_version=version)).warnings) == warns


def test_no_benchmark_can_hit_the_prompts_of_another_in_the_prefix_cache():
    launch = plan(workload=Workload(concurrency=8)).launch
    script = "\n".join(command.replace(launch.benchmark_tool, "echo") for command in launch.benchmarks.values())
    runs = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    assert len({int(run.split("--seed ")[1]) for run in runs}) == len(runs) == 11


def test_a_name_cannot_break_out_of_the_comments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "two\nlines").mkdir()
    write_config(folder, model_type="novel", architectures=["NovelForCausalLM"])
    result = plan(folder.name)
    assert result.estimated
    assert not any("\n" in advice or "real checkpoint" in advice for advice in result.launch.advice)


def test_a_size_or_a_lone_config_is_no_checkpoint(tmp_path):
    config = (write_config(tmp_path) / "config.json").rename(tmp_path / "mine.json")
    for name in ("8b", str(config)):
        assert "real checkpoint" in plan(name).launch.advice[0]
