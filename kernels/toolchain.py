"""The compilers and headers that kernels are built with at run time, and what to install when one is missing."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

Library = Literal["flashinfer", "humming"]
Version = tuple[int, int]

_USUAL_TOOLKIT = Path("/usr/local/cuda")
_OLDEST_NVCC = (12, 8)  # for FlashInfer's block FP8, and for anything on Blackwell
_HUMMING_HEADERS = "nvrtc.h", "cuda_runtime.h", "crt/host_defines.h"
_HUMMING_WHEELS = {12: {"nvidia-cuda-cccl-cu12", "nvidia-cuda-nvcc-cu12"}, 13: {"nvidia-cuda-cccl", "nvidia-cuda-nvcc"}}


def torch_cuda() -> Version | None:
    """The CUDA that torch was built with, or None for a CPU build."""
    return _version_in(torch.version.cuda or "")


def search_path() -> str:
    """PATH for a process that builds kernels. FlashInfer runs a bare `ninja` and `nvcc`, which may not be on it."""
    folders = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), str(_toolkit() / "bin")
    return os.pathsep.join(folders)


def why_no_triton() -> str | None:
    """Why Triton cannot build its launcher, which it does in C before it runs any kernel on a card."""
    missing = {}
    if not (_finds(os.environ.get("CC", "gcc")) or ("CC" not in os.environ and _finds("clang"))):
        missing["a C compiler"] = "gcc"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing["Python's headers"] = "python{}.{}-dev".format(*sys.version_info)
    if not missing:
        return None
    return f"Triton needs {' and '.join(missing)}. On Ubuntu, run: sudo apt install {' '.join(missing.values())}"


@cache
def why_unusable(library: Library) -> str | None:
    """Why one of the engines' libraries cannot build its kernels here."""
    if not find_spec(library):
        return f"{library} is not installed; it comes with roofcast[engines]"
    if (cuda := torch_cuda()) is None:
        return None  # only a dry run gets this far with a CPU build
    return _why_no_flashinfer(cuda[0]) if library == "flashinfer" else _why_no_humming(cuda[0])


def _why_no_flashinfer(cuda_major: int) -> str | None:
    if not _finds("ninja"):
        return "FlashInfer builds with ninja, which is not installed; run `pip install ninja`"
    if not _finds(compiler := os.environ.get("CXX", "c++")):
        return f"FlashInfer builds with {compiler}, which is not installed; install g++"
    toolkit, fix = _toolkit(), f"install the CUDA {cuda_major} toolkit, or set CUDA_HOME to it"
    if (nvcc := _nvcc_version(toolkit)) is None:
        return f"FlashInfer builds with nvcc, and {toolkit / 'bin'} has none; {fix}"
    if nvcc[0] != cuda_major or nvcc < _OLDEST_NVCC:
        needed = "{}.{}".format(*max(_OLDEST_NVCC, (cuda_major, 0)))
        return f"with this torch FlashInfer needs nvcc from CUDA {needed}, and {toolkit} has {nvcc[0]}.{nvcc[1]}; {fix}"
    return None


def _why_no_humming(cuda_major: int) -> str | None:
    """Humming takes its headers from any toolkit of torch's CUDA, or else from NVIDIA's wheels."""
    toolkits = filter(None, [_named_toolkit(), *_USUAL_TOOLKIT.parent.glob(f"{_USUAL_TOOLKIT.name}*")])
    for toolkit in toolkits:
        has_headers = all((toolkit / "include" / header).exists() for header in _HUMMING_HEADERS)
        if has_headers and (nvcc := _nvcc_version(toolkit)) and nvcc[0] == cuda_major:
            return None
    wheels = _HUMMING_WHEELS.get(cuda_major)
    if wheels and wheels <= {package.name.replace("_", "-") for package in distributions()}:
        return None
    return f"Humming builds with CUDA {cuda_major}'s headers; run `pip install 'humming-kernels[cu{cuda_major}]'`"


def _toolkit() -> Path:
    """The CUDA toolkit that FlashInfer would choose."""
    nvcc = shutil.which("nvcc")
    return _named_toolkit() or (Path(nvcc).parents[1] if nvcc else _USUAL_TOOLKIT)


def _named_toolkit() -> Path | None:
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(named) if named else None


def _nvcc_version(toolkit: Path) -> Version | None:
    try:
        printed = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return _version_in(printed.partition("release")[2])


def _version_in(text: str) -> Version | None:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def _finds(program: str) -> bool:
    return shutil.which(program, path=search_path()) is not None
