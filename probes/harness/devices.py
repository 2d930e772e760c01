"""Finding the device that the user means, and describing it."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
import triton

from ...catalog.errors import InputError
from ...catalog.files import GIB, MIB
from ...catalog.gpus import MIG, match_device
from ...kernels.launch import chip_of
from ...roofline.profiles.profile import Device
from .bench import Bench
from .nvml import Sensors

_OLDEST_CAPABILITY = (8, 0)
_CPU_CACHE_BYTES = 16 * MIB  # about one core's reach into the last level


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
    require_tensor_cores(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
    return cards[index]


def require_tensor_cores(name: str, capability: tuple[int, int]) -> None:
    if capability < _OLDEST_CAPABILITY:
        raise InputError(f"{name} has no BF16 tensor cores. Probe an Ampere or later card.")


def all_cards() -> list[torch.device]:
    if torch.version.hip:  # such a build passes AMD cards off as CUDA devices
        raise InputError("This is a ROCm build of torch, and roofcast probes NVIDIA cards only. Try --device cpu.")
    if not torch.cuda.is_available():
        cause = "torch sees no CUDA GPU" if torch.version.cuda else "this build of torch has no CUDA"
        raise InputError(f"No GPU: {cause}. Try --device cpu, or plan from a shipped profile (roofcast list gpus).")
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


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
