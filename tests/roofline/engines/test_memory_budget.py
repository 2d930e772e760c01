import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from roofcast.catalog.errors import InfeasibleError, InputError
from roofcast.catalog.files import GIB
from roofcast.catalog.gpus import find_gpu, load_gpus
from roofcast.catalog.models import catalog_models, load_model
from roofcast.roofline.engines.layouts import smallest_layout
from roofcast.roofline.engines.memory_budget import memory_budget
from roofcast.roofline.engines.oom_advice import require_fit
from roofcast.roofline.engines.setup import Deployment, Setup, round_length
from roofcast.roofline.parallel.parallelism import Parallelism, parallelisms

ENGINES = [("vllm", "0.16"), ("vllm", "0.30"), ("vllm", None), ("sglang", None), ("trtllm", None)]


def deploy(model, gpu="h100-sxm", engine=("vllm",), length=8192, weights=None, **settings):
    setup = Setup(**dict(zip(("engine", "engine_version"), engine, strict=False)), max_model_len=length, **settings)
    return setup.deploy(load_model(model, weights), find_gpu(gpu), length)


@pytest.mark.parametrize(
    ("model", "engine", "fraction", "tp", "pool_gib"),
    [
        ("Llama-3.1-8B", ("vllm", "0.19.0"), 0.95, 1, 58.11),
        ("Llama-3.1-8B", ("vllm", "0.19.0"), 0.95, 4, 67.44),
        ("Llama-4-Scout", ("vllm", "0.19.0"), 0.95, 4, 16.75),
        ("Qwen3-30B-A3B", ("vllm", "0.19.0"), 0.95, 1, 15.41),
        ("Qwen3-14B", ("vllm", "0.16.0"), 0.95, 1, 41.94),
        ("Qwen3-14B", ("vllm", "0.17.0"), 0.95, 1, 45.34),
        ("Llama-3.1-70B", ("sglang", "0.5.9"), 0.9, 8, 53.11),
    ],
)
def test_the_pool_is_what_the_engine_logged(model, engine, fraction, tp, pool_gib):
    memory = memory_budget(deploy(model, engine=engine, memory_fraction=fraction, tp=tp))
    assert memory.kv_pool_bytes / GIB == pytest.approx(pool_gib, abs=0.2)


@pytest.mark.parametrize(
    ("gpu", "engine", "defaults"),
    [
        ("h100-sxm", ("vllm", "0.10.2"), (0.9, 16, 8192, 1024)),
        ("a100-sxm-80", ("vLLM", "v0.30.0"), (0.92, 16, 2048, 256)),
        ("l40s", ("vllm", "0.34.0rc1"), (1.0, 64, 2048, 256)),
        ("b200", ("vllm",), (1.0, 64, 16384, 1024)),
        ("h100-sxm", ("sglang",), (0.829, 1, 8192, 2048)),
        ("h100-sxm", ("TensorRT-LLM", "1.1.0rc2.post2"), (0.9, 32, 8192, 2048)),
    ],
)
def test_defaults_follow_the_engine_its_version_and_the_card(gpu, engine, defaults):
    memory = memory_budget(deploy("Qwen3-8B", gpu, engine))
    assert (memory.memory_fraction, memory.block_size, memory.max_num_batched_tokens, memory.max_num_seqs) == defaults


def test_new_vllm_leaves_only_its_margin():
    memory = memory_budget(deploy("Llama-3.1-8B"))
    assert memory.unused_bytes == pytest.approx(0.75 * memory.activation_bytes, abs=1)


def test_sglangs_fraction_does_not_pay_for_activations():
    small, large = (
        memory_budget(deploy("Qwen3-8B", engine=("sglang",), memory_fraction=0.8, max_num_batched_tokens=tokens))
        for tokens in (1024, 32768)
    )
    assert small.activation_bytes < large.activation_bytes
    assert small.kv_pool_bytes == large.kv_pool_bytes


