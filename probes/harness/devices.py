"""Finding the device that the user means, and describing it."""

import os
import platform
import re
import warnings
from importlib.metadata import version
from pathlib import Path

import pynvml
import torch
import triton

from ...catalog.errors import InputError
from ...catalog.files import GIB, MIB
from ...catalog.gpus import MIG, match_device
from ...kernels.launch import chip_of
from ...kernels.toolchain import torch_cuda, why_no_triton
from ...roofline.profiles.profile import Device
from ..torch_builds import BUILDS, Driver, find_driver
from .bench import Bench
from .nvml import Sensors

_OLDEST_CAPABILITY = (8, 0)
_BLACKWELL, _FIRST_CUDA_FOR_BLACKWELL = (10, 0), (12, 8)
_CPU_CACHE_BYTES = 16 * MIB  # about one core's reach into the last level


class NoCardError(InputError):
    """The machine has no NVIDIA card at all, as against one that cannot be used yet."""


def find_device(name: str | None) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`. None is the first card."""
    wanted = re.fullmatch(r"(cpu)|cuda(?::([0-9]{1,4}))?", (name or "cuda").strip().lower())
    if not wanted:
        raise InputError(f"--device {name!r} is not a device. Use cuda:N or cpu.")
    if wanted[1]:
        return torch.device("cpu")
    cards, index = all_cards(), int(wanted[2] or 0)
    if index >= len(cards):
        raise InputError(f"There is no cuda:{index}: torch sees {len(cards)} GPU(s), from cuda:0.")
    card, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    require_tensor_cores(card, capability)
    # Such a torch starts, and then has no kernel for the card.
    if capability >= _BLACKWELL and (torch_cuda() or (0, 0)) < _FIRST_CUDA_FOR_BLACKWELL and (driver := find_driver()):
        raise _wrong_torch(Driver(driver.version, card))
    if lacking := why_no_triton():
        raise InputError(lacking)
    return cards[index]


def require_tensor_cores(name: str, capability: tuple[int, int]) -> None:
    if capability < _OLDEST_CAPABILITY:
        raise InputError(f"{name} has no BF16 tensor cores. Probe an Ampere or later card.")


def all_cards() -> list[torch.device]:
    if torch.version.hip:  # such a build passes AMD cards off as CUDA devices
        raise InputError("This is a ROCm build of torch, and roofcast probes NVIDIA cards only. Try --device cpu.")
    with warnings.catch_warnings(record=True) as complaints:  # which is how torch says why CUDA did not start
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            raise _why_no_cuda(str(complaints[-1].message) if complaints else "it sees no device")
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _why_no_cuda(complaint: str) -> InputError:
    try:
        driver = find_driver()
    except pynvml.NVMLError as error:
        return InputError(f"The NVIDIA driver does not answer ({error}). If it was just updated, reboot the machine.")
    if driver is None:
        return NoCardError(
            "This machine has no NVIDIA GPU, or no driver for one. Try --device cpu, or plan from a shipped profile "
            "(roofcast list gpus)."
        )
    if not (torch.version.cuda and driver.runs(torch.version.cuda)):
        return _wrong_torch(driver)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        complaint, fix = f"{complaint}, with CUDA_VISIBLE_DEVICES={visible!r}", "Run: unset CUDA_VISIBLE_DEVICES"
    else:
        fix = "Check the card with nvidia-smi. A board with NVSwitch also needs nvidia-fabricmanager to be running."
    return InputError(
        f"{driver.card} is here with driver {driver.version}, but torch cannot start ({complaint}). {fix}"
    )


def _wrong_torch(driver: Driver) -> InputError:
    built = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
    if (build := driver.torch_build) and build.cuda == torch.version.cuda:
        fix = f"No other torch runs on that driver, so upgrade it to {BUILDS[0].first_driver} or later."
    elif build:
        fix = f"Install the build for CUDA {build.cuda}: {build.install_command}"
    else:
        fix = f"No supported torch runs on that driver, so upgrade it to {BUILDS[-1].first_driver} or later."
    return InputError(
        f"{driver.card} is here with driver {driver.version}, but this torch {built} and cannot use it. {fix}"
    )


def open_bench(device: torch.device) -> Bench:
    """Make `device` the current one, and size it up."""
    if device.type == "cpu":
        # With a thread on every core, any other busy process stalls all of them at each barrier.
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // 2)))
        return Bench(device, chip_of(device), _CPU_CACHE_BYTES, _host_bytes() // 2)
    torch.cuda.set_device(device)
    torch.cuda.empty_cache()
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return Bench(device, chip_of(device), cache_bytes, torch.cuda.mem_get_info(device)[0])


def open_sensors(device: torch.device) -> Sensors:
    return Sensors(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)


def describe(device: torch.device, sensors: Sensors) -> Device:
    versions = {"roofcast": version("roofcast"), "torch": str(torch.__version__)}
    if device.type == "cpu":
        return Device(name=_cpu_name(), kind="cpu", host=platform.node(), memory_bytes=_host_bytes(), versions=versions)
    card = torch.cuda.get_device_properties(device)
    name = card.name
    if sensors.is_slice and MIG not in name:
        name += MIG + (sensors.slice_profile or f"{card.multi_processor_count}sm.{card.total_memory / GIB:.0f}gb")
    known = match_device(name, card.total_memory)
    stack = {"triton": triton.__version__, "cuda": torch.version.cuda, "driver": sensors.driver_version}
    return Device(
        name=name,
        gpu_id=known.id if known else None,
        uuid=f"GPU-{card.uuid}",
        host=platform.node(),
        compute_capability=(card.major, card.minor),
        sm_count=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        memory_bytes=card.total_memory,
        versions=versions | {part: number for part, number in stack.items() if number},
        **sensors.facts(),
    )


def _host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(\S.*)$", info.read_text() if info.exists() else "", re.MULTILINE)
    name = model[1].strip() if model else platform.machine()
    return name if "CPU" in name else f"{name} CPU"
