import pytest
from made_up import DEVICE, calibration_of, gemms, profile_of, stored, timed
from msgspec.structs import replace

from roofcast.roofline.api import Workload
from roofcast.roofline.cards.by_name import card_named
from roofcast.roofline.cards.card import Card
from roofcast.roofline.cards.compare import compare_figures
from roofcast.roofline.cards.curves import curve
from roofcast.roofline.compare.gpus import Offer, outcome_of
from roofcast.roofline.operations import Gemm, Read
from roofcast.roofline.profiles.profile import Device, Telemetry
from roofcast.roofline.schema.job import Job

READ = Read("fp32", 2**32)
USERS = [Workload(concurrency=8, input_len=256, output_len=32)]


def card(name, memory=0.9, compute=0.5, telemetry=None, **facts):
    profile = profile_of([timed(READ, memory, telemetry=telemetry), *gemms(compute)], replace(DEVICE, **facts))
    calibration = calibration_of(profile)
    return Card(name, calibration.gpu, profile, calibration)


def rows(comparison):
    return {row.key: row.values for row in comparison.rows}


def test_each_figure_stands_against_datasheet_baseline_power_and_price():
    fast, slow = card("fast"), card("slow", 0.6, 0.25, power_limit_w=350)
    found = rows(compare_figures([fast, slow], [2.0, 0.5], baseline=slow))
    bandwidth = found["bandwidth"]["fast"]
    assert (bandwidth.datasheet, bandwidth.efficiency, bandwidth.ratio) == pytest.approx((3350e9, 0.9, 1.5))
    assert (bandwidth.per_watt, bandwidth.per_dollar) == pytest.approx((3015e9 / 700, 3015e9 / 2))
    assert found["bandwidth"]["slow"].per_watt == pytest.approx(2010e9 / 350)
    assert found["matmul.bf16"]["fast"].ratio == pytest.approx(2)
    ridge = found["ridge.bf16"]["fast"]
    assert (ridge.datasheet, ridge.measured) == pytest.approx((989 / 3.35, 494.5 / 3.015), rel=1e-3)


def test_only_what_a_profile_measured_is_called_probed():
    found = rows(compare_figures([card("own"), card_named("l40s"), card_named("l4")]))
    assert [value.source for value in found["bandwidth"].values()] == ["probed", "published", "borrowed"]
    assert found["matmul.fp8"]["own"].source != "probed"
    assert found["ridge.fp8"]["own"].source != "probed"


def test_figures_from_an_earlier_probe_are_not_passed_off_as_the_newest():
    stored(profile_of(gemms(), day=1))
    stored(profile_of([timed(READ)], day=2))
    figures = card_named("h100-sxm").figures
    assert (figures["bandwidth"].source, figures["matmul.bf16"].source) == ("probed", "borrowed")


def test_unlike_conditions_are_pointed_out():
    one = card("one", ecc=True, power_limit_w=700, versions={"driver": "580", "torch": "2.11"})
    hot = Telemetry(throttle=("thermal",))
    two = card("two", telemetry=hot, ecc=False, power_limit_w=500, versions={"driver": "590", "torch": "2.11"})
    unlike = "\n".join(compare_figures([one, two]).unlike)
    for remark in ("on for one; off for two", "500 W, not 700 W", "580 for one; 590 for two", "two: The card slowed"):
        assert remark in unlike
    assert "torch" not in unlike


def test_different_cards_may_differ_in_power_limit_without_remark():
    other = card("other", gpu_id="h100-pcie", power_limit_w=350)
    assert compare_figures([card("one", power_limit_w=700), other]).unlike == []


def test_a_thin_profile_of_an_unknown_card_is_compared_on_what_it_has():
    thin = card_named(str(stored(profile_of([timed(READ, 0.45)], Device(name="Z9000")))))
    value = rows(compare_figures([card("known"), thin]))["bandwidth"]["Z9000"]
    assert (value.ratio, value.datasheet, value.per_watt) == (pytest.approx(0.5), None, None)
    assert "too thin" in outcome_of(Job("Qwen3-8B"), Offer(thin)).problems[0]


def test_a_curve_is_the_nearest_shape_that_was_timed_or_else_borrowed():
    wanted = [Gemm("bf16", m, 5000, 4096) for m in (1, 8192)]
    own = curve(card("own"), wanted)
    assert (own.source, own.other_shape) == ("probed", {"n": 4096})
    assert own.seconds == {row.op: row.seconds for row in gemms(shapes=[(4096, 4096)])}
    assert curve(card_named("l4"), wanted).source == "borrowed"
    assert curve(card_named("a100-sxm-80"), [replace(op, dtype="fp8") for op in wanted]) is None