def test_tensorrt_llms_fraction_is_of_what_is_left():
    memory = memory_budget(deploy("Qwen3-8B", engine=("trtllm",), memory_fraction=0.5))
    assert memory.kv_pool_bytes == pytest.approx(memory.unused_bytes, abs=1)


def test_weights_that_crowd_the_card_draw_a_warning():
    (warning,) = memory_budget(deploy("Llama-3.3-70B", weights="fp8")).warnings
    assert "1.3 times the weights" in warning


def test_a_split_through_quantisation_groups_is_refused():
    sliced = deploy("MiniMax-M2.5").with_parallelism(Parallelism(8))  # experts of 1,536 become 192 wide
    with pytest.raises(InfeasibleError, match="groups of 128"):
        memory_budget(sliced)
    assert not memory_budget(sliced.with_parallelism(Parallelism(8, expert_parallel=True))).warnings
    assert not memory_budget(sliced.with_parallelism(Parallelism(4, 2))).warnings


def test_a_cpu_has_no_cuda_runtime():
    on_gpu = deploy("Qwen3-0.6B")
    cpu = replace(on_gpu.gpu, id="cpu", compute_capability=None, memory_bytes=8 * GIB)
    memory = memory_budget(replace(on_gpu, gpu=cpu))
    assert memory.fits
    assert memory.runtime_bytes == 0


def test_sequences_take_whole_blocks_and_share_whole_blocks():
    memory, block = memory_budget(deploy("Llama-3.1-8B")), 64 * 131_072
    assert [memory.sequence_bytes(tokens) for tokens in (1, 64, 65)] == [block, block, 2 * block]
    assert (memory.prefix_bytes(1000), memory.sequence_bytes(1024, shared_prefix=1000)) == (15 * block, block)
    assert memory.requests_that_fit(1024, shared_prefix=1000) == memory.kv_pool_bytes // block - 15


def test_windows_stop_growing_and_recurrent_state_never_starts():
    assert memory_budget(deploy("Mistral-7B-v0.1")).sequence_bytes(30_000) == (4096 + 64) * 131_072
    assert memory_budget(deploy("Qwen3.5-27B", engine=("trtllm",))).sequence_bytes(64) == 64 * 65_536 + 154_927_104


def test_vllm_grows_a_hybrid_models_blocks_until_one_holds_a_layers_state():
    """16 layers attend, at 4,096 bytes a token, and 48 keep 3,227,648 bytes of state: 788 tokens, rounded up."""
    memory = memory_budget(deploy("Qwen3.5-27B"))
    assert (memory.block_size, memory.sequence_bytes(64)) == (800, (1 + 3) * 800 * 65_536)


def test_the_cache_has_a_precision_of_its_own():
    plain, packed = memory_budget(deploy("Qwen3-8B")), memory_budget(deploy("Qwen3-8B", weights="int4"))
    assert packed.sequence_bytes(640) == plain.sequence_bytes(640)
    assert memory_budget(deploy("Qwen3-8B", kv_dtype="fp8")).sequence_bytes(640) == plain.sequence_bytes(640) / 2


def test_the_smallest_tp_holds_one_request_of_the_longest_length():
    assert smallest_layout(deploy("Llama-3.1-8B")).parallelism.tp == 1
    assert smallest_layout(deploy("Llama-3.1-70B")).parallelism.tp == 2
    assert smallest_layout(deploy("Llama-3.1-70B", length=131_072)).parallelism.tp == 4
    with pytest.raises(InfeasibleError, match="does not fit on 8 ×"):
        smallest_layout(deploy("DeepSeek-V3"))


