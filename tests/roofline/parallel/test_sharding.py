import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from roofcast.catalog.errors import InputError
from roofcast.catalog.models import catalog_models, load_model
from roofcast.roofline.parallel.parallelism import Parallelism, parallelisms
from roofcast.roofline.parallel.sharding import shard

models = st.sampled_from(catalog_models())


def kv_per_token(stage):
    return sum(layer.kv_bytes(1) for layer in stage.layers)


def test_a_shard_has_the_matrices_that_an_engine_runs():
    (stage,) = shard(load_model("Llama-3.1-70B"), Parallelism(tp=4))
    shapes = [(linear.n, linear.k) for linear in (*stage.layers[0].linears, stage.head)]
    assert shapes == [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168), (32064, 8192)]


def test_kv_heads_are_split_and_then_replicated():
    model = load_model("Qwen3-30B-A3B")  # 48 layers, 4 KV heads of 128
    assert [kv_per_token(shard(model, Parallelism(tp))[0]) for tp in (1, 2, 4, 8)] == [98_304, 49_152, 24_576, 24_576]


def test_a_latent_cache_is_whole_on_every_gpu():
    assert kv_per_token(shard(load_model("DeepSeek-V3"), Parallelism(tp=8))[0]) == 61 * 576 * 2


def test_expert_parallelism_deals_out_whole_experts_for_the_same_bytes():
    model = load_model("Mixtral-8x7B")
    (sliced,), (dealt,) = shard(model, Parallelism(4)), shard(model, Parallelism(4, expert_parallel=True))
    assert (sliced.layers[0].experts.held, sliced.layers[0].experts.ffn) == (8, 3584)
    assert (dealt.layers[0].experts.held, dealt.layers[0].experts.ffn) == (2, 14336)
    assert dealt.weight_bytes == sliced.weight_bytes


def test_spare_layers_go_to_the_stages_before_the_last():
    stages = shard(load_model("Llama-3.1-8B"), Parallelism(pp=5))
    assert [len(stage.layers) for stage in stages] == [6, 6, 7, 7, 6]
    assert [stage.head is not None for stage in stages] == [False, False, False, False, True]


def test_shards_follow_the_real_size_of_a_checkpoint():
    model = replace(load_model("Qwen3-8B"), checkpoint_bytes=17_000_000_000)
    assert sum(stage.weight_bytes for stage in shard(model, Parallelism(pp=2))) == pytest.approx(17e9, abs=1)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("Llama-3.1-8B", {"tp": 3}, "TP 3 does not divide the 32 query heads .* Use --tp 1, 2, 4, 8, 16, 32,"),
        ("phi-4", {"tp": 4}, "neither split nor replicate the 10 KV heads"),
        ("Mixtral-8x7B", {"tp": 16, "expert_parallel": True}, "does not divide the 8 experts"),
        ("Llama-3.1-8B", {"expert_parallel": True}, "has no experts"),
        ("Llama-3.1-8B", {"pp": 33}, "32 layers"),
        ("Llama-3.1-8B", {"tp": 0}, "--tp must be from 1"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_rule(name, layout, message):
    with pytest.raises(InputError, match=message):
        shard(load_model(name), Parallelism(**layout))


@given(models, st.integers(1, 8))
def test_pipeline_stages_sum_to_the_whole(model, pp):
    stages = shard(model, Parallelism(pp=pp))
    second_table = model.head.bytes if model.tied and pp > 1 else 0
    assert sum(stage.weight_bytes for stage in stages) == model.weight_bytes + second_table
    assert sum(map(kv_per_token, stages)) == model.kv_bytes(1)


@given(models, st.data())
def test_tensor_shards_sum_to_the_whole_and_the_little_that_is_replicated(model, data):
    tp = data.draw(st.sampled_from([way.tp for way in parallelisms(model, pp=1)]))
    assert model.weight_bytes <= tp * shard(model, Parallelism(tp))[0].weight_bytes < 1.07 * model.weight_bytes


def test_every_allowed_way_is_listed_and_a_given_degree_is_kept():
    phi = load_model("phi-4")  # 40 query heads, 10 KV heads
    assert [(way.tp, way.pp) for way in parallelisms(phi, widest_tp=8, pp=3)] == [(1, 3), (2, 3), (5, 3)]
    assert [way.gpus for way in parallelisms(phi, tp=10)] == list(range(10, 161, 10))
