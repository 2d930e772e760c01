import json

import pytest
from model_configs import ATTENTION_WEIGHTS, LINEAR_WEIGHTS, MLP_WEIGHTS, OTHER_PARAMS, TINY, TINY_PARAMS, write_config

from roofcast.catalog.errors import InputError
from roofcast.catalog.models import load_model

ROWS = 2 * (256 + 128 + 512 + 128)  # output channels of all the linear layers
INPUTS = 2 * (6 * 128 + 256)  # input channels of the seven modules in each layer
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"], **more}


def quantized(tmp_path, settings, **changes):
    return load_model(write_config(tmp_path, quantization_config=settings, **changes))


def precisions(layer):
    return {linear.name: linear.dtype for linear in (*layer.linears, *layer.expert_linears)}


@pytest.mark.parametrize(
    ("settings", "dtype", "linear_bytes"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", LINEAR_WEIGHTS * (0.5 + 2.5 / 64)),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, "int8", LINEAR_WEIGHTS * (1 + 3 / 32) + 4 * INPUTS),
        (
            {"quant_method": "gptq", "bits": 3, "group_size": -1},
            "int4",
            LINEAR_WEIGHTS * 3 / 8 + ROWS * 19 / 8 + 4 * INPUTS,
        ),
        ({"quant_method": "fp8"}, "fp8", LINEAR_WEIGHTS + 4 * 14),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8-block", LINEAR_WEIGHTS * (1 + 4 / 64**2)),
        (compressed(FP8), "fp8", LINEAR_WEIGHTS + 2 * ROWS),
        (compressed({"num_bits": 8, "type": "int", "strategy": "channel"}), "int8", LINEAR_WEIGHTS + 2 * ROWS),
        (compressed({"num_bits": 4, "type": "int", "group_size": 32}), "int4", LINEAR_WEIGHTS * (0.5 + 2 / 32)),
        (compressed({"num_bits": 4, "type": "float", "group_size": 32}), "mxfp4", LINEAR_WEIGHTS * 17 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", LINEAR_WEIGHTS * 9 / 16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", LINEAR_WEIGHTS * (0.5 + 4 / 64)),
    ],
)
def test_a_scheme_is_sized_with_its_scales_and_zero_points(tmp_path, settings, dtype, linear_bytes):
    model = quantized(tmp_path, settings)
    assert (model.weights, model.weight_bytes) == (dtype, linear_bytes + 2 * OTHER_PARAMS)
    assert (model.params_total, model.estimated) == (TINY_PARAMS, None)
    assert model.kv_bytes(1) == 2 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    "pattern", ["self_attn", "model.layers.*.self_attn", "*self_attn*", r"re:.*self_attn\.[qkvo]_proj$"]
)
def test_skipped_modules_stay_at_16_bits(tmp_path, pattern):
    model = quantized(tmp_path, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [pattern]})
    assert model.weight_bytes == MLP_WEIGHTS * 9 / 16 + 2 * (ATTENTION_WEIGHTS + OTHER_PARAMS)


def test_a_skipped_name_covers_only_its_own_module(tmp_path):
    names = ["model.layers.1.mlp.down_proj", "gate", "vision_model.model.layers.0.self_attn.q_proj"]
    model = quantized(tmp_path, compressed(FP8, ignore=names), num_hidden_layers=12)
    plain = [(i, name) for i, layer in enumerate(model.layers) for name, d in precisions(layer).items() if d == "bf16"]
    assert plain == [(1, "dense.down")]


def test_mxfp4_quantises_the_experts_alone(tmp_path):
    model = quantized(tmp_path, {"quant_method": "mxfp4"}, model_type="gpt_oss", num_local_experts=8)
    assert {name for name, dtype in precisions(model.layers[0]).items() if dtype == "mxfp4"} == {
        "experts.up",
        "experts.down",
    }


@pytest.mark.parametrize(
    ("settings", "attention", "mlp"),
    [
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}}, "bf16", "int4"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 8}}}, "int4", "int8"),
        (
            {"quant_algo": "MIXED", "quantized_layers": {"model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}}},
            "bf16",
            "fp8",
        ),
    ],
)
def test_precisions_may_differ_by_module(tmp_path, settings, attention, mlp):
    found = precisions(quantized(tmp_path, settings).layers[0])
    assert (found["attention.qkv"], found["dense.up"]) == (attention, mlp)


def test_a_sidecar_declares_the_weights_and_the_cache(tmp_path):
    sidecar = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (write_config(tmp_path) / "hf_quant_config.json").write_text(json.dumps(sidecar))
    model = load_model(tmp_path)
    assert (model.weights, model.cache_dtype(), model.cache_dtype("bf16")) == ("nvfp4", "fp8", "bf16")


def test_settings_inside_the_text_config_count(tmp_path):
    text = TINY | {"quantization_config": compressed(FP8, kv_cache_scheme={"num_bits": 8, "type": "float"})}
    model = load_model(write_config(tmp_path, {"model_type": "llava", "text_config": text}))
    assert (model.weights, model.kv_dtype) == ("fp8", "fp8")


def test_an_unknown_method_is_marked_as_estimated(tmp_path):
    assert "novel" in quantized(tmp_path, {"quant_method": "novel", "bits": 2}).estimated


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 0}, "0 bits"),
        ({"quant_method": "awq", "group_size": 0}, "not a group size"),
        ({"quant_method": "gptq"}, "'bits' is missing"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "not a regular expression"),
        ("fp8", "should be a JSON object"),
    ],
)
def test_unreadable_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        quantized(tmp_path, settings)


def test_asking_for_a_precision_leaves_embeddings_and_head_at_16_bits(tmp_path):
    model = load_model(write_config(tmp_path), "int4")
    assert model.weight_bytes == LINEAR_WEIGHTS * (0.5 + 2 / 128) + 2 * OTHER_PARAMS
    assert model.converted_from == "bf16"


def test_asking_for_a_checkpoints_own_precision_changes_nothing():
    assert load_model("DeepSeek-V3", "fp8") == load_model("DeepSeek-V3")


def test_asking_for_16_bits_undoes_quantisation():
    assert load_model("Qwen3-32B-AWQ", "bf16").weight_bytes == 65_524_246_528
