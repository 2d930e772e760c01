"""The whole path on a CPU: probe, store, plan and replay."""

import json
import os
import re
import signal
import subprocess
import sys

import faults
import msgspec
import pytest
import torch
from hardware import HAS_GPU

from roofcast.catalog.gpus import find_gpu
from roofcast.cli import tour
from roofcast.cli.app import main
from roofcast.cli.device import extras, probing
from roofcast.kernels import support
from roofcast.kernels.attention_providers import DECODERS
from roofcast.kernels.providers import PROVIDERS
from roofcast.probes import suite
from roofcast.probes.harness.bench import Bench
from roofcast.probes.harness.builds import Build
from roofcast.probes.harness.case import Case
from roofcast.probes.harness.worker import Worker
from roofcast.roofline.operations import Elementwise, Gemm
from roofcast.roofline.profiles.store import load_profile, save_profile, stored_profiles

CPU = ["probe", "--device", "cpu", "--quick"]
WARM = {"l2_read", "launch", "elementwise", "host_to_device", "device_to_host"}


def answer(capsys, *arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(arguments)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_probe_then_plan_then_replay(capsys):
    assert main(CPU) == 0
    assert "CPU" in capsys.readouterr().out
    (stored,) = stored_profiles()
    assert stored.profile.run.finished
    assert {skip.cause for skip in stored.profile.skips} == {"unsupported"}
    measured = {row.op.name for row in stored.profile.measurements}
    assert measured >= {"read", "copy", "gemm", "decode_attention", "prefill_attention", "mla_decode", "moe"}

    plan = answer(capsys, "plan", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert plan["calibration"]["source"] == "probed"
    assert stored.name in plan["calibration"]["description"]
    assert plan["tpot_ms"]["mean"] > 0

    before = stored.path.read_bytes()
    replay = answer(capsys, "validate", "Qwen/Qwen3-30B-A3B", "--device", "cpu")
    assert replay["logit_error"] < 0.03
    assert {step["phase"] for step in replay["steps"]} == {"decode", "prefill"}
    assert all(0 < step["datasheet_ms"] < step["calibrated_ms"] for step in replay["steps"])
    assert [other.path.read_bytes() for other in stored_profiles()] == [before]


# The command, with a third case that signals it.
SIGNALLED = """
import functools, sys, faults
from roofcast.cli.__main__ import run
from roofcast.probes import suite

stop = functools.partial(faults.signal_the_parent, int(sys.argv.pop(1)))
prepares = faults.sound, faults.sound, stop, faults.sound
suite.PROBES["launch"] = lambda *_: (faults.case(prepare, size) for size, prepare in enumerate(prepares, start=1))
sys.exit(run())
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_probe_resumes_and_gets_past_a_case_that_killed_it(monkeypatch, stop):
    command = [sys.executable, "-c", SIGNALLED, str(int(stop)), *CPU, "--only", "launch"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=50)
    killed = stop == signal.SIGKILL
    assert result.returncode == (-stop if killed else 130)
    assert killed or result.stderr.splitlines()[-1].endswith("add --resume to finish it.")  # and no leak report after
    (stopped,) = stored_profiles()
    assert (len(stopped.profile.measurements), stopped.profile.run.finished) == (2, False)

    monkeypatch.setitem(suite.PROBES, "launch", lambda *_: (faults.case(faults.sound, size) for size in (1, 2, 3, 4)))
    assert main(["probe", "--device", "cpu", "--resume"]) == 0
    (finished,) = (stored.profile for stored in stored_profiles())
    assert finished.run.finished
    assert finished.measurements[:2] == stopped.profile.measurements
    assert [row.op.bytes for row in finished.measurements[2:]] == ([4] if killed else [3, 4])
    assert [(skip.op.bytes, skip.cause) for skip in finished.skips] == ([(3, "interrupted")] if killed else [])


@pytest.mark.parametrize("name", ["launch", "decode", "elementwise", "transfer"])
def test_one_probe_alone_can_be_shown_but_not_planned_from(capsys, name):
    assert main([*CPU, "--only", name]) == 0
    assert "roofcast plan" not in capsys.readouterr().out
    assert main(["show", "cpu"]) == 0
    assert "without --only" in refusal(capsys, "plan", "HuggingFaceTB/SmolLM2-135M-Instruct", "--gpu", "cpu")


@pytest.mark.parametrize(
    ("cases", "failure"),
    [
        ([Case(Elementwise("bf16", 8), "theirs", faults.fails_to_build)], "no case could be timed"),
        ([faults.case(faults.sound, 1), Case(Gemm("fp8", 64, 8, 8), "theirs", faults.fails_to_build)], "Matmul fp8."),
        ([faults.case(faults.sound, 1), faults.case(faults.fails_to_build, 2)], None),
    ],
)
def test_a_probe_fails_if_failures_cost_it_a_figure_and_keeps_their_whole_text(
    capsys, monkeypatch, home, cases, failure
):
    monkeypatch.setitem(suite.PROBES, "launch", lambda *_: iter(cases))
    assert main([*CPU, "--only", "launch"]) == (1 if failure else 0)
    printed, (log,) = capsys.readouterr(), home.glob("profiles/*.json.log")
    assert all(words in printed.err.splitlines()[-1] for words in (failure or "Saved", str(log)))
    assert "roofcast plan" not in printed.out
    assert all(words in log.read_text() for words in ("Traceback", "-I/some/folder " * 60, "error: no such type"))


def test_a_long_build_is_announced_before_it_starts(capsys, monkeypatch):
    builds = [Build("flashinfer", "theirs", variant) for variant in ("bf16", "bf16", "fp8")]
    cases = [faults.case(faults.sound, size, build=build) for size, build in enumerate(builds, start=1)]
    monkeypatch.setitem(suite.PROBES, "launch", lambda *_: iter(cases))
    assert main([*CPU, "--only", "launch"]) == 0
    overview, *each = [line for line in capsys.readouterr().err.splitlines() if re.search("Building|to build", line)]
    assert "2 kernel(s) to build, which takes about 2 minute(s)" in overview
    assert [line.partition(" s,")[0] for line in each] == [
        f"Building theirs ({n} of 2). It takes about 70" for n in "12"
    ]


# On an H100: FA2 and FA3 for two caches, XQA for two caches and two group sizes, MLA, and block FP8.
@pytest.mark.parametrize(("gpu", "flashinfer_builds"), [("h100-sxm", 10), ("l40s", 3)])
def test_a_dry_run_counts_each_build(capsys, monkeypatch, gpu, flashinfer_builds):
    monkeypatch.setattr(support, "why_unusable", lambda library: None)
    monkeypatch.setattr("roofcast.probes.dry_run._build", lambda *_: (0, None))
    plan = answer(capsys, "probe", "--dry-run", "--gpu", gpu, "--no-tune")
    assert plan["first_build_seconds"] == 70 * flashinfer_builds + 12 * 8


def test_another_devices_profile_is_not_resumed(capsys, tmp_path):
    path = tmp_path / "lab.json"
    assert main([*CPU, "--only", "launch", "-o", str(path)]) == 0
    profile = load_profile(path)
    profile.device = msgspec.structs.replace(profile.device, name="another")
    save_profile(profile, path)
    assert "not probed on this device" in refusal(capsys, *CPU, "--resume", "-o", str(path))
    assert load_profile(path) == profile


def test_all_gives_each_card_its_own_file(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(probing, "all_cards", lambda: [torch.device("cuda", 0), torch.device("cuda", 1)])
    monkeypatch.setattr(probing, "find_device", lambda name: torch.device("cpu"))
    assert len(answer(capsys, "probe", "--all", "--only", "launch", "-o", str(tmp_path / "host.json"))) == 2
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["host-cuda0.json", "host-cuda1.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "tpu"], "cuda:N or cpu"),
        (["--device", "cpu", "--all"], "Give one of them"),
        (["--device", "cpu", "--only", "gemm"], "Choose from"),
        (["--device", "cpu", "--only", "all-reduce"], "torchrun"),
        (["--device", "cpu", "--only", "peer,all-gather"], "torchrun"),
        (["--device", "cpu", "--deadline", "soon"], "such as 90s"),
        (["--dry-run"], "--dry-run --gpu l40s"),
        (["--gpu", "l40s"], "--device picks"),
        (["--dry-run", "--gpu", "l40s", "--resume"], "writes no file"),
        (["--dry-run", "--gpu", "l41s"], "Did you mean"),
        (["--dry-run", "--gpu", "t4"], "Ampere or later"),
        (["--device", "cpu", "-o", "/dev/null/profile.json"], "profile.json"),
        pytest.param([], "--device cpu", marks=pytest.mark.skipif(HAS_GPU, reason="there is a card")),
    ],
)
def test_bad_requests_are_refused_before_anything_is_measured(capsys, monkeypatch, arguments, cause):
    monkeypatch.delattr(Worker, "__enter__")
    assert cause in refusal(capsys, "probe", *arguments)
    assert stored_profiles() == []


@pytest.mark.parametrize(
    "command", [["probe"], ["tune"], ["selftest"], ["check", "--soak", "1m"], ["validate", "Qwen/Qwen3-8B"]]
)
def test_without_the_extra_the_answer_is_how_to_install_it(capsys, monkeypatch, command):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "pip install 'roofcast[probe]'" in refusal(capsys, *command)


@pytest.mark.skipif(HAS_GPU, reason="there is a card")
def test_the_tour_falls_back_on_the_cpu_and_a_shipped_profile(capsys, monkeypatch):
    monkeypatch.setattr(suite, "NAMES", ("bandwidth", "matmul"))
    assert tour.tour() == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("no GPU here", "Calibrated", "Datasheet", "TPOT", "probed on a CPU"))
    assert stored_profiles() == []


@pytest.mark.parametrize("command", ["probe", "tune", "selftest"])
def test_an_amd_card_is_refused_by_name(capsys, monkeypatch, command):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "ROCm" in refusal(capsys, command)


def test_a_cpu_has_nothing_to_tune(capsys):
    assert "Run this on a GPU" in refusal(capsys, "tune", "--device", "cpu")


@pytest.mark.parametrize("gpu", ["h100-sxm", "l40s", "rtx-pro-6000-server", "b200", "rtx-5060-ti-16"])
def test_a_dry_run_finds_every_operand_cold_and_in_memory(capsys, gpu):
    plan, card = answer(capsys, "probe", "--dry-run", "--gpu", gpu), find_gpu(gpu)
    rotated = [case for case in plan["cases"] if case["op"]["op"] not in WARM]
    assert {case["op"]["op"] for case in rotated} >= {"read", "gemm", "decode_attention", "mla_decode", "moe"}
    assert all(case["cold"] and case["caches_a_lap"] >= 4 for case in rotated)
    assert 57344 * 8192 * 2 < plan["peak_bytes"] < 0.8 * card.memory_bytes
    assert plan["expected_seconds"] > sum(case["seconds"] for case in plan["cases"]) > 60
    assert {"triton", "torch.matmul"} <= set(plan["providers"])
    assert plan["tunes_first"] == (gpu != "h100-sxm")
    no_room = {skip["op"]["op"] for skip in plan["skips"] if skip["cause"] == "out of memory"}
    assert ("moe" in no_room) == (gpu == "rtx-5060-ti-16")
    assert stored_profiles() == []


def test_a_dry_run_counts_memory_and_fails_on_warm_operands(capsys, monkeypatch):
    arguments = "probe", "--dry-run", "--gpu", "l40s", "--only", "bandwidth"
    peaks = {
        (case["op"]["op"], case["op"]["bytes"]): case["peak_bytes"] for case in answer(capsys, *arguments)["cases"]
    }
    assert peaks["copy", 2 * 2**30] == 3 * 2**30  # the source, the target and the reference's
    monkeypatch.setattr(Bench, "copies", lambda bench, size: 1)
    assert main(list(arguments)) == 1
    assert "in the L2 cache" in capsys.readouterr().err


def test_a_selftest_passes_and_names_no_host(capsys, tmp_path):
    report = answer(capsys, "selftest", "--device", "cpu", "-o", str(tmp_path / "report.json"))
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert report["passed"]
    assert not {"host", "uuid"} & report["device"].keys()
    right = {(check["stage"], check["subject"]) for check in report["checks"] if check["outcome"] == "right"}
    assert right >= {("kernel", "int4 gemm by triton"), ("kernel", "fp8 decode_attention by triton")}
    assert {stage for stage, _ in right} == {"kernel", "probe", "replay"}
    subjects = {check["subject"] for check in report["checks"]}
    assert subjects >= {f"{provider.dtype} gemm by {provider.impl}" for provider in PROVIDERS}
    assert subjects >= {f"bf16 decode_attention by {impl}" for impl in DECODERS}


def test_a_selftest_outlives_a_crash_and_fails_on_a_wrong_answer(capsys, monkeypatch, tmp_path):
    kernels = [faults.case(faults.segfault, 1, "fragile"), faults.case(faults.wrong, 2, "sloppy")]
    monkeypatch.setattr(suite, "awkward_cases", lambda bench: kernels)
    monkeypatch.setattr(suite, "NAMES", ("launch",))
    monkeypatch.chdir(tmp_path)
    assert main(["selftest", "--device", "cpu"]) == 1
    assert "Fault: fp32 read by sloppy (wrong result" in capsys.readouterr().out
    outcomes = [check["outcome"] for check in json.loads((tmp_path / "roofcast-selftest.json").read_text())["checks"]]
    assert outcomes == ["crashed", "wrong result", "right", "right", "right"]


def test_a_soak_runs_for_as_long_as_it_is_asked(capsys):
    result = answer(capsys, "check", "--soak", "1.5s", "--device", "cpu")
    assert (result["healthy"], result["faults"]) == (True, [])
    assert result["seconds"] >= 1.5
    assert all(each["tested_bytes"] > 0 == each["wrong_words"] for each in result["rounds"])
