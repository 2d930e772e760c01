"""roofcast's own commands and worker on a stand-in card. `make test` runs the H100's, and `make rehearse` them all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from roofcast.roofline.profiles.store import load_profile

CHECKOUT = Path(__file__).parents[2]
CARDS = ["h100-sxm", "l40s", "rtx-pro-6000-server"]
# The oldest driver that each card runs on, with the CUDA of the torch that `make run` installs for it.
OLD_DRIVERS = {"h100-sxm": ("550.54.15", "12.6"), "l40s": ("550.54.15", "12.6"), CARDS[2]: ("570.86.10", "12.8")}

each_card = pytest.mark.parametrize(
    "card", [CARDS[0], *(pytest.param(gpu, marks=pytest.mark.long) for gpu in CARDS[1:])]
)


def on_a_stand_in(card, *words, driver="580.95.05", cuda="13.0", **variables):
    """Runs Python with those words, where no real card can be seen."""
    folders = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(folders), "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"STAND_IN_CARD": card, "STAND_IN_DRIVER": driver, "STAND_IN_CUDA": cuda, **variables}
    return subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)


def answer(card, *words, **how):
    result = on_a_stand_in(card, "-m", "roofcast.cli", *words, "--json", **how)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-3000:]
    return json.loads(result.stdout)


def faults_in(profile):
    return [skip for skip in profile.skips if skip.cause != "unsupported"]


@each_card
def test_the_tour_probes_the_card_and_plans_from_it(card, home):
    result = on_a_stand_in(card, "-m", "roofcast.cli.tour")
    assert result.returncode == 0, result.stderr[-3000:]
    (path,) = home.glob("profiles/*.json")
    profile = load_profile(path)
    assert faults_in(profile) == []
    assert (profile.device.gpu_id, profile.run.finished) == (card, True)
    assert profile.run.tuning.source == ("measured table" if card == "h100-sxm" else "briefly tuned")
    assert {row.op.name for row in profile.measurements} >= {"gemm", "moe", "gated_delta_decode", "gated_delta_prefill"}
    assert f"your profile {path.stem}" in result.stdout
    assert "vllm serve" in result.stdout


@each_card
def test_a_selftest_passes_with_the_torch_for_an_old_driver(card, tmp_path):
    driver, cuda = OLD_DRIVERS[card]
    report = answer(card, "selftest", "-o", tmp_path / "report.json", driver=driver, cuda=cuda)
    not_run = {check["subject"]: check for check in report["checks"] if check["outcome"] != "right"}
    assert {check["outcome"] for check in not_run.values()} == {"unsupported"}
    assert not [subject for subject in not_run if "triton" in subject]
    if card == "h100-sxm":
        assert "CUDA 12.9 or later" in not_run["fp8-block gemm by torch._scaled_mm blockwise"]["reason"]


@pytest.mark.parametrize(
    ("card", "driver", "cuda", "command", "cure"),
    [
        ("h100-sxm", "550.54.15", "13.0", ["roofcast.cli", "probe"], "pip install --index-url"),
        ("l40s", "570.86.10", "13.0", ["roofcast.cli.tour"], "torch==2.11.0+cu128"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_cure(card, driver, cuda, command, cure, home):
    result = on_a_stand_in(card, "-m", *command, driver=driver, cuda=cuda)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert all(words in line for words in (card.partition("-")[0].upper(), f"driver {driver}", cure))
    assert not home.exists()


def test_the_stand_in_refuses_what_a_card_would():
    result = on_a_stand_in("l40s", Path(__file__).with_name("mistakes.py"))
    assert result.returncode == 0, result.stderr[-3000:]
    refusals = json.loads(result.stdout)
    assert refusals.pop("nothing_wrong") == "timed"
    expected = {
        "reads_a_value_in_a_graph": "not permitted while a stream is capturing",
        "mixes_devices": "same device",
        "gives_triton_a_host_tensor": "not on the card",
        "overflows_the_grid": "cannot have the grid",
        "overflows_shared_memory": "out of resource: shared memory",
        "overflows_memory": "do not fit in free memory",
        "compiles_late": "compiled while it was being timed",
    }
    assert {name: words for name, words in expected.items() if words not in refusals[name]} == {}


@pytest.mark.long
@pytest.mark.parametrize("card", CARDS)
def test_tuning_then_a_soak_and_replays(card, tmp_path):
    tuned = answer(card, "tune", "--budget", "40s")
    assert tuned["candidates"]["timed"] > 0
    assert tuned["candidates"].keys() <= {"timed", "too large for shared memory", "spilled registers"}
    assert answer(card, "check", "--soak", "3s")["healthy"]
    for model, weights in (("Qwen3-8B", "bf16"), ("Qwen3-8B", "fp8"), ("Qwen3-30B-A3B", "int4")):
        steps = answer(card, "validate", model, "--weights", weights)["steps"]
        assert {step["phase"] for step in steps} == {"decode", "prefill"}


@pytest.mark.long
@pytest.mark.parametrize("card", CARDS)
def test_a_race_never_syncs_in_its_graph(card):
    races = "(test_moe and 2048 and 768 and 1024) or test_read_by_a_dot"
    result = on_a_stand_in(card, "-m", "pytest", CHECKOUT / "benchmarks/kernels", "-k", races, "-p", "no:cacheprovider")
    assert result.returncode == 0, result.stdout[-3000:]
    assert ("Not raced: torch grouped_mm" in result.stdout) == (card != "h100-sxm")


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
def test_a_full_probe(card, tmp_path):
    answer(card, "probe", "--no-tune", "-o", tmp_path / "card.json")
    faults = faults_in(load_profile(tmp_path / "card.json"))
    assert [skip for skip in faults if not (skip.cause == "out of memory" and skip.reason.startswith("needs"))] == []
