import json

import pytest
from model_configs import TINY, TINY_PARAMS, safetensors, write_config

from roofcast.catalog.errors import InputError
from roofcast.catalog.models import catalog_models, load_model
from roofcast.catalog.models.sizes import size_model


@pytest.mark.parametrize(
    ("name", "params", "active", "weight_bytes"),
    [
        ("Llama-3.1-405B", 405_853_388_800, 405_853_388_800, 811_706_777_600),
        ("Llama-3.2-1B", 1_235_814_400, 1_235_814_400, 2_471_628_800),
        ("Llama-4-Scout", 108_641_793_536, 17_172_894_720, 217_283_587_072),
        ("Qwen3-32B-FP8", 32_762_123_264, 32_762_123_264, 34_322_434_048),
        ("Qwen3-235B-A22B", 235_093_634_560, 22_190_763_520, 470_187_269_120),
        ("Qwen3-Next-80B-A3B", 79_674_391_296, 3_874_929_408, 159_348_782_592),
        ("Mixtral-8x7B", 46_702_792_704, 12_879_925_248, 93_405_585_408),
        ("gemma-3-27b", 27_432_406_640, 27_009_346_304, 54_864_813_280),
        ("phi-4", 14_659_507_200, 14_659_507_200, 29_319_014_400),
        ("GLM-5", 743_911_199_232, 41_784_709_632, 1_487_822_398_464),
        ("gpt-oss-120b", 116_829_156_672, 5_711_982_912, 65_248_815_744),
        ("Nemotron-3-Nano-30B-A3B", 31_577_937_344, 3_580_073_408, 63_155_874_688),
    ],
)
def test_the_catalog_agrees_with_published_checkpoints(name, params, active, weight_bytes):
    model = load_model(name)
    assert (model.params_total, model.params_active, model.weight_bytes) == (params, active, weight_bytes)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        # By the Hub's count of their tensors
        ("Llama-3.2-3B", 3_212_749_824),
        ("Llama-4-Maverick", 401_583_781_376),
        ("gemma-2-27b", 27_227_128_320),
        ("Qwen3-Coder-30B-A3B-Instruct", 30_532_122_624),
        # By transformers, which leaves out the layers for multi-token prediction
        ("DeepSeek-V4-Flash", 284_332_230_231),
        ("DeepSeek-V4-Pro", 1_572_997_179_491),
        ("GLM-5.3-Flash", 313_890_426_878),
    ],
)
def test_the_catalog_has_the_parameters_that_others_count(name, params):
    assert load_model(name).params_total == params


def test_kimi_k3_has_the_tensors_of_its_checkpoint():
    bf16, fp32, mxfp4 = 57_179_884_544, 11_122_432, 2_722_740_830_208  # elements, by the Hub's count
    model = load_model("Kimi-K3")
    assert model.params_total == pytest.approx(bf16 + fp32 + mxfp4, rel=1e-7)
    assert model.weight_bytes == pytest.approx(2 * bf16 + 4 * fp32 + mxfp4 * 17 / 32, rel=1e-4)


def test_glm_5_3_flash_has_as_many_weights_in_fp8_as_its_checkpoint():
    def in_fp8(layer):
        routed = layer.expert_linears * (layer.experts.experts if layer.experts else 0)
        return sum(linear.params for linear in layer.linears + routed if linear.dtype == "fp8-block")

    layers = load_model("GLM-5.3-Flash").layers
    draft = layers[3]  # the checkpoint holds one more of this kind
    assert sum(map(in_fp8, (*layers, draft))) == 314_396_639_232


@pytest.mark.parametrize(
    ("name", "biased", "remote_code", "mtp_layers"),
    [
        ("DeepSeek-V2-Lite", False, True, 0),
        ("DeepSeek-R1", True, True, 1),
        ("DeepSeek-V3.2", True, False, 1),
        ("Kimi-K2.5", True, True, 0),
        ("MiniMax-M2.5", True, True, 3),
        ("Qwen3.5-35B-A3B", False, False, 1),
    ],
)
def test_an_entry_overrides_what_its_base_says_of_routing_code_and_drafts(name, biased, remote_code, mtp_layers):
    model = load_model(name)
    assert (model.layers[-1].experts.biased, model.remote_code, model.mtp_layers) == (biased, remote_code, mtp_layers)


def test_an_unchecked_entry_warns_and_those_based_on_it_do_not():
    (warning,) = size_model(load_model("Mistral-Small-24B", "fp8")).warnings
    assert "has not been checked" in warning
    assert not size_model(load_model("Devstral-Small-2507")).warnings


def test_every_catalog_model_is_found_by_its_name_in_any_case_and_without_its_owner():
    models = catalog_models()
    assert len(models) >= 40
    for model in models:
        assert model.estimated is None
        assert load_model(model.name.upper()) == load_model(model.name.split("/")[1]) == model


