"""A kind of card means the typical healthy one of those that were probed."""

from datetime import UTC, datetime

import pytest
from made_up import calibration_of, stored
from msgspec.structs import replace

from roofcast.roofline import api
from roofcast.roofline.cards.lookup import name_of
from roofcast.roofline.operations import Gemm
from roofcast.roofline.profiles.store import shipped_profile

HEALTHY = shipped_profile("h100-sxm")
LARGE = Gemm("bf16", 8192, 8192, 8192)


def probed(card, day, slower=1.0, **facts):
    rows = [replace(row, seconds=slower * row.seconds) for row in HEALTHY.measurements if row.source == "probed"]
    device = replace(HEALTHY.device, uuid=f"GPU-{card}", **facts)
    return stored(replace(HEALTHY, created=datetime(2026, 1, day, tzinfo=UTC), device=device, measurements=rows)).stem


def slowness(gpu="h100-sxm"):
    return api.calibrate(gpu).seconds(LARGE) / calibration_of(HEALTHY).seconds(LARGE)


def test_the_median_of_the_healthy_cards_speaks_for_their_kind():
    names = [probed(card, card + 1, slower) for card, slower in enumerate([1.02, 0.98, 1.0, 1.3, 1.3, 1.3, 1.3])]
    calibration = api.calibrate("h100-sxm")
    assert f"{names[2]}, the typical one of 3" in calibration.description
    assert f"Passing over {names[-1]}, which fails" in calibration.warnings[0]
    assert api.plan("Qwen3-8B", None).tpot_ms == api.plan("Qwen3-8B", names[2]).tpot_ms


def test_a_card_counts_once_and_by_its_newest_probe():
    for day in range(1, 4):
        probed("often", day, 0.97)
    probed("mended", 1, 1.3)
    mended = probed("mended", 5, 1.0)
    probed("capped", 1, 0.97)
    probed("capped", 6, 1.3, power_limit_w=400)
    assert f"{mended}, the typical one of 2" in api.calibrate("h100-sxm").description


def test_with_no_healthy_card_the_shipped_profile_answers_and_the_sick_one_can_be_named():
    capped = probed("capped", 1, 1.3, power_limit_w=400)
    assert "shipped" in api.calibrate("h100-sxm").description
    assert slowness(capped) == pytest.approx(1.3, rel=0.02)
    assert not api.check("h100-sxm").healthy


def test_a_card_is_validated_against_its_own_profile():
    own, _ = probed("own", 1, 1.3), probed("other", 2)
    assert name_of(replace(HEALTHY.device, uuid="GPU-own")) == own
    assert name_of(replace(HEALTHY.device, uuid="GPU-new")) == "h100-sxm"
