"""Choosing a torch for the driver, and what is said of a card that the installed one cannot use."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
import torch

from roofcast.catalog.errors import InputError
from roofcast.cli import tour
from roofcast.probes import torch_builds
from roofcast.probes.harness.devices import NoCardError, find_device

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def machine(driver, monkeypatch):
    def install(version, cuda="13.0", starts=False, capability=(9, 0)):
        driver({"HandleByIndex": "card", "Name": "NVIDIA Z1"})
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: version)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        answers = {"is_available": starts, "device_count": 1, "get_device_capability": capability}
        for name, value in (answers | {"get_device_name": "NVIDIA Z1"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return install


def failing_with(code):
    def fail():
        raise pynvml.NVMLError(code)

    return fail


@pytest.mark.parametrize(
    ("version", "requirement"),
    [
        ("535.183.01", "torch==2.11.0+cu126"),
        ("550.54.15", "torch==2.11.0+cu126"),
        ("570.86.10", "torch==2.11.0+cu128"),
        ("575.51.03", "torch==2.11.0+cu128"),
        ("580.95.05", "torch===2.14.1"),
        ("610.1", "torch===2.14.1"),
    ],
)
def test_the_driver_chooses_the_build_and_a_cpu_build_is_told_of_it(machine, version, requirement):
    machine(version, cuda=None)
    assert torch_builds.requirements_for_this_machine().splitlines()[-1] == requirement
    with pytest.raises(InputError, match=f"NVIDIA Z1 is here with driver {version}.* without CUDA") as refusal:
        find_device(None)
    assert str(refusal.value).endswith(requirement)


@pytest.mark.parametrize(
    ("version", "options", "cure"),
    [
        ("470.57.02", {}, "upgrade it to 525 or later"),
        ("570.86.10", {"cuda": "12.6", "starts": True, "capability": (12, 0)}, "torch==2.11.0+cu128"),
        ("580.95.05", {"cuda": "13.2"}, "nvidia-smi"),
        ("580.95.05", {"starts": True, "capability": (7, 5)}, "Ampere or later"),
    ],
)
def test_the_tour_never_takes_an_unusable_card_for_no_card(machine, capsys, version, options, cure):
    machine(version, **options)
    assert tour.tour() == 2
    printed = capsys.readouterr()
    assert (printed.out, "NVIDIA Z1" in printed.err, cure in printed.err) == ("", True, True)


def test_a_hidden_card_is_blamed_on_the_variable(machine, monkeypatch):
    machine("580.95.05")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(InputError, match="unset CUDA_VISIBLE_DEVICES"):
        find_device(None)


def test_no_driver_is_no_card_but_a_broken_one_is_a_fault(machine, monkeypatch):
    machine("580.95.05")
    monkeypatch.setattr(pynvml, "nvmlInit", failing_with(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    with pytest.raises(NoCardError):
        find_device(None)
    monkeypatch.setattr(pynvml, "nvmlInit", failing_with(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert torch_builds.requirements_for_this_machine() == torch_builds.WITHOUT_A_CARD
    assert tour.tour() == 2


def test_each_cuda_that_the_dockerfile_offers_has_its_torch():
    offered = re.findall(r"CUDA=([\d.]*\d)", (CHECKOUT / "Dockerfile.cuda").read_text())
    builds = [torch_builds.requirements_for_cuda(version).rpartition("=")[2] for version in sorted(offered)]
    assert builds == ["2.11.0+cu126", "2.11.0+cu128", "2.14.1"]


def test_make_installs_again_when_the_driver_calls_for_another_torch(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, tmp_path)
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, script in {"python": 'echo "$CHOICE"', "pip": '[ "$3" != -r ] || cat "$4" >> installs'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    for choice in ("cpu", "cpu", "cu128", "cu128"):
        environment = {"PATH": os.environ["PATH"], "CHOICE": choice, "PYTHON": sys.executable}
        subprocess.run(["make", "install"], cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "installs").read_text().split() == ["cpu", "cu128"]
