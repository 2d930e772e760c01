"""What is said of a machine that lacks what Triton, FlashInfer or Humming builds with."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch

from roofcast.kernels import toolchain
from roofcast.kernels.providers import find_provider

why_unusable = toolchain.why_unusable.__wrapped__


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has both libraries, a torch for CUDA 13, and only the given files."""

    def install(*files, nvcc="13.0", wheels=()):
        for path in (tmp_path / name for name in files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\necho 'Copyright 2005-2025. Cuda compilation tools, release {nvcc}, V{nvcc}.8'")
            path.chmod(0o755)
        monkeypatch.setattr(toolchain, "distributions", lambda: [SimpleNamespace(name=name) for name in wheels])

    for variable in ("CUDA_HOME", "CUDA_PATH", "CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "usr"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name, *_: str(tmp_path / name))
    monkeypatch.setattr(toolchain, "find_spec", lambda name: True)
    monkeypatch.setattr(toolchain, "_USUAL_TOOLKIT", tmp_path / "cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return install


@pytest.mark.parametrize(
    ("files", "nvcc", "words"),
    [
        ([], "13.0", "pip install ninja"),
        (["scripts/ninja"], "13.0", "install g++"),
        (["scripts/ninja", "usr/c++"], "13.0", "has none; install the CUDA 13 toolkit"),
        (["scripts/ninja", "usr/c++", "cuda/bin/nvcc"], "12.4", "needs nvcc from CUDA 13.0"),
    ],
)
def test_flashinfer_names_the_first_tool_that_is_missing(machine, files, nvcc, words):
    machine(*files, nvcc=nvcc)
    assert words in why_unusable("flashinfer")


def test_ninja_in_the_environment_and_nvcc_in_its_usual_place_need_not_be_on_the_path(machine):
    machine("scripts/ninja", "usr/c++", "cuda/bin/nvcc")
    assert why_unusable("flashinfer") is None


def test_humming_takes_its_headers_from_wheels_or_a_toolkit(machine):
    machine()
    assert "humming-kernels[cu13]" in why_unusable("humming")
    machine(wheels=["nvidia_cuda_cccl", "nvidia-cuda-nvcc"])
    assert why_unusable("humming") is None
    headers = (f"cuda-13.0/include/{name}" for name in ("nvrtc.h", "cuda_runtime.h", "crt/host_defines.h"))
    machine("cuda-13.0/bin/nvcc", *headers)
    assert why_unusable("humming") is None


def test_triton_needs_a_c_compiler_and_pythons_headers(machine):
    machine()
    assert "apt install gcc python3." in toolchain.why_no_triton()
    machine("usr/clang", "include/Python.h")
    assert toolchain.why_no_triton() is None


@pytest.mark.parametrize(("cuda", "runs"), [("12.6", False), ("12.8", False), ("12.9", True), ("13.0", True)])
def test_blockwise_scaled_mm_needs_cuda_12_9(monkeypatch, cuda, runs):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert (find_provider("fp8-block", "torch._scaled_mm blockwise").why_unsupported(90) is None) == runs