@pytest.mark.parametrize(
    ("name", "original", "weights"),
    [
        ("Qwen3-8B-FP8", "Qwen3-8B", "fp8"),
        ("Qwen2.5-7B-Instruct-GPTQ-Int8", "Qwen2.5-7B-Instruct", "int8"),
        ("Llama-3.3-70B-Instruct-quantized.w4a16", "Llama-3.3-70B-Instruct", "int4"),
        ("DeepSeek-R1-0528-FP4", "DeepSeek-R1", "nvfp4"),
    ],
)
def test_a_precision_after_a_catalog_name_gives_an_estimate(name, original, weights):
    model = load_model(name)
    assert (model.name, model.weight_bytes) == (name, load_model(original, weights).weight_bytes)
    assert "was not read" in model.estimated


def test_an_alias_keeps_its_own_hub_id_for_the_launch_command():
    assert load_model("https://huggingface.co/meta-llama/Llama-3.1-8B").name == "meta-llama/Llama-3.1-8B"


@pytest.mark.parametrize(("size", "params"), [("500m", 5e8), ("1.5B", 1.5e9), ("70b", 7e10), ("1t", 1e12)])
def test_a_bare_size_gives_an_estimated_model_of_that_size(size, params):
    model = load_model(size)
    assert model.params_total == pytest.approx(params, rel=0.01)
    assert "only its size is known" in model.estimated


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen3-32bb", "Did you mean 'Qwen3-32B'"),
        ("Qwen3-8B-quantized", "Unknown model"),
        ("0b", "from 200m to 3t"),
        (" ", "No model is named"),
        ("./nowhere/config.json", "no file or folder"),
        ("x" * 5000, "Unknown model"),
        ("someone/Model-7B-GGUF", "llama.cpp"),
        ("mlx-community/Model-4bit", "Apple silicon"),
    ],
    ids=lambda text: text[:30],
)
def test_a_name_that_leads_nowhere_says_what_to_do(name, message):
    with pytest.raises(InputError, match=message):
        load_model(name)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TINY, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(TINY).encode("utf-16"),
        json.dumps(TINY).upper().encode(),
        json.dumps({key: f"{value} " for key, value in TINY.items()} | {"tie_word_embeddings": "False"}).encode(),
        json.dumps(TINY | {"num_hidden_layers": 2.0, "time_step_limit": [0, float("inf")]}).encode(),
    ],
    ids=["bom-crlf", "utf-16", "capitals", "quoted", "floats"],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "my model.json").write_bytes(content)
    model = load_model(tmp_path / "my model.json")
    assert (model.params_total, model.estimated) == (TINY_PARAMS, None)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", json.dumps(TINY)[:60], "truncated"),
        ("config.json", "[1, 2]", "JSON object"),
        ("config.json", "{}", "num_hidden_layers is missing"),
        ("config.json", json.dumps(TINY | {"quantization": {"bits": 4, "group_size": 64}}), "Apple silicon"),
        ("model.gguf", "GGUF", "llama.cpp"),
        ("notes.txt", "", "has no config.json"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unusable_folder_is_refused_with_the_cause(tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_an_edited_config_is_read_again(tmp_path):
    before = load_model(write_config(tmp_path))
    assert load_model(write_config(tmp_path, vocab_size=1001)).params_total == before.params_total + 2 * 128


def test_real_tensors_win_and_only_those_that_an_engine_loads_count(tmp_path):
    loaded = TINY_PARAMS - 1000 * 128 + 500
    tensors = {
        "model.everything.weight": ("F32", [loaded]),
        "lm_head.weight": ("BF16", [1000, 128]),
        "model.layers.2.draft.weight": ("BF16", [9000]),
        "mtp.fc.weight": ("BF16", [9000]),
        "model.layers.0.self_attn.rotary_emb.inv_freq": ("F32", [16]),
    }
    (write_config(tmp_path, tie_word_embeddings=True) / "model.safetensors").write_bytes(safetensors(tensors))
    model = load_model(tmp_path)
    assert (model.weight_bytes, model.estimated) == (2 * loaded, None)


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_count_only_when_all_are_there(tmp_path, indexed):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write_config(tmp_path)
    if indexed:
        index = {"metadata": {"total_size": 1}, "weight_map": dict(zip("ab", names, strict=True))}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / names[0]).write_bytes(safetensors({"a": ("BF16", [TINY_PARAMS])}))
    (tmp_path / names[1]).write_text("version https://git-lfs.github.com/spec/v1")
    assert load_model(tmp_path).checkpoint_bytes is None
    (tmp_path / names[1]).write_bytes(safetensors({"b": ("U8", [64])}))
    assert load_model(tmp_path).weight_bytes == 2 * TINY_PARAMS + 64


def test_tensors_far_from_the_config_cast_doubt_on_the_architecture(tmp_path):
    (write_config(tmp_path) / "model.safetensors").write_bytes(safetensors({"a": ("U8", [TINY_PARAMS])}))
    assert "its tensors hold" in load_model(tmp_path).estimated
