"""Which timings count, and how they are interpolated."""

import math

import pytest
from hypothesis import given, strategies as st
from made_up import H100, ROWS, SHAPES, calibration_of, gemms, profile_of, timed
from msgspec.structs import replace

from roofcast.catalog.gpus import load_gpus
from roofcast.roofline import operations as ops
from roofcast.roofline.calibration import Calibration
from roofcast.roofline.calibration.borrowing import shipped_evidence
from roofcast.roofline.calibration.providers import grouped
from roofcast.roofline.calibration.surface import Law, Surface
from roofcast.roofline.cards.lookup import calibrate
from roofcast.roofline.cards.summary import card_figures
from roofcast.roofline.operations import DecodeAttention, Gemm
from roofcast.roofline.profiles.datasheet import ideal_seconds, ideal_times
from roofcast.roofline.profiles.profile import Measurement, Telemetry
from roofcast.roofline.profiles.store import shipped_ids

LARGE = Gemm("bf16", 8192, 8192, 8192)
THIN = Gemm("bf16", 16, 8192, 8192)


def calibrated(rows):
    return calibration_of(profile_of(rows))


def efficiency(rows, op):
    return ideal_seconds(op, H100) / calibrated(rows).seconds(op)


def test_spec_is_the_roofline():
    datasheet = calibrate("h100-sxm", spec=True)
    assert datasheet.seconds(LARGE) == pytest.approx(2 * 8192**3 / 989.4e12)
    assert datasheet.seconds(THIN) == pytest.approx(2 * (8192**2 + 2 * 16 * 8192) / 3350e9)
    assert datasheet.seconds(ops.AllReduce("bf16", 10**9, 4)) == pytest.approx(1.5e9 / 450e9)
    assert (datasheet.source, datasheet.source_of(LARGE)) == ("spec", "spec")


def test_a_measured_point_comes_back_exactly():
    rows = [replace(row, seconds=row.seconds * (1 + index % 3 / 30)) for index, row in enumerate(gemms())]
    calibration = calibrated(rows)
    assert [calibration.seconds(row.op) for row in rows] == pytest.approx([row.seconds for row in rows])


@pytest.mark.parametrize(
    "op", [Gemm("bf16", 4, 5120, 3584), Gemm("bf16", 1, 256, 512), Gemm("bf16", 2**16, 10**5, 8192)]
)
def test_a_card_that_obeys_the_law_is_predicted_between_and_beyond_the_grid(op):
    law = Law(latency=5e-6, memory_stretch=1.25, compute_stretch=1.6)
    rows = [replace(row, seconds=law.seconds(*ideal_times(row.op, H100))) for row in gemms()]
    assert calibrated(rows).seconds(op) == pytest.approx(law.seconds(*ideal_times(op, H100)), rel=0.02)


def test_two_timings_are_enough_for_a_sane_surface():
    rows = [timed(THIN, 0.5), timed(LARGE, 0.5)]
    for op in (Gemm("bf16", 1, 4096, 14336), Gemm("bf16", 8, 57344, 8192), Gemm("bf16", 2048, 4096, 4096)):
        assert efficiency(rows, op) == pytest.approx(0.5, rel=0.1)


def test_one_row_past_a_tile_costs_far_more_than_one_row():
    calibration = calibrated(gemms())
    at_255, at_256, at_257 = (calibration.seconds(replace(LARGE, m=m)) for m in (255, 256, 257))
    assert at_256 / at_255 < 1.005
    assert at_257 / at_256 > 1.05


def test_the_fastest_provider_counts():
    assert efficiency(gemms(0.4, impl="slow") + gemms(0.6, impl="fast"), THIN) == pytest.approx(0.6)


def test_a_slow_provider_does_not_stand_for_the_shapes_that_only_it_ran():
    rows = gemms(0.6, impl="fast", shapes=SHAPES[:-1]) + gemms(0.1, impl="slow")
    assert efficiency(rows, Gemm("bf16", 16, *SHAPES[-1])) == pytest.approx(0.6, rel=0.1)


