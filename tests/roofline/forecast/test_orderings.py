"""What must hold between forecasts, whatever their figures."""

from functools import cache
from itertools import permutations

import pytest
from hypothesis import given, strategies as st

from roofcast.catalog.gpus import load_gpus
from roofcast.roofline import api
from roofcast.roofline.operations import Moe

BATCHES = [api.Batch(1, 1000), api.Batch(32, 1000), api.Batch(256, 1000), api.Batch(chunks=(api.Chunk(2048),))]
calibrate = cache(api.calibrate)


def is_better(one, other):
    return (
        one.compute_capability == other.compute_capability
        and one.bandwidth * one.share_after_ecc >= other.bandwidth * other.share_after_ecc
        and one.peaks["bf16"] >= other.peaks["bf16"]
        and (one.tdp_w or 0) >= (other.tdp_w or 1e9)
    )


def plan(gpu, model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **options), calibrate(gpu)).plan


@given(
    st.sampled_from(
        [(one.id, other.id) for one, other in permutations(load_gpus().values(), 2) if is_better(one, other)]
    ),
    st.sampled_from(["Qwen3-8B", "Qwen3-30B-A3B"]),
    st.sampled_from(["bf16", "fp8", "int4"]),
    st.sampled_from(BATCHES),
)
def test_a_card_that_is_better_in_every_respect_is_never_slower(cards, model, weights, batch):
    better, lesser = (api.Stepper(api.load_model(model, weights), calibrate(card)).seconds(batch) for card in cards)
    assert better <= 1.02 * lesser


@pytest.mark.parametrize("tokens", [1, 32, 2048])
@pytest.mark.parametrize("lesser", ["h100-sxm", "l40s", "rtx-pro-6000-server"])
def test_a_b200_loses_to_no_smaller_card_on_int4_experts(tokens, lesser):
    experts = Moe("int4", tokens, 2048, 768, 128, 8)
    assert calibrate("b200").seconds(experts) <= calibrate(lesser).seconds(experts)


@given(
    st.sampled_from(["h100-sxm", "l40s", "rtx-5090"]),
    st.sampled_from(["vllm", "sglang", "trtllm"]),
    st.sampled_from([1, 4, 32]),
    st.sampled_from([512, 4000]),
    st.sampled_from([2, 3, 50]),
)
def test_no_forecast_beats_the_datasheet(gpu, engine, users, prompt, reply):
    load = {"engine": engine, "concurrency": users, "input_len": prompt, "output_len": reply}
    real, ideal = plan(gpu, **load), plan(gpu, spec=True, **load)
    assert all(getattr(real, name).mean >= getattr(ideal, name).mean for name in ("ttft_ms", "tpot_ms", "latency_ms"))
    assert real.output_tok_s.mean <= ideal.output_tok_s.mean


@pytest.mark.parametrize(
    "doubt",
    [{"gpu": "h100-nvl"}, {"model": "Qwen3-30B-A3B"}, {"tp": 4, "link": "pcie5"}, {"rate": 24, "replicas": 1}],
)
def test_each_doubt_widens_the_range(doubt):
    usual, doubtful = (plan(**{"gpu": "h100-sxm"} | each).tpot_ms for each in ({}, doubt))
    assert doubtful.high / doubtful.low > 1.05 * usual.high / usual.low


def test_borrowed_int4_is_not_called_published():
    assert plan("h200-sxm", weights="int4").calibration.source == "borrowed"
