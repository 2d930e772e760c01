"""Against what operators have posted from their start-up logs. Each link is to the report."""

import pytest

from roofcast.catalog.files import GIB
from roofcast.catalog.gpus import find_gpu
from roofcast.catalog.models import load_model
from roofcast.roofline.engines.memory_budget import memory_budget
from roofcast.roofline.engines.setup import Setup


def memory_of(model, gpu, length, weights=None, **settings):
    return memory_budget(
        Setup(max_model_len=length, **settings).deploy(load_model(model, weights), find_gpu(gpu), length)
    )


def test_sglang_sets_a_fixed_share_aside_for_recurrent_state():
    """github.com/Scicom-AI-Enterprise-Organization/llm-benchmaq, as is the next."""
    settings = {"engine": "sglang", "engine_version": "0.5.9", "memory_fraction": 0.9, "tp": 4}
    memory = memory_of("Qwen3.5-27B", "h100-sxm", 12_000, **settings)
    assert (memory.kv_pool_tokens, memory.max_num_seqs) == pytest.approx((1_949_487, 248), rel=0.1)


def test_sglang_gives_windowed_layers_a_fixed_share():
    settings = {"engine": "sglang", "engine_version": "0.5.8", "memory_fraction": 0.9, "tp": 8}
    memory = memory_of("gpt-oss-120b", "h100-sxm", 12_000, "bf16", **settings)
    assert memory.kv_pool_tokens == pytest.approx(5_469_844, rel=0.1)


@pytest.mark.parametrize(("version", "gib", "fits"), [("0.25.1", 45.79, True), ("0.26.0", 70.79, False)])
def test_vllm_wants_room_for_the_steps_in_flight_in_every_windowed_layer(version, gib, fits):
    """github.com/vllm-project/vllm/issues/49878"""
    settings = {"engine_version": version, "memory_fraction": 0.95, "max_num_batched_tokens": 32_768}
    memory = memory_of("gemma-4-31B-it", "rtx-pro-6000-ws", 262_144, "fp8", **settings)
    assert (memory.longest_bytes / GIB, memory.fits) == (pytest.approx(gib, rel=0.01), fits)


def test_vllm_runs_no_more_sequences_than_it_has_blocks_of_state():
    """github.com/vllm-project/recipes/pull/551"""
    memory = memory_of("Qwen3.5-27B", "h100-sxm", 262_144, "fp8-block", engine_version="0.22.0", memory_fraction=0.95)
    assert 200 < memory.max_num_seqs <= 856


def test_collectives_take_little_on_pcie_cards():
    """github.com/vllm-project/vllm/issues/15815"""
    memory = memory_of("Qwen2.5-32B-Instruct", "l40s", 10_000, tp=2, engine_version="0.9.0")
    assert memory.kv_pool_tokens == pytest.approx(63_152, rel=0.1)


def test_vllm_pads_mxfp4_experts():
    """github.com/vllm-project/vllm/issues/33155"""
    assert 63.4 < memory_of("gpt-oss-120b", "h100-sxm", 4096, engine_version="0.14.1").weight_bytes / GIB < 67