def test_a_near_miss_offers_every_remedy_and_the_longest_context_that_fits():
    deployment = deploy("Qwen3-32B", length=40_960, memory_fraction=0.9)
    with pytest.raises(InfeasibleError, match=r"GiB short.*--tp 2.*--weights fp8.*--kv-dtype fp8") as refusal:
        require_fit(deployment)
    longest = int(str(refusal.value).split("--max-model-len ")[1].split(")")[0])
    assert memory_budget(replace(deployment, max_model_len=longest)).fits
    assert not memory_budget(replace(deployment, max_model_len=longest + 256)).fits


def test_a_far_miss_offers_only_what_works():
    with pytest.raises(InfeasibleError, match=r"It would fit with more GPUs \(--tp 8 --pp 2\)\.$"):
        require_fit(deploy("DeepSeek-V3", tp=2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length": 50_000}, "beyond the 40,960"),
        ({"memory_fraction": float("nan")}, "memory_fraction must be between"),
        ({"max_num_seqs": 0}, "max_num_seqs must be between"),
        ({"engine": ("vlm",)}, "Did you mean 'vllm'"),
        ({"engine": ("vllm", "latest-ish")}, "not a version"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        memory_budget(deploy("Qwen3-8B", **settings))


def test_the_default_length_is_round_and_within_the_trained_one():
    model = load_model("Qwen3-8B")
    assert [round_length(tokens, model) for tokens in (10, 1280, 2048, 33_000)] == [256, 2048, 2048, 40_960]


@st.composite
def deployments(draw):
    model, gpu = draw(st.sampled_from(catalog_models())), draw(st.sampled_from(list(load_gpus().values())))
    engine, version = draw(st.sampled_from(ENGINES))
    setup, length = Setup(engine=engine, engine_version=version), draw(st.integers(1, 4096))
    return Deployment(model, gpu, setup, length, draw(st.sampled_from(parallelisms(model))))


@given(deployments())
def test_no_line_is_negative_and_they_sum_to_the_card(deployment):
    m = memory_budget(deployment)
    lines = [m.weight_bytes, m.activation_bytes, m.runtime_bytes, m.kv_pool_bytes, m.unused_bytes]
    assert min(*lines, m.kv_pool_tokens, m.shortfall_bytes) >= 0
    assert m.fits == (m.requests_that_fit(deployment.max_model_len) > 0)
    assert sum(lines) == m.total_bytes or not m.fits or "run out of memory" in m.warnings[0]


@given(deployments(), st.integers(1, 10**6), st.integers(0, 10**6))
def test_the_cache_never_shrinks_with_context(deployment, tokens, more):
    memory, model = memory_budget(deployment), deployment.model
    assert 0 < memory.sequence_bytes(tokens) <= memory.sequence_bytes(tokens + more)
    assert 0 < model.kv_bytes(tokens) <= model.kv_bytes(tokens + more)


@pytest.mark.parametrize(
    ("engine", "asked", "limits"),
    [
        ("vllm", {"max_num_batched_tokens": 128}, (128, 128)),
        ("vllm", {"max_num_seqs": 4096}, (4096, 4096)),
        ("sglang", {"max_num_batched_tokens": 128}, (128, 2048)),
        ("trtllm", {"length": 32768}, (32768, 2048)),
    ],
)
def test_default_step_limits_give_way_so_that_the_engine_starts(engine, asked, limits):
    memory = memory_budget(deploy("Qwen3-8B", "l40s", (engine,), **asked))
    assert (memory.max_num_batched_tokens, memory.max_num_seqs, memory.warnings) == (*limits, ())


def test_a_budget_that_cannot_hold_a_whole_prompt_is_raised_aloud():
    memory = memory_budget(deploy("Qwen3-8B", engine=("trtllm",), max_num_batched_tokens=2048))
    assert memory.max_num_batched_tokens == 8192
    assert "runs each prompt whole" in memory.warnings[0]


def test_an_oversized_step_is_named_among_the_remedies():
    with pytest.raises(InfeasibleError, match="default --max-num-batched-tokens"):
        require_fit(deploy("Qwen3-8B", max_num_batched_tokens=2_000_000))
