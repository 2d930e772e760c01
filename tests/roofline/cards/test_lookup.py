"""Which profile answers for a name, and what is borrowed when it is silent."""

import pytest
from made_up import H100, calibration_of, gemms, profile_of, stored, timed

from roofcast.catalog.errors import InputError
from roofcast.catalog.files import GIB
from roofcast.catalog.gpus import load_gpus
from roofcast.roofline.cards.lookup import calibrate
from roofcast.roofline.operations import AllReduce, DecodeAttention, Gemm, Moe, Read
from roofcast.roofline.profiles.datasheet import ideal_seconds
from roofcast.roofline.profiles.profile import Device, Run

LARGE = Gemm("bf16", 8192, 8192, 8192)
LARGE_FP8 = Gemm("fp8", 8192, 8192, 8192)
LARGE_INT4 = Gemm("int4", 8192, 8192, 8192)


def efficiency(calibration, op):
    return ideal_seconds(op, calibration.gpu) / calibration.seconds(op)


def test_the_order_is_own_then_shipped_then_borrowed():
    assert calibrate("l40s").source == "published"
    assert (calibrate("l40").source, calibrate("l40").description) == ("borrowed", "efficiency borrowed from L40S")
    assert "shipped" in calibrate("h100-sxm").description
    path = stored(profile_of(gemms(0.3)))
    for name in ("h100-sxm", "NVIDIA H100 80GB HBM3", path.stem, str(path)):
        calibration = calibrate(name)
        assert (calibration.source, efficiency(calibration, LARGE)) == ("probed", pytest.approx(0.3))
        assert path.stem in calibration.description


def test_a_partial_probe_falls_back_one_operation_and_dtype_at_a_time():
    stored(profile_of(gemms(0.2) + gemms(0.25, dtype="fp8"), day=1))
    stored(profile_of(gemms(0.3), day=2))
    calibration = calibrate("h100-sxm")
    assert [efficiency(calibration, op) for op in (LARGE, LARGE_FP8)] == pytest.approx([0.3, 0.25])
    origins = [calibration.origin_of(op) for op in (LARGE, LARGE_FP8, AllReduce("bf16", 4096, 2))]
    assert origins == ["probed", "taken from an earlier probe", "taken from the shipped profile"]


def test_unfinished_and_damaged_profiles_are_passed_over_with_a_warning():
    stored(profile_of(gemms(0.3), day=1))
    unfinished = stored(profile_of(gemms(0.1), day=2, run=Run(quick=False, probes=[])))
    unfinished.with_name("broken.json").write_text('{"format_version": 1, "cre')
    calibration = calibrate("h100-sxm")
    assert efficiency(calibration, LARGE) == pytest.approx(0.3)
    assert ["truncated" in calibration.warnings[0], "--resume" in calibration.warnings[1]] == [True, True]
    assert efficiency(calibrate(unfinished.stem), LARGE) == pytest.approx(0.1)


def test_the_probed_memory_size_wins():
    device = Device(name="NVIDIA L40S", gpu_id="l40s", memory_bytes=47 * GIB)
    assert calibration_of(profile_of([], device)).gpu.memory_bytes == 47 * GIB


@pytest.mark.parametrize(("kind", "name"), [("cuda", "NVIDIA Z9000"), ("cpu", "cpu")])
def test_a_device_outside_the_catalog_has_its_best_rates_as_peaks(kind, name):
    device = Device(name="NVIDIA Z9000", kind=kind, memory_bytes=32 * GIB)
    cached, streamed = timed(Read("fp32", 2**20), 3.0), timed(Read("fp32", GIB), 0.6)
    stored(profile_of([*gemms(0.5), cached, streamed], device))
    calibration = calibrate(name)
    assert calibration.gpu.bandwidth == pytest.approx(0.6 * H100.bandwidth)
    assert calibration.gpu.peaks == pytest.approx({"bf16": 0.5 * H100.peaks["bf16"]})
    for op in (LARGE_INT4, Moe("bf16", 16, 2048, 768, 128, 8), DecodeAttention("fp8", 64, 4096, 32, 8, 128)):
        assert calibration.source_of(op) == "borrowed"
        assert 0.3 < efficiency(calibration, op) <= 1.1


def test_such_a_device_cannot_be_planned_without_a_matmul():
    path = stored(profile_of([timed(Read("fp32", GIB))], Device(name="Z9000", memory_bytes=GIB)))
    with pytest.raises(InputError, match="without --only"):
        calibrate(str(path))


def test_int4_is_borrowed_and_held_to_the_cards_own_sustained_rate():
    calibration = calibrate("l40s")
    assert calibration.origin_of(LARGE_INT4) == "borrowed from H100 SXM"
    assert calibration.seconds(LARGE_INT4) == pytest.approx(calibration.seconds(LARGE), rel=0.15)


def test_borrowing_respects_the_power_limit_and_half_rate_cores():
    shares = {gpu: efficiency(calibrate(gpu), LARGE) for gpu in ("rtx-pro-6000-ws", "rtx-pro-6000-maxq", "rtx-5090")}
    assert shares["rtx-pro-6000-maxq"] < shares["rtx-pro-6000-ws"] < 0.85 < shares["rtx-5090"]
    assert shares["rtx-pro-6000-maxq"] * 438.9 / (shares["rtx-pro-6000-ws"] * 503.8) == pytest.approx(
        0.5 ** (1 / 3), rel=0.1
    )


def test_all_reduce_is_borrowed_from_a_card_with_the_same_kind_of_link():
    op = AllReduce("bf16", 2**24, 2)
    assert calibrate("h100-pcie").origin_of(op) == "borrowed from RTX PRO 6000 Server"
    assert calibrate("b300").origin_of(op) == "borrowed from B200"


@pytest.mark.parametrize("gpu_id", load_gpus())
def test_every_card_has_a_believable_matmul_rate(gpu_id):
    assert 0.4 < efficiency(calibrate(gpu_id), LARGE) < 0.95


@pytest.mark.parametrize(("name", "cause"), [("l40z", "Did you mean"), ("gone.json", "Cannot read"), ("cpu", "probe")])
def test_an_unknown_name_says_what_to_do(name, cause):
    with pytest.raises(InputError, match=cause):
        calibrate(name)