def test_our_own_kernel_counts_only_where_no_library_ran():
    rows = gemms(0.7, impl="triton") + gemms(0.5, impl="torch.matmul", rows=ROWS[3:])
    assert efficiency(rows, LARGE) == pytest.approx(0.5)
    assert efficiency(rows, THIN) == pytest.approx(0.7)


def test_the_probed_card_supersedes_the_same_kernel_on_another():
    assert efficiency(gemms(0.5) + gemms(0.55, source="published"), LARGE) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "op",
    [
        DecodeAttention("bf16", 64, 4096, 32, 8, 128, window=1024),
        ops.MlaDecode("bf16", 64, 4096, 16, 512, 64),
        ops.Moe("int4", 64, 2048, 768, 128, 8),
        ops.AllReduce("bf16", 2**20, 2),
        *(replace(LARGE, dtype=dtype) for dtype in ("fp8-block", "int8", "nvfp4", "mxfp4")),
    ],
    ids=lambda op: f"{op.name}-{op.dtype}",
)
def test_each_kind_of_probe_sets_its_own_operation(op):
    whole_context = [timed(DecodeAttention("bf16", batch, 4096, 32, 8, 128), 0.9) for batch in (1, 64)]
    rows = [*gemms(), *whole_context, timed(op, 0.2, "triton")]
    assert (efficiency(rows, op), calibrated(rows).source_of(op)) == (pytest.approx(0.2), "probed")


def test_contiguous_attention_is_of_no_use_to_an_engine():
    op = DecodeAttention("bf16", 64, 4096, 32, 8, 128)
    assert efficiency([timed(op, 0.9, "sdpa unpaged"), timed(op, 0.7, "paged")], op) == pytest.approx(0.7)


def test_a_sustained_timing_outranks_a_burst():
    assert efficiency(gemms(0.8, timing="burst") + gemms(0.7, rows=ROWS[3:]), LARGE) == pytest.approx(0.7)


@pytest.mark.parametrize("timing", ["burst", None])
def test_bursts_alone_are_derated_only_where_power_limits_them(timing):
    rows = gemms(0.8, timing=timing)
    assert efficiency(rows, LARGE) == pytest.approx(0.8 / 1.12)
    assert efficiency(rows, THIN) == pytest.approx(0.8)


def test_a_slow_kernel_does_not_set_the_power_cap():
    rows = gemms(0.7) + gemms(0.3, "int4", impl="triton") + gemms(0.75, "int4", timing="burst")
    assert efficiency(rows, replace(LARGE, dtype="int4")) == pytest.approx(0.7)


def test_a_cache_hit_is_rejected():
    hit = Gemm("bf16", 16, 3072, 3072)
    assert efficiency([*gemms(0.5), timed(hit, 1.5)], hit) == pytest.approx(0.5, rel=0.1)


def test_a_timing_that_only_its_warm_activations_put_over_the_pins_counts():
    narrow = Gemm("fp8", 2048, 256, 256)  # 2.1 MB of activations, and 66 kB of weights
    assert efficiency([*gemms(0.5, "fp8"), timed(narrow, 1.2)], narrow) == pytest.approx(1.2)


def test_a_provider_with_cache_hits_loses_its_other_small_timings():
    small, hit = Gemm("bf16", 16, 1536, 1536), Gemm("bf16", 16, 3072, 3072)
    rows = [*gemms(0.5, timing=None), timed(hit, 1.5, timing=None), timed(small, 0.95, timing=None)]
    assert efficiency(rows, small) < 0.6


def test_a_measured_stair_is_kept_but_a_slow_path_is_padded_round():
    ragged, padded = replace(LARGE, m=257), replace(LARGE, m=320)
    assert efficiency([*gemms(0.5), timed(ragged, 0.3)], ragged) == pytest.approx(0.3)
    assert efficiency([*gemms(0.5), timed(ragged, 0.05)], padded) == pytest.approx(0.5, rel=0.1)


def test_a_small_batch_that_is_slower_than_a_larger_one_costs_as_much_as_that():
    one_row = replace(THIN, m=1)
    calibration = calibrated([*gemms(0.5, rows=ROWS[1:]), timed(one_row, 0.1)])
    assert calibration.seconds(one_row) == pytest.approx(calibration.seconds(THIN))


