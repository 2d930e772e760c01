"""Which build of torch this machine's NVIDIA driver can run. It imports no torch, so it can be asked before installing.

`python -m roofcast.probes.torch_builds` prints that build as a pip requirements file. Given a CUDA version, such as
13.0.1, it prints the build for that version instead.
"""

import shlex
import sys
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class TorchBuild:
    cuda: str
    first_driver: int  # the oldest driver branch that runs it
    requirement: str
    index: str | None = None  # None for PyPI

    @property
    def requirements_file(self) -> str:
        return f"--index-url {self.index}\n{self.requirement}" if self.index else self.requirement

    @property
    def install_command(self) -> str:
        return shlex.join([sys.executable, "-m", "pip", "install", *self.requirements_file.split()])


# The newest first, from the CUDA support matrix in PyTorch's RELEASE.md. With `===`, pip replaces another build of the
# same release. Torch 2.11 is the last with CUDA 12.8, and its Triton compiles with CUDA 12 for every card.
BUILDS = (
    TorchBuild("13.0", 580, "torch===2.14.1"),
    TorchBuild("12.8", 570, "torch==2.11.0+cu128", "https://download.pytorch.org/whl/cu128"),
    TorchBuild("12.6", 525, "torch==2.11.0+cu126", "https://download.pytorch.org/whl/cu126"),
)
WITHOUT_A_CARD = "torch==2.13.0"  # any build will do, and `==` lets pip take a CPU build where one is on offer


@dataclass(frozen=True)
class Driver:
    version: str
    card: str  # the name of its first card

    @property
    def branch(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def torch_build(self) -> TorchBuild | None:
        return next((build for build in BUILDS if self.branch >= build.first_driver), None)

    def runs(self, cuda: str) -> bool:
        """Whether it runs a torch built for that CUDA. A driver runs every minor version of a major one."""
        oldest = [build.first_driver for build in BUILDS if build.cuda.partition(".")[0] == cuda.partition(".")[0]]
        return bool(oldest) and self.branch >= min(oldest)


def find_driver() -> Driver | None:
    """Returns None on a machine with no NVIDIA card, and raises NVMLError if there is a driver that does not work."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return None
    if not pynvml.nvmlDeviceGetCount():
        return None
    return Driver(pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))


def requirements_for_this_machine() -> str:
    """A driver that is broken or too old gets the build for no card, and `roofcast probe` then says what is wrong."""
    try:
        driver = find_driver()
    except pynvml.NVMLError:
        return WITHOUT_A_CARD
    return driver.torch_build.requirements_file if driver and driver.torch_build else WITHOUT_A_CARD


def requirements_for_cuda(version: str) -> str:
    for build in BUILDS:
        if version.split(".")[:2] == build.cuda.split("."):
            return build.requirements_file
    raise SystemExit(f"No torch is pinned for CUDA {version}. Choose from {', '.join(each.cuda for each in BUILDS)}.")


if __name__ == "__main__":
    print(requirements_for_cuda(sys.argv[1]) if sys.argv[1:] else requirements_for_this_machine())
