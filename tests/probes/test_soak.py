"""A soak of a made-up card, whose worker is scripted and whose driver is a stand-in."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from made_up import DEVICE, timed
from msgspec.structs import replace

from roofcast.cli.device.following import follow
from roofcast.cli.device.soak import show_soak
from roofcast.probes import soak as soaking
from roofcast.probes.harness.case import Case, Trial
from roofcast.probes.harness.measure import Rig
from roofcast.probes.harness.worker import WorkerLostError
from roofcast.roofline.cards.soak import Round
from roofcast.roofline.operations import Gemm
from roofcast.roofline.profiles.profile import Telemetry

COOL = Telemetry(sm_mhz=1400, temperature_c=60, throttle=("power cap",))
HOT = Telemetry(sm_mhz=1100, temperature_c=91, throttle=("thermal",))


@pytest.fixture
def soak(driver, monkeypatch):
    def run(second_half, corrected=0, uncorrected=0):
        """Six rounds of ten seconds. The first three are healthy."""
        card = SimpleNamespace(device=replace(DEVICE, uuid="GPU-abc"), deadline=90, now=0.0)

        def ask(function, case, index, seconds):
            card.now += seconds
            return Round(load=timed(case.op, 0.7, telemetry=COOL)) if index < 3 else second_half(case.op)

        card.ask = ask
        monkeypatch.setattr(soaking, "time", SimpleNamespace(monotonic=lambda: card.now))
        driver(
            {"TotalEccErrors": lambda handle, kind, _: [5, 1][kind] + (card.now > 0) * [corrected, uncorrected][kind]}
        )
        return follow(soaking.soak(card, 60), "")

    return run


def steady(op):
    return Round(load=timed(op, 0.69, telemetry=COOL))


def test_a_steady_card_passes_with_the_errors_that_it_had_before(soak):
    result = soak(steady, corrected=2)
    assert (result.healthy, len(result.rounds), result.seconds) == (True, 6, 60)
    assert (result.ecc_before.corrected, result.ecc_after.corrected, result.ecc_after.uncorrected) == (5, 7, 1)
    assert result.remarks[0].startswith("ECC corrected 2 error")


def test_a_card_that_slows_as_it_heats_fails_and_heat_is_named(soak, capsys):
    result = soak(lambda op: Round(load=timed(op, 0.56, telemetry=HOT)))
    assert result.faults == ["The matmul rate fell by 20.0%, where 5.0% is allowed."]
    assert (result.sm_mhz.last, result.temperature_c.first, result.causes[0].name) == (1100, 60, "heat")
    show_soak(result)
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("FAIL", "Likely cause: heat", "1,100 MHz", "-20.0%", "5 and 5 corrected"))


def test_bad_memory_fails(soak):
    assert soak(lambda op: replace(steady(op), wrong_words=1)).faults[0].startswith("3 word(s) of memory")
    assert soak(steady, uncorrected=1).faults == ["ECC met 1 error(s) that it could not correct."]


def test_a_card_that_hangs_ends_the_soak(soak):
    def hang(op):
        raise WorkerLostError("hung", "no answer in 90 s")

    assert soak(hang).faults == ["The load ended in round 4 (hung: no answer in 90 s)."]


def test_the_pattern_shows_a_flipped_bit_a_stuck_bit_and_a_misplaced_write():
    def written(index):
        return [soaking.pattern(1000, chunk, index, torch.device("cpu")) for chunk in range(2)]

    assert soaking.wrong_words(written(0), 0) == 0
    flipped = written(0)
    flipped[1][77] ^= 1 << 40
    assert soaking.wrong_words(flipped, 0) == 1
    assert soaking.wrong_words(written(0)[::-1], 0) == 2000
    assert soaking.wrong_words(written(0), 2) == 2000
    assert torch.equal(torch.cat(written(0)) ^ torch.cat(written(1)), torch.full((2000,), -1))


@pytest.mark.parametrize("glitch", [0, 3, torch.nan])
def test_one_wrong_product_among_many_fails_a_round(glitch):
    calls = itertools.count()

    def product():
        return torch.ones(4, 4) + torch.tensor([0, 0, glitch if next(calls) == 50 else 0, 0])

    case = Case(
        Gemm("bf16", 4, 4, 4), "made up", lambda bench: Trial.against(lambda: torch.ones(4, 4), [product]), "sustained"
    )
    load = soaking.soak_round(Rig.on(torch.device("cpu")), case, 0, 0.05).load
    assert next(calls) > 52
    assert getattr(load, "cause", None) == ("wrong result" if glitch else None)
