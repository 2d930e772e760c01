from dataclasses import replace

import msgspec
import pytest
import torch
from hardware import HAS_GPU
from tensors import needs_fp8, small_bench

from roofcast.catalog.errors import InputError
from roofcast.catalog.files import GIB
from roofcast.catalog.models import load_model
from roofcast.probes.replay import fit
from roofcast.probes.replay.kernel_sets import card_kernels, cpu_kernels
from roofcast.probes.replay.run import logit_error
from roofcast.probes.replay.weights import random_model

DENSE, MOE = "meta-llama/Llama-3.1-8B", "Qwen/Qwen3-30B-A3B"


def tiny_weights(name, weights, bench, layers=2):
    model = fit.tiny(load_model(name, weights))
    return random_model(msgspec.structs.replace(model, layers=model.layers[:layers]), bench)


@pytest.mark.parametrize("weights", ["bf16", "fp8", "int4"])
@pytest.mark.parametrize("name", [DENSE, MOE])
def test_logits_on_torch_kernels_match_the_plain_forward_pass(name, weights):
    bench = replace(small_bench(torch.float32), device=torch.device("cpu"))
    assert logit_error(tiny_weights(name, weights, bench), cpu_kernels(), bench) < 1e-4


@pytest.mark.parametrize(
    ("name", "weights", "tolerance"),
    [
        (DENSE, "int4", 0.03),
        pytest.param(MOE, "bf16", 0.03, marks=pytest.mark.gpu),
        pytest.param(MOE, "int4", 0.03, marks=pytest.mark.gpu),
        pytest.param(DENSE, "fp8", 0.15, marks=[pytest.mark.gpu, needs_fp8]),
    ],
)
def test_logits_on_triton_kernels_match_the_plain_forward_pass(name, weights, tolerance):
    bench = small_bench(torch.bfloat16 if HAS_GPU else torch.float16)
    kernels = card_kernels(bench.device, "sdpa flash")
    assert logit_error(tiny_weights(name, weights, bench, layers=1), kernels, bench) < tolerance


def test_the_check_notices_a_cache_that_is_never_written():
    bench, kernels = replace(small_bench(torch.float32), device=torch.device("cpu")), cpu_kernels()
    forgetful = replace(kernels, rope_cache=lambda qkv, turns, _, *pools: kernels.rope_cache(qkv, turns, None, *pools))
    assert logit_error(tiny_weights(DENSE, "bf16", bench), forgetful, bench) > 0.15


def test_a_model_is_cut_to_the_layers_that_fit():
    def layers(free_gib):
        bench = replace(small_bench(), free_bytes=free_gib * GIB)
        return fit.layers_that_fit(load_model("meta-llama/Llama-3.1-70B"), 65536, bench)

    assert len(layers(1000).layers) == 80
    assert 10 < len(layers(78).layers) < 80
    assert layers(78).weight_bytes + layers(78).kv_bytes(65536) < 78 * GIB
    with pytest.raises(InputError, match="Not one layer"):
        layers(2)


@pytest.mark.parametrize(
    ("name", "weights", "complaint"),
    [("deepseek-ai/DeepSeek-V3", "bf16", "kind of attention"), (DENSE, "nvfp4", "--weights bf16, fp8 or int4")],
)
def test_what_cannot_be_replayed_is_refused(name, weights, complaint):
    with pytest.raises(InputError, match=complaint):
        fit.require_replayable(load_model(name, weights), small_bench())
