"""What pooling tokens does to a step's work and to a GPU's share."""

import pytest

from roofcast.catalog.models import CompressedAttention, Layer, load_model
from roofcast.roofline.parallel.parallelism import Parallelism
from roofcast.roofline.parallel.sharding import shard
from roofcast.roofline.step.forward import Chunk, chunk_work, decode_work

SHAPE = {"heads": 8, "head_dim": 64, "q_rank": 32, "out_groups": 2, "out_rank": 16, "recent": 16, "pool": 4}
INDEXER = {"index_heads": 2, "index_dim": 32, "index_top_k": 100}


def layer_of(**fields):
    return Layer(128, (CompressedAttention(**fields),), ())


@pytest.mark.parametrize(
    ("indexer", "context", "read"), [({}, 3, [3]), ({}, 4000, [16 + 1000]), (INDEXER, 4000, [16 + 100, 1000])]
)
def test_decode_reads_the_recent_tokens_and_the_picked_runs(indexer, context, read):
    assert [work.op.context for work in decode_work(layer_of(**SHAPE, **indexer), 1, context, "bf16")] == read


@pytest.mark.parametrize("indexer", [{}, INDEXER])
@pytest.mark.parametrize(("tokens", "context"), [(2048, 0), (512, 4000), (1, 4000)])
def test_prefill_does_the_work_of_each_token_in_turn(indexer, tokens, context):
    most = indexer.get("index_top_k", 10**9)
    pairs = sum(min(seen, 16) + min(seen // 4, most) for seen in range(context + 1, context + tokens + 1))
    work = chunk_work(layer_of(**SHAPE, **indexer), Chunk(tokens, context), "bf16")
    assert sum(op.flops for name, op in work if name != "indexer") == pytest.approx(4 * pairs * 8 * 64, rel=0.01)


def test_tensor_parallelism_divides_the_heads_and_copies_the_cache():
    model = load_model("DeepSeek-V4-Flash")
    (stage,) = shard(model, Parallelism(tp=8))
    shapes = {linear.name: (linear.n, linear.k) for linear in stage.layers[2].linears}
    assert [shapes[f"compressed.{part}"] for part in ("q_up", "narrow", "out")] == [
        (8 * 512, 1024),
        (1024, 8 * 512),
        (4096, 1024),
    ]
    assert sum(layer.kv_bytes(2**20) for layer in stage.layers) == model.kv_bytes(2**20) == 6880 * 2**20
