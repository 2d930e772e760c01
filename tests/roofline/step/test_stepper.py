import pytest
from hypothesis import given, strategies as st

from roofcast.catalog.models import catalog_models, load_model
from roofcast.roofline.cards.lookup import calibrate
from roofcast.roofline.step.stepper import Batch, Chunk, Stepper

LLAMA = "Llama-3.1-8B"
MIXED = Batch(7, 3000, (Chunk(200, 1000), Chunk(64, count=2)))


def stepper(model=LLAMA, gpu="h100-sxm", weights=None, spec=False, **layout):
    return Stepper(load_model(model, weights), calibrate(gpu, spec), **layout)


def costs(stepper, batch, name):
    return [cost for cost in stepper.breakdown(batch) if cost.name.startswith(name)]


def total(costs, quantity):
    return sum(cost.count * getattr(cost.op, quantity) for cost in costs)


def test_the_datasheet_ceilings_of_a_72b_model_on_two_cards():
    """Bandwidth alone gives 92 and 1,870 tokens a second. Activations and all-reduce take a little off a batch."""
    ceiling = stepper("Qwen/Qwen2.5-72B-Instruct", weights="fp8", spec=True, tp=2, kv_dtype="fp8")
    assert 1 / ceiling.seconds(Batch(1, 1024)) == pytest.approx(92, rel=0.01)
    assert 0.96 * 1870 < 32 / ceiling.seconds(Batch(32, 8000)) < 1870


@pytest.mark.parametrize(
    ("weights", "batch", "measured_ms"),
    [
        ("bf16", Batch(32, 1024), 8.015),
        ("fp8", Batch(32, 8192), 15.645),
        ("int4", Batch(chunks=(Chunk(2048),)), 48.598),
    ],
)
def test_whole_passes_measured_on_an_h100_are_met_within_5_percent(weights, batch, measured_ms):
    assert stepper(weights=weights).seconds(batch) * 1e3 == pytest.approx(measured_ms, rel=0.05)


def test_the_cache_is_read_once_for_each_kv_head():
    queries_and_outputs = 32 * 2 * 4096 * 2
    assert total(costs(stepper(), Batch(1, 1024), "decode attention"), "traffic") == 134_217_728 + queries_and_outputs


def test_prefill_does_two_flops_for_each_weight_and_token_and_one_row_of_logits():
    gemms = [cost for cost in stepper().breakdown(Batch(chunks=(Chunk(1000),))) if cost.op.name == "gemm"]
    assert total(gemms, "flops") == 2 * 1000 * 6_979_321_856 + 2 * 128_256 * 4096


def test_chunks_attend_to_as_much_as_the_whole_prompt():
    whole = costs(stepper(), Batch(chunks=(Chunk(3000),)), "prefill attention")
    pieces = costs(stepper(), Batch(chunks=(Chunk(2048), Chunk(952, 2048))), "prefill attention")
    assert total(pieces, "flops") == total(whole, "flops")


def test_a_batch_reads_only_the_experts_that_it_touches():
    moe = stepper("Qwen3-30B-A3B")
    one_expert = 48 * 3 * 2048 * 768 * 2
    touched = [total(costs(moe, Batch(size, 1), "experts"), "traffic") / one_expert for size in (1, 16, 512)]
    assert touched[0] == pytest.approx(8, rel=0.01)
    assert 40 < touched[1] < 16 * 8
    assert touched[2] == pytest.approx(128, rel=0.01)


def test_expert_parallelism_waits_for_the_busiest_gpu():
    whole, share = (
        total(costs(stepper("Qwen3-30B-A3B", tp=tp, expert_parallel=tp > 1), Batch(64, 1), "experts"), "flops")
        for tp in (1, 4)
    )
    assert whole / 4 < share < whole / 3


def test_latent_attention_reads_the_whole_cache_on_every_gpu():
    traffic = total(costs(stepper("DeepSeek-V3", tp=8, kv_dtype="bf16"), Batch(1, 102_400), "MLA"), "traffic")
    assert traffic == pytest.approx(100 * 71_958_528, rel=0.001)


def test_windowed_layers_stop_growing():
    model = stepper("gpt-oss-20b")
    short, long = (total(costs(model, Batch(1, n), "decode attention, windowed"), "traffic") for n in (1000, 100_000))
    assert short == long > 0


def test_fp8_weights_on_ampere_save_bytes_but_not_arithmetic():
    bf16, fp8 = (stepper(gpu="a100-sxm-80", weights=weights) for weights in ("bf16", "fp8"))
    prefill = Batch(chunks=(Chunk(8192),))
    assert fp8.seconds(prefill) >= 0.95 * bf16.seconds(prefill)
    assert fp8.seconds(Batch(1, 128)) < 0.75 * bf16.seconds(Batch(1, 128))
    assert not costs(fp8, prefill, "quantise")
    assert any("16 bits" in caveat for caveat in fp8.caveats(prefill))


def test_tensor_parallelism_pays_for_two_all_reduces_a_layer():
    [reduce] = costs(stepper(tp=4), Batch(10, 1), "all-reduce")
    assert (reduce.count, reduce.op.gpus, reduce.op.bytes) == (64, 4, 10 * 4096 * 2)


def test_a_pipeline_divides_the_pace_but_not_the_latency():
    one, four = stepper(), stepper(pp=4)
    assert one.seconds(MIXED) < four.seconds(MIXED) < 1.02 * one.seconds(MIXED)


def test_an_empty_batch_is_free():
    assert (stepper(pp=2).seconds(Batch()), stepper(pp=2).breakdown(Batch())) == (0, [])


@pytest.mark.parametrize("gpu", ["h100-sxm", "rtx-3090"])
def test_every_catalog_model_adds_up_and_is_slower_than_its_ceiling(gpu):
    for model in catalog_models():
        real, ceiling = (Stepper(model, calibrate(gpu, spec), pp=2) for spec in (False, True))
        assert sum(cost.seconds for cost in real.breakdown(MIXED)) == pytest.approx(real.seconds(MIXED))
        assert 1 < real.seconds(MIXED) / ceiling.seconds(MIXED) < 15, model.name


@given(st.integers(1, 512), st.integers(1, 65_536))
def test_twice_the_context_never_makes_decoding_faster(batch, context):
    model = stepper()
    assert model.seconds(Batch(batch, 2 * context)) > 0.99 * model.seconds(Batch(batch, context))