def test_watts_come_from_the_most_similar_metered_operation():
    rows = [replace(row, joules=row.seconds * watts) for row, watts in ((timed(LARGE), 700), (timed(THIN), 400))]
    calibration = calibrated(gemms() + rows)
    assert calibration.watts(Gemm("bf16", 4096, 4096, 4096)) == pytest.approx(700)
    assert calibration.watts(DecodeAttention("bf16", 64, 4096, 32, 8, 128)) == pytest.approx(400)


def test_a_power_reading_during_a_burst_is_not_trusted():
    rows = gemms(timing="burst", telemetry=Telemetry(power_w=90))
    assert Calibration(load_gpus()["l4"], [profile_of(rows)]).watts(LARGE) is None


@pytest.mark.parametrize("gpu_id", shipped_ids())
def test_a_weight_shape_left_out_is_predicted_from_the_others(gpu_id):
    evidence = shipped_evidence(gpu_id)
    rows = evidence.counted("gemm", "bf16")
    errors = []
    for (n, k), held_out in grouped(rows, lambda row: (row.op.n, row.op.k)).items():
        surface = Surface([row for row in rows if row not in held_out], evidence.gpu)
        errors += [abs(surface.seconds(row.op, evidence.gpu) / row.seconds - 1) for row in held_out if n * k > 4e6]
    assert sum(errors) / len(errors) < 0.08


sizes = st.integers(0, 15).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))
widths = sizes.map(lambda size: size + 1024)
weights = st.sampled_from(["fp32", "bf16", "fp16", "fp8", "fp8-block", "int8", "int4", "nvfp4", "mxfp4"])
caches = st.sampled_from(["bf16", "fp16", "fp8", "int8"])
heads = st.sampled_from([8, 40, 128]), st.sampled_from([1, 8]), st.sampled_from([64, 128, 256])
operations = st.one_of(
    st.builds(Gemm, weights, sizes, widths, widths),
    st.builds(DecodeAttention, caches, sizes, sizes, *heads),
    st.builds(ops.PrefillAttention, caches, st.integers(1, 8), sizes, *heads, sizes),
    st.builds(ops.MlaDecode, caches, sizes, sizes, heads[0], st.just(512), st.just(64)),
    st.builds(ops.Moe, weights, sizes, widths, widths, st.sampled_from([8, 512]), st.sampled_from([1, 8])),
)


@pytest.mark.parametrize("gpu_id", [*shipped_ids(), "t4", "rtx-5090"])
@given(operations)
def test_any_shape_is_slower_than_the_pins_and_not_absurdly_so(gpu_id, op):
    calibration = calibrate(gpu_id)
    assert op.traffic / calibration.gpu.bandwidth <= calibration.seconds(op)
    assert calibration.seconds(op) < 300e-6 + 50 * ideal_seconds(op, calibration.gpu)


@pytest.mark.parametrize("gpu_id", shipped_ids())
@given(weights, sizes, widths, widths)
def test_four_times_the_rows_are_never_much_cheaper(gpu_id, dtype, m, n, k):
    seconds = calibrate(gpu_id).seconds
    assert seconds(Gemm(dtype, 4 * m, n, k)) > 0.8 * seconds(Gemm(dtype, m, n, k))


timings = st.builds(
    Measurement,
    op=operations | st.builds(ops.Read, st.just("fp32"), sizes) | st.builds(ops.silu_mul, sizes, sizes),
    impl=st.sampled_from(["triton", "vllm", "other"]),
    seconds=st.floats(1e-9, 1e4),
    source=st.sampled_from(["probed", "published"]),
    timing=st.sampled_from([None, "burst", "sustained"]),
)


@given(st.lists(timings, max_size=30), operations)
def test_any_readable_profile_gives_finite_answers(rows, op):
    calibration = calibrated(rows)
    assert all(0 < calibration.seconds(each) < math.inf for each in (op, *(row.op for row in rows)))
    assert all(0 < figure.measured < math.inf for figure in card_figures(calibration))
