import pytest
from model_configs import TINY, write_config

from roofcast.catalog.models import load_model
from roofcast.catalog.models.families import describe
from roofcast.catalog.models.sizes import size_model

MOE = TINY | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize("config", [TINY, MOE], ids=["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("routed_expert_hidden_size", 32),
        ("kv_compression_ratio", 0.25),
        ("num_memory_layers", 1),
        ("memory_layers", [0]),
        ("compress_ratios", [0, 4]),
        ("ffn_dim_multiplier", 1.3),
        ("share_kv", True),
        ("attention_type", "linear"),
        ("kv_lora_rank", 16),  # which other families read
    ],
)
def test_a_field_that_may_change_the_size_is_named_in_a_warning(tmp_path, config, field, value):
    sizes = size_model(load_model(write_config(tmp_path, config, **{field: value})))
    assert sizes.estimated
    assert sizes.warnings[0].endswith(f"not understood: {field}.")


def test_experts_are_not_understood_in_a_family_that_has_none():
    assert "num_experts, num_experts_per_tok" in describe("odd", MOE | {"model_type": "llama"}).estimated


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_size": None, "num_memory_layers": 0, "share_kv": False, "memory_layers": [], "extra_dims": [0, 0]},
        {"kv_compression_ratio": 1, "compress_ratios": [1, 1], "extras": {"num_layers": 0}},
        {"top_k": 50, "num_beams": 4, "no_repeat_ngram_size": 3, "use_cache": True, "image_token_index": 7},
        {"hidden_dropout": 0.1, "layer_norm_eps": 1e-5, "hidden_act": "silu", "router_aux_loss_coef": 0.01},
        {"rope_scaling": {"low_freq_factor": 2, "rope_type": "llama3"}, "rotary_dim": 16, "pretraining_tp": 2},
        {"quantization_config": {"group_size": 128}, "id2label": {"0": "layer"}, "trained_by": "someone"},
        {"max_window_layers": 2, "sliding_window": 512, "use_sliding_window": False},
    ],
)
def test_ordinary_fields_and_those_that_are_switched_off_raise_no_doubt(fields):
    assert describe("plain", MOE | fields).estimated is None


def test_fields_are_found_in_a_wrapper_its_text_config_and_nested_objects():
    text = TINY | {"num_loops": 2, "adapter": {"hidden_size": 8}}
    model = describe("odd", {"model_type": "llava", "text_config": text, "image_size": 336, "talker_layers": 4})
    assert model.estimated.endswith(": num_loops, adapter.hidden_size, talker_layers")


def test_a_new_field_is_found_inside_an_object_that_is_read():
    delta = {"kda_layers": [1], "num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "state_rank": 8}
    config = MOE | {"model_type": "kimi_linear", "num_experts_per_token": 2, "linear_attn_config": delta}
    del config["num_experts_per_tok"]
    assert describe("odd", config).estimated.endswith(": linear_attn_config.state_rank")


def test_an_unknown_family_gives_both_reasons_and_a_long_list_is_cut_short():
    reason = describe("odd", TINY | {"model_type": "novel"} | {f"rank_{n}": 8 for n in range(20)}).estimated
    assert "not a known family" in reason
    assert reason.endswith("rank_11 and 8 more")
