"""The whole path on a CPU: probe, store, plan and replay."""

import json
import os
import signal

import msgspec
import pytest
import torch
from hardware import HAS_GPU

from roofcast.cli import extras, probing, tour
from roofcast.cli.app import main
from roofcast.probes import launch
from roofcast.probes.harness.measure import Rig
from roofcast.roofline.store import load_profile, save_profile, stored_profiles

CPU = ["probe", "--device", "cpu", "--quick"]
FEW = [*CPU, "--only", "bandwidth,launch"]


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


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_probe_keeps_its_measurements_and_resumes(capsys, monkeypatch, stop):
    attempts, measure = [], Rig.measure

    def stop_at_the_fourth(rig, case, pins):
        attempts.append(case)
        if len(attempts) == 4:
            os.kill(os.getpid(), stop)
        return measure(rig, case, pins)

    monkeypatch.setattr(Rig, "measure", stop_at_the_fourth)
    assert main(FEW) == 130
    assert "--resume" in capsys.readouterr().err
    (stopped,) = stored_profiles()
    assert (len(stopped.profile.measurements), stopped.profile.run.finished) == (3, False)

    assert main(["probe", "--device", "cpu", "--resume"]) == 0
    (finished,) = stored_profiles()
    assert finished.profile.run.finished
    assert finished.profile.measurements[:3] == stopped.profile.measurements
    assert len(finished.profile.measurements) == len(attempts) - 1 == 13


def test_a_failing_probe_is_recorded_and_the_rest_go_on(capsys, monkeypatch):
    monkeypatch.setattr(launch, "touch_reference", lambda flag: 1 / 0)
    profile = answer(capsys, *CPU, "--only", "launch,mla")
    assert [(skip["cause"], skip["reason"]) for skip in profile["skips"]] == [
        ("failed", "ZeroDivisionError: division by zero")
    ]
    assert {row["op"]["op"] for row in profile["measurements"]} == {"mla_decode"}


@pytest.mark.parametrize("name", ["launch", "decode", "elementwise", "transfer"])
def test_one_probe_alone_can_be_shown_but_not_planned_from(capsys, name):
    assert main([*CPU, "--only", name]) == 0
    assert "roofcast plan" not in capsys.readouterr().out
    assert main(["show", "cpu"]) == 0
    assert "without --only" in refusal(capsys, "plan", "HuggingFaceTB/SmolLM2-135M-Instruct", "--gpu", "cpu")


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
        (["--device", "cpu", "-o", "/dev/null/profile.json"], "profile.json"),
        pytest.param([], "--device cpu", marks=pytest.mark.skipif(HAS_GPU, reason="there is a card")),
    ],
)
def test_bad_requests_are_refused_before_anything_is_measured(capsys, monkeypatch, arguments, cause):
    monkeypatch.delattr(Rig, "measure")
    assert cause in refusal(capsys, "probe", *arguments)
    assert stored_profiles() == []


@pytest.mark.parametrize("command", [["probe"], ["validate", "Qwen/Qwen3-8B"]])
def test_without_the_extra_the_answer_is_how_to_install_it(capsys, monkeypatch, command):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "pip install 'roofcast[probe]'" in refusal(capsys, *command)


@pytest.mark.skipif(HAS_GPU, reason="there is a card")
def test_the_tour_falls_back_on_a_shipped_profile(capsys):
    assert tour.tour() == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("no GPU here", "Calibrated", "Datasheet", "TPOT"))
