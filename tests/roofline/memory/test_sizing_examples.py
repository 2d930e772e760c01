"""A sizing worked by hand for Qwen2.5-72B, and the faults that users report in other calculators."""

import json

import pytest
from model_configs import write_config

from roofcast.catalog.gpus import find_gpu
from roofcast.catalog.models import load_model
from roofcast.roofline.engines.memory_budget import memory_budget
from roofcast.roofline.engines.setup import Setup
from roofcast.roofline.operations import DecodeAttention

QWEN = "Qwen/Qwen2.5-72B-Instruct"


def memory_of(model, gpu="h100-sxm", version=None, **settings):
    setup = Setup(engine_version=version, memory_fraction=0.9, **settings)
    return memory_budget(setup.deploy(load_model(model), find_gpu(gpu), 2048))


def test_the_worked_example_has_the_right_cache():
    model = load_model(QWEN)
    assert (model.kv_bytes(1), model.kv_bytes(1, "fp8")) == (327_680, 163_840)
    assert round(model.kv_bytes(32_768) / 1e9, 1) == 10.7
    assert [round(32 * model.kv_bytes(8000, dtype) / 1e9, 1) for dtype in ("bf16", "fp8")] == [83.9, 41.9]


def test_the_worked_example_has_the_right_weights():
    assert [round(load_model(name).weight_bytes / 1e9, 1) for name in (QWEN, f"{QWEN}-AWQ")] == [145.4, 41.6]


@pytest.mark.parametrize(("gpu", "gpus"), [("h200-sxm", 2), ("h100-sxm", 4)])
def test_the_worked_example_needs_two_h200_or_four_h100(gpu, gpus):
    fewer, enough = (memory_of(QWEN, gpu, tp=tp).requests_that_fit(8000) for tp in (gpus // 2, gpus))
    assert fewer < 32 <= enough


@pytest.mark.parametrize(("version", "requests"), [("0.19", 24), (None, 23)])
def test_the_worked_example_quantised_on_one_h100(version, requests):
    """Newer versions pay for their CUDA graphs out of the pool."""
    assert memory_of(f"{QWEN}-AWQ", version=version, kv_dtype="fp8").requests_that_fit(8000) == requests


def test_head_size_is_not_hidden_over_heads():
    assert load_model("Qwen3-4B").kv_bytes(1) == 147_456


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_named_dtype_does_not_change_the_weights(tmp_path, dtype):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    write_config(tmp_path, **shape, num_attention_heads=64, num_key_value_heads=8, torch_dtype=dtype)
    assert load_model(tmp_path).weight_bytes == 141_107_412_992


def test_all_experts_take_memory_and_few_are_active():
    model = load_model("Qwen3-30B-A3B")
    assert (model.weight_bytes, round(model.params_active / 1e9, 2)) == (61_064_245_248, 3.35)


def test_packed_words_are_not_parameters():
    model = load_model("Qwen3-32B-AWQ")
    assert (round(model.params_total / 1e9, 2), model.weight_bytes) == (32.76, 19_325_298_688)


def test_latent_attention_is_not_sized_as_gqa():
    assert load_model("DeepSeek-V3").kv_bytes(1024) == 71_958_528


def test_windowed_layers_are_not_free():
    assert load_model("gemma-4-31B").kv_bytes(1) == 901_120


def test_recurrent_layers_are_not_attention():
    assert load_model("Qwen3.5-27B").kv_bytes(262_144) == 16 * 2**30


def test_cache_traffic_is_by_kv_head():
    model = load_model("Llama-3.1-8B")
    (attention,) = model.layers[0].mixers
    empty, full = (DecodeAttention("bf16", 1, n, attention.heads, attention.kv_heads, 128).traffic for n in (0, 1024))
    assert len(model.layers) * (full - empty) == 134_217_728


def test_a_checkpoints_own_kv_dtype_is_planned_with(tmp_path):
    sidecar = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (write_config(tmp_path) / "hf_quant_config.json").write_text(json.dumps(sidecar))
    declared, overridden = memory_of(tmp_path), memory_of(tmp_path, kv_dtype="bf16")
    assert declared.kv_dtype == "fp8"
    assert 2 * declared.sequence_bytes(64) == overridden.sequence_bytes(64)
