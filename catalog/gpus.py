"""The cards in the catalog, with their datasheet figures in bytes, seconds and FLOPs."""

import re
from functools import cache
from typing import Any

import msgspec

from .dtypes import MATH_UNIT, Dtype, MathUnit
from .errors import InputError, did_you_mean
from .files import MIB, read_data

# What the driver keeps from CUDA where no figure was reported: the middle of the cards that have one.
_USUAL_RESERVE_MIB = 550
# ECC costs a sixteenth of GDDR memory; a wider gap means another card, or a slice of one, under the same name.
_SAME_MEMORY_WITHIN = 0.12
_PCIE_3_LANE_BANDWIDTH = 0.985e9  # each generation doubles it
_MEMORY_SLICES = 8  # MIG deals out memory, its bandwidth and the L2 cache together, in eighths or quarters
MIG = " MIG "  # in a device's name, between the card and the slice


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    names: tuple[str, ...] = ()  # as NVML gives them
    compute_capability: tuple[int, int] | None = None  # None for a CPU
    sm_count: int | None = None
    l2_bytes: int | None = None
    marketing_gb: int
    memory_bytes: int  # as CUDA offers it
    bandwidth: float
    peaks: dict[MathUnit, float]
    tdp_w: float | None = None
    nvlink_bandwidth: float | None = None  # both directions together
    nvlink_bridge: bool = False  # the link needs an optional bridge, so plans do not count on it
    pcie_generation: int = 4
    pcie_width: int = 16

    @property
    def has_nvlink(self) -> bool:
        return self.nvlink_bandwidth is not None and not self.nvlink_bridge

    @property
    def pcie_bandwidth(self) -> float:
        """Bytes a second in one direction."""
        return _PCIE_3_LANE_BANDWIDTH * 2.0 ** (self.pcie_generation - 3) * self.pcie_width

    @property
    def link_bandwidth(self) -> float:
        """Bytes a second, in one direction, to another card of the host."""
        return self.nvlink_bandwidth / 2 if self.nvlink_bandwidth and self.has_nvlink else self.pcie_bandwidth

    def is_native(self, dtype: Dtype) -> bool:
        return MATH_UNIT[dtype] in self.peaks

    def peak(self, dtype: Dtype) -> float:
        """FLOP/s on `dtype`. Without a unit for it the card computes at 16 bits, or for FP32 in TF32 at half that."""
        return self.peaks.get(MATH_UNIT[dtype]) or self.peaks["bf16"] / (2 if dtype == "fp32" else 1)


@cache
def load_gpus() -> dict[str, Gpu]:
    return {gpu_id: _from_sheet(gpu_id, sheet) for gpu_id, sheet in read_data("gpus.toml").items()}


def lookup_gpu(name: str) -> Gpu | None:
    """The card with this id, name or NVML name. Case and punctuation aside, the match is exact: an L4 is no L40."""
    return _spellings().get(slug(name))


def find_gpu(name: str) -> Gpu:
    if gpu := lookup_gpu(name):
        return gpu
    raise InputError(f"Unknown GPU {name!r}.{suggest_gpus(name)} `roofcast list gpus` names them all.")


def suggest_gpus(name: str) -> str:
    """A clause that offers the variants of a family such as `h100`, or else the nearest spelling."""
    variants = [gpu_id for gpu_id in load_gpus() if f"-{slug(name)}-" in f"-{gpu_id}-"]
    return f" Did you mean {' or '.join(map(repr, variants))}?" if variants else did_you_mean(name, load_gpus())


def match_device(name: str, memory_bytes: int | None) -> Gpu | None:
    """The catalog's entry for a card that NVML or torch has described, if it has one."""
    gpu = lookup_gpu(name)
    if gpu and memory_bytes and abs(memory_bytes / gpu.memory_bytes - 1) > _SAME_MEMORY_WITHIN:
        return None
    return gpu


def match_slice(name: str, sm_count: int | None, memory_bytes: int | None) -> Gpu | None:
    """The share of a catalog card's datasheet that a MIG slice of it has, for a name like `NVIDIA H200 MIG 1g.18gb`."""
    card_name, is_slice, profile = name.partition(MIG)
    card = lookup_gpu(card_name)
    if not (is_slice and card and card.sm_count and sm_count and memory_bytes):
        return None
    memory_share = max(round(_MEMORY_SLICES * memory_bytes / card.memory_bytes), 1) / _MEMORY_SLICES
    return msgspec.structs.replace(
        card,
        id=slug(name),
        name=f"{card.name}{MIG}{profile}",
        names=(name,),
        sm_count=sm_count,
        l2_bytes=int(memory_share * (card.l2_bytes or 0)),
        marketing_gb=round(memory_share * card.marketing_gb),
        memory_bytes=memory_bytes,
        bandwidth=memory_share * card.bandwidth,
        peaks={unit: rate * sm_count / card.sm_count for unit, rate in card.peaks.items()},
        tdp_w=None,
        nvlink_bandwidth=None,
    )


def slug(name: str) -> str:
    """`NVIDIA H100 80GB HBM3` as `h100-80gb-hbm3`."""
    return re.sub(r"[^a-z0-9]+", "-", name.casefold()).strip("-").removeprefix("nvidia-")


@cache
def _spellings() -> dict[str, Gpu]:
    return {slug(name): gpu for gpu in load_gpus().values() for name in (gpu.id, gpu.name, *gpu.names)}


def _from_sheet(gpu_id: str, sheet: dict[str, Any]) -> Gpu:
    return Gpu(
        id=gpu_id,
        name=sheet["name"],
        names=tuple(sheet["nvml_names"]),
        compute_capability=tuple(sheet["compute_capability"]),
        sm_count=sheet["sm_count"],
        l2_bytes=sheet["l2_mib"] * MIB,
        marketing_gb=sheet["marketing_gb"],
        memory_bytes=(sheet["memory_mib"] - sheet.get("reserved_mib", _USUAL_RESERVE_MIB)) * MIB,
        bandwidth=sheet["bandwidth_gbps"] * 1e9,
        peaks={unit: rate * 1e12 for unit, rate in sheet["tflops"].items()},
        tdp_w=sheet["tdp_w"],
        nvlink_bandwidth=sheet["nvlink_gbps"] * 1e9 if "nvlink_gbps" in sheet else None,
        nvlink_bridge=sheet.get("nvlink_bridge", False),
        pcie_generation=sheet["pcie"][0],
        pcie_width=sheet["pcie"][1],
    )
