"""Cards ranked for a job."""

import pytest

from roofcast.catalog.errors import InputError
from roofcast.roofline import api
from roofcast.roofline.api import Prices, Setup, Sizing, Targets, Workload, plan
from roofcast.roofline.cards.by_name import card_named
from roofcast.roofline.compare.gpus import Offer, outcome_of, ranked
from roofcast.roofline.compare.scores import Score
from roofcast.roofline.schema.job import Job

USERS = [Workload(concurrency=8, input_len=256, output_len=32)]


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
    spans = api.compare(["h100-sxm", "l40s"], "Qwen3-8B", rate=8, sweep=True, **question).winners
    assert spans.to_frame().winners.str[0].nunique() == 2
    for span in spans[:3]:
        there = api.compare(["h100-sxm", "l40s"], "Qwen3-8B", rate=(span.start + span.end) / 2, **question)
        assert span.winners == (there.ranked[0].offer.card.name,)


@pytest.mark.parametrize(("price", "tied"), [(2.0, 2), (2.1, 2), (5.0, 1)])
def test_cards_tie_where_their_ranges_overlap(price, tied):
    assert len(api.compare(["h100-sxm", "h100-sxm"], "Qwen3-8B", concurrency=4, gpu_hour=[2.0, price]).tied) == tied


def test_a_card_that_another_is_sure_to_beat_is_not_tied_through_a_doubtful_leader(monkeypatch):
    result = api.compare(["h100-sxm"] * 3, "Qwen3-8B", price=[1, 2, 3])
    scores = dict(zip(result.ranked, (Score(5, 4, 30), Score(7, 6, 8), Score(15, 14, 16)), strict=True))
    monkeypatch.setattr(type(result), "score", lambda self, outcome: scores[outcome])
    assert result.tied == result.ranked[:2]
