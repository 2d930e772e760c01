import pytest
from made_up import DEVICE, gemms, profile_of, stored, timed
from msgspec.structs import replace

from roofcast.catalog.errors import InputError
from roofcast.roofline import api
from roofcast.roofline.api import Calibration, Prices, Setup, Sizing, Targets, Workload, plan
from roofcast.roofline.cards.by_name import card_named
from roofcast.roofline.cards.card import Card
from roofcast.roofline.cards.compare import compare_figures
from roofcast.roofline.cards.curves import curve
from roofcast.roofline.compare.gpus import Offer, outcome_of, ranked
from roofcast.roofline.compare.scores import Score
from roofcast.roofline.operations import Gemm, Read
from roofcast.roofline.profiles.profile import Device, Telemetry
from roofcast.roofline.schema.job import Job

READ = Read("fp32", 2**32)
USERS = [Workload(concurrency=8, input_len=256, output_len=32)]


def card(name, memory=0.9, compute=0.5, telemetry=None, **facts):
    profile = profile_of([timed(READ, memory, telemetry=telemetry), *gemms(compute)], replace(DEVICE, **facts))
    calibration = Calibration.from_profile(profile)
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


def test_a_card_among_several_gets_the_plan_that_plan_gives():
    job = Job("Qwen3-8B", USERS)
    assert outcome_of(job, Offer(card_named("l40s"))).plan.tpot_ms == plan("Qwen3-8B", "l40s", USERS).tpot_ms


def test_two_small_cards_hold_what_one_cannot():
    job, small = Job("Qwen3-32B", USERS), card_named("l40s")  # 61 GiB of weights, on cards of 44
    one, two = (outcome_of(job, Offer(small, count)) for count in (1, 2))
    assert (one.fits, one.fits_on, one.plan) == (False, 2, None)
    assert (two.name, two.plan.fleet.replicas, two.problems) == ("2 × L40S", 1, [])
    assert ranked(job, [one, two]) == [two]


def test_a_count_is_split_in_the_way_that_replies_soonest():
    four = outcome_of(Job("Qwen3-8B", USERS), Offer(card_named("l40s"), 4)).plan
    splits = [plan("Qwen3-8B", "l40s", USERS, setup=Setup(tp=tp), sizing=Sizing(replicas=4 // tp)) for tp in (1, 2, 4)]
    assert four.fleet.gpus == 4
    assert four.latency_ms.mean <= min(split.latency_ms.mean for split in splits)


def test_a_count_includes_its_spares_and_must_suit_the_given_layout():
    three = Offer(card_named("l40s"), 3)
    assert outcome_of(Job("Qwen3-8B", USERS, sizing=Sizing(spare=1)), three).plan.fleet.gpus == 3
    with pytest.raises(InputError, match="cannot be split"):
        outcome_of(Job("Qwen3-8B", USERS, Setup(tp=2)), three)


@pytest.mark.parametrize(
    ("targets", "prices", "winner"),
    [
        (Targets(), (None, None), "H100 SXM"),  # as few GPUs, and faster
        (Targets(), (2.0, 1.5), "H100 SXM"),  # dearer by the hour, but cheaper by the token
        (Targets(), (10.0, 1.0), "L40S"),
        (Targets(tpot_ms=500), (2.0, 1.5), "L40S"),  # both do the job, so the hour counts
        (Targets(tpot_ms=5), (10.0, 0.1), "H100 SXM"),  # no number of the cheap card is fast enough
    ],
)
def test_the_winner_is_the_cheapest_that_does_the_job(targets, prices, winner):
    job = Job("Qwen3-8B", USERS, targets=targets)
    cards = map(card_named, ("h100-sxm", "l40s"))
    outcomes = [outcome_of(job, Offer(card, prices=Prices(gpu_hour=p))) for card, p in zip(cards, prices, strict=True)]
    assert ranked(job, outcomes)[0].offer.card.name == winner


def test_the_winner_at_another_load_is_the_one_that_a_comparison_at_that_load_finds():
    question = {"tp": 1, "pp": 1, "input_len": 700, "output_len": 300, "gpu_hour": [2.5, 0.9]}
    spans = api.compare_figures(["h100-sxm", "l40s"], "Qwen3-8B", rate=8, sweep=True, **question).winners
    assert spans.to_frame().winners.str[0].nunique() == 2
    for span in spans[:3]:
        there = api.compare_figures(["h100-sxm", "l40s"], "Qwen3-8B", rate=(span.start + span.end) / 2, **question)
        assert span.winners == (there.ranked[0].offer.card.name,)


@pytest.mark.parametrize(("price", "tied"), [(2.0, 2), (2.1, 2), (5.0, 1)])
def test_cards_tie_where_their_ranges_overlap(price, tied):
    assert (
        len(api.compare_figures(["h100-sxm", "h100-sxm"], "Qwen3-8B", concurrency=4, gpu_hour=[2.0, price]).tied)
        == tied
    )


def test_a_card_that_another_is_sure_to_beat_is_not_tied_through_a_doubtful_leader(monkeypatch):
    result = api.compare_figures(["h100-sxm"] * 3, "Qwen3-8B", price=[1, 2, 3])
    scores = dict(zip(result.ranked, (Score(5, 4, 30), Score(7, 6, 8), Score(15, 14, 16)), strict=True))
    monkeypatch.setattr(type(result), "score", lambda self, outcome: scores[outcome])
    assert result.tied == result.ranked[:2]
