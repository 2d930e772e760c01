"""The script that is run on a card, and the benchmarks' own peers, as far as a CPU can check them."""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from peers import grouped_moe

from roofcast.kernels.moe import moe_reference

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_a_step_that_fails_or_overruns_costs_only_itself(tmp_path):
    script = runpy.run_path(str(BENCHMARKS / "gpu_proof.py"))
    Step, sleeps = script["Step"], "import time; time.sleep(60)"
    steps = {
        "fails": Step(60, lambda proof: proof.run("no_such_module")),
        "hangs": Step(0.5, lambda proof: proof.run("timeit", sleeps)),
        "works": Step(60, lambda proof: proof.run("platform")),
    }
    assert not script["prove"](tmp_path, "cpu", steps)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [step["failure"] for step in summary.values()] == ["exit code 1", "its time ran out", None]
    assert "no_such_module" in (tmp_path / "fails.log").read_text()
    assert not [child for child in psutil.Process().children() if sleeps in child.cmdline()]


def test_the_grouped_peer_computes_the_same_layer():
    torch.manual_seed(0)
    x, gate_up, down = (torch.randn(shape).div(8).bfloat16() for shape in ((5, 64), (12, 64, 64), (12, 64, 32)))
    operands = x, torch.randn(5, 12), gate_up, down, 2
    got = grouped_moe(*operands)
    torch.testing.assert_close(got.float(), moe_reference(*operands), rtol=0.03, atol=1e-4)


@pytest.mark.skipif(find_spec("humming"), reason="the peer is installed")
def test_a_missing_peer_fails_its_step_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("rehearsal") / "site"))
    monkeypatch.setenv("STAND_IN_CARD", "l40s")
    script = runpy.run_path(str(BENCHMARKS / "gpu_proof.py"))
    step = script["Step"](120, lambda proof: proof.kernels("w4a16 and humming and 1280"))
    assert not script["prove"](tmp_path, "cuda:0", {"w4a16": step})
    failure = json.loads((tmp_path / "summary.json").read_text())["w4a16"]["failure"]
    assert failure == "exit code 1. Missing peer: humming (humming is not installed; it comes with roofcast[engines])"
