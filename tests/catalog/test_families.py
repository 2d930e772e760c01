import tomllib
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from model_configs import TINY, TINY_PARAMS

from roofcast.catalog.errors import InputError
from roofcast.catalog.models.families import describe
from roofcast.catalog.models.recipes import load_recipes

REFERENCE = tomllib.loads(Path(__file__).with_name("families.toml").read_text())


def config_of(family):
    return {**REFERENCE["common"], **REFERENCE["families"][family].get("keys", {}), "model_type": family}


@pytest.mark.parametrize("family", REFERENCE["families"])
def test_a_family_has_the_parameters_and_windows_that_transformers_gives_it(family):
    expected = REFERENCE["families"][family]
    model = describe(family, config_of(family))
    windowed = [i for i, layer in enumerate(model.layers) if any(getattr(m, "window", None) for m in layer.mixers)]
    assert (model.params_total, windowed) == (expected["params"], expected.get("windowed", []))
    assert model.estimated is None


@pytest.mark.parametrize("folder", ["families", "towers", "catalog"])
def test_every_formula_parses(folder):
    sections = [s for recipe in load_recipes(folder).values() for name, s in recipe.items() if name != "scheme"]
    formulas = [f for section in sections if isinstance(section, dict) for f in section.values() if isinstance(f, str)]
    assert formulas
    for formula in formulas:
        compile(f"({formula})", formula, "eval")


def test_a_nested_config_takes_its_defaults_and_its_vision_tower():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 896}
    model = describe(
        "gemma-3-4b", {"model_type": "gemma3", "text_config": text, "vision_config": {**vision, "patch_size": 14}}
    )
    assert (model.params_total, model.params_active) == (4_300_079_472, 3_880_263_168)  # the published counts


def test_tying_stated_on_the_wrapper_reaches_the_text_model():
    model = describe("wrapped", {"model_type": "llava", "tie_word_embeddings": True, "text_config": TINY})
    assert model.params_total == TINY_PARAMS - 1000 * 128


def test_layers_that_borrow_a_cache_add_nothing_to_it():
    own = describe("own", config_of("gemma4_text") | {"num_hidden_layers": 6})
    borrowing = describe("borrowing", config_of("gemma4_text") | {"num_kv_shared_layers": 6})
    assert borrowing.kv_bytes(5000) == own.kv_bytes(5000) > 0


@pytest.mark.parametrize(
    ("family", "biased"),
    [
        *((family, True) for family in ("deepseek_v3", "deepseek_v4", "glm4_moe", "glm5_next_text", "glm_moe_dsa")),
        *((family, True) for family in ("kimi_linear", "minimax_m2", "nemotron_h")),
        *((family, False) for family in ("deepseek_v2", "gpt_oss", "mixtral", "qwen3_moe")),
    ],
)
def test_a_family_routes_with_a_bias_whether_or_not_its_config_says_so(family, biased):
    assert {layer.experts.biased for layer in describe(family, config_of(family)).layers if layer.experts} == {biased}


def test_kimi_k3s_fields_change_the_weights_that_they_name():
    plain = config_of("kimi_linear")

    def growth(**changes):
        model = describe("k3", plain | changes)
        assert model.estimated is None
        return model.params_total - describe("plain", plain).params_total

    # 11 layers have 8 experts of 3 matrices; 3 have latent attention; 9 have 4 recurrent heads of 32.
    assert growth(routed_expert_hidden_size=64) == 11 * (8 * 3 * 96 * (64 - 256) + 2 * 64 * 256)
    assert growth(mla_use_output_gate=True) == 3 * 256 * 16 * 128
    assert growth(attn_res_block_size=4) == (12 * 4 + 2) * 256
    full_gate = plain["linear_attn_config"] | {"use_full_rank_gate": True}
    assert growth(linear_attn_config=full_gate) == 9 * (256 * 128 - 32 * (256 + 128))


def test_a_compressed_cache_holds_one_vector_for_each_run_of_tokens():
    model = describe("v4", config_of("deepseek_v4") | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]})
    assert [layer.kv_bytes(1024) for layer in model.layers] == [0, 256 * (512 + 128) * 2, 8 * 512 * 2]
    recent = 128 * 512 * 2
    waiting = [0, 8 * 4 * (512 + 128) * 4, 128 * 2 * 512 * 4]
    assert [layer.state_bytes for layer in model.layers] == [recent + size for size in waiting]


def test_a_pooled_indexer_caches_one_key_for_each_pool():
    model = describe("glm", config_of("glm5_next_text") | {"index_kpool": 4})
    assert model.kv_bytes(1024) == 3 * (1024 * 512 + 256 * 128) * 2


def test_yarn_stretches_the_trained_length():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    assert describe("long", TINY | {"rope_scaling": scaling}).max_context == 8192


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "novel"}, "novel, is not a known family"),
        ({"model_type": "novel", "architectures": ["LlamaForCausalLM"]}, "as its class, llama, suggests"),
        ({"model_type": "_decoder"}, "not a known family"),
        ({"architectures": ["NovelForCausalLM"]}, "its class, novel"),
        ({"layer_types": ["full_attention", "holographic"]}, "layer_types"),
        ({"vision_config": {"hidden_size": 64, "depth": 2}}, "vision encoder"),
    ],
)
def test_what_is_not_recognised_is_marked_with_the_reason(changes, reason):
    assert reason in describe("odd", TINY | changes).estimated


def test_an_unknown_family_is_read_by_the_common_spellings():
    experts = {"model_type": "novel", "n_routed_experts": 8, "moe_top_k": 2, "moe_intermediate_size": 64}
    model = describe("odd", TINY | experts)
    assert model.params_total - model.params_active == 2 * 6 * 3 * 128 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": -128}, "hidden_size is -128"),
        ({"hidden_size": float("nan")}, "hidden_size is nan"),
        ({"intermediate_size": "wide"}, "intermediate_size is 'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"layer_types": ["full_attention"]}, "layer_types is a list of 1"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot pick 9 of 8"),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 1}, "moe_intermediate_size is missing"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 2}, "keeps a cache"),
        ({"model_type": "bert"}, "not a decoder-only"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a decoder-only"),
    ],
)
def test_an_unusable_config_is_refused_by_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        describe("bad", TINY | changes)


@given(st.sampled_from(list(REFERENCE["families"])), st.data())
def test_any_damage_to_a_config_is_refused_or_leaves_positive_sizes(family, data):
    config = config_of(family)
    junk = st.sampled_from([None, 0, -1, 1.5, float("inf"), 10**30, True, "", "x", [], [1], {}, {"a": 1}])
    config[data.draw(st.sampled_from(list(config)))] = data.draw(junk)
    try:
        model = describe("damaged", config)
    except InputError:
        return
    assert 0 < model.params_active <= model.params_total < model.weight_bytes
