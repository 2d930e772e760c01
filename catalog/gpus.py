"""The cards in the catalog, with their datasheet figures in bytes, seconds and FLOPs."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from .dtypes import MATH_UNIT, Dtype, MathUnit
from .errors import InputError, UnsupportedError, did_you_mean
from .files import MIB, read_data, read_toml

Link = Literal["nvlink", "bridge", "pcie3", "pcie4", "pcie5"]

# What the driver keeps from CUDA where no figure was reported: the middle of the cards that have one.
_USUAL_RESERVE_MIB = 550
# ECC costs a sixteenth of GDDR memory; a wider gap means another card, or a slice of one, under the same name.
_SAME_MEMORY_WITHIN = 0.12
_PCIE_3_LANE_BANDWIDTH = 0.985e9  # each generation doubles it
_MEMORY_SLICES = 8  # MIG deals out memory, its bandwidth and the L2 cache together, in eighths or quarters
_FIRST_WITH_BF16 = (8, 0)
_ECC_CAPACITY = 15 / 16
_ECC_BANDWIDTH = 0.86  # of cloud L40S cards with it on, over others with it off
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
    nvlink_gpus: int | None = None  # the most that its bridge joins
    peer_to_peer: bool = True
    ecc: bool | None = None  # None where it costs nothing, or cannot be had
    memory_fraction: float | None = None  # the most that an engine can take, where the host shares the memory
    per_host: int | None = None  # the most that one machine can hold
    sold_in: int = 1  # the GPUs on the smallest board that it is sold on
    note: str | None = None  # what to doubt in these figures

    @property
    def has_nvlink(self) -> bool:
        return self.nvlink_bandwidth is not None and not self.nvlink_bridge

    @property
    def pcie_bandwidth(self) -> float:
        """The PCIe link's bytes a second, in one direction."""
        return _PCIE_3_LANE_BANDWIDTH * 2.0 ** (self.pcie_generation - 3) * self.pcie_width

    @property
    def link_bandwidth(self) -> float:
        return self.bandwidth_among(2)

    @property
    def is_slice(self) -> bool:
        return MIG in self.name

    @property
    def has_bf16(self) -> bool:
        return not self.compute_capability or self.compute_capability >= _FIRST_WITH_BF16

    @property
    def has_peers(self) -> bool:
        """Whether several can serve one replica. CPUs and MIG slices cannot."""
        return self.compute_capability is not None and not self.is_slice

    @property
    def share_after_ecc(self) -> float:
        """The share of its memory bandwidth that ECC leaves."""
        return _ECC_BANDWIDTH if self.ecc else 1.0

    def joins_by_nvlink(self, gpus: int) -> bool:
        return self.has_nvlink and gpus <= (self.nvlink_gpus or gpus)

    def talks_through_host(self, gpus: int) -> bool:
        return gpus > 1 and not (self.peer_to_peer or self.joins_by_nvlink(gpus))

    def bandwidth_among(self, gpus: int) -> float:
        """The bytes a second, in one direction, from one of `gpus` cards in a host to the others."""
        return (
            self.nvlink_bandwidth / 2 if self.nvlink_bandwidth and self.joins_by_nvlink(gpus) else self.pcie_bandwidth
        )

    def installed(self, link: Link | None, ecc: bool | None, peer_to_peer: bool | None = None) -> "Gpu":
        """The card with a host's link and ECC setting. A link runs no faster than the card's own."""
        gpu = self if peer_to_peer is None else replace(self, peer_to_peer=peer_to_peer)
        if link in ("nvlink", "bridge"):
            if not self.nvlink_bandwidth:
                raise UnsupportedError(f"{self.name} has no NVLink. Give --link pcie{self.pcie_generation}, or none.")
            gpu = replace(gpu, nvlink_bridge=False, nvlink_gpus=self.nvlink_gpus or (2 if link == "bridge" else None))
        elif link:
            generation = min(int(link[-1]), self.pcie_generation)
            gpu = replace(gpu, nvlink_bridge=bool(self.nvlink_bandwidth), pcie_generation=generation)
        if None not in (ecc, self.ecc) and ecc != self.ecc:
            reserve = _USUAL_RESERVE_MIB * MIB
            total = (self.memory_bytes + reserve) * (_ECC_CAPACITY if ecc else 1 / _ECC_CAPACITY)
            gpu = replace(gpu, ecc=ecc, memory_bytes=round(total - reserve))
        return gpu

    def is_native(self, dtype: Dtype) -> bool:
        return MATH_UNIT[dtype] in self.peaks

    def dequantises(self, dtype: Dtype) -> bool:
        """Whether weights of `dtype` are widened to 16 bits inside the kernel."""
        return dtype == "int4" or not (dtype == "fp32" or self.is_native(dtype))

    def peak(self, dtype: Dtype) -> float:
        """FLOP/s on `dtype`. Without a unit for it the card computes at 16 bits, or for FP32 in TF32 at half that."""
        return self.peaks.get(MATH_UNIT[dtype]) or self.peaks["bf16"] / (2 if dtype == "fp32" else 1)


@cache
def load_gpus() -> dict[str, Gpu]:
    datasheets = {gpu_id: msgspec.convert(entry, _Datasheet) for gpu_id, entry in read_data("gpus.toml").items()}
    cards = {gpu_id: entry.gpu(gpu_id) for gpu_id, entry in datasheets.items()}
    slices = (
        replace(_slice(cards[gpu_id], profile, sm_count, mib * MIB), id=f"{gpu_id}-mig-{profile}")
        for gpu_id, entry in datasheets.items()
        for profile, (sm_count, mib) in entry.mig.items()
    )
    return cards | {each.id: each for each in slices}


def read_gpu(path: Path) -> Gpu:
    """A card that the user describes with the catalog's keys. `like` names one whose figures fill in the rest."""
    own = {key.casefold().replace("-", "_"): value for key, value in read_toml(path).items()}
    like = find_gpu(str(own.pop("like"))) if "like" in own else None
    inherited = read_data("gpus.toml").get(like.id, {}) if like else {}
    kept = {key: value for key, value in inherited.items() if key not in ("nvml_names", "marketing_gb", "mig")}
    for key in own.keys() - set(_Datasheet.__struct_fields__):
        raise InputError(f"{path}: there is no key {key!r}.{did_you_mean(key, _Datasheet.__struct_fields__)}")
    if isinstance(capability := own.get("compute_capability"), float | str):
        own["compute_capability"] = str(capability).split(".")
    try:
        entry = msgspec.convert(kept | {"name": path.stem} | own, _Datasheet, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} does not describe a card: {error}. docs/profiles.md has an example.") from error
    return entry.gpu(f"{slug(path.stem)}.toml")


def lookup_gpu(name: str) -> Gpu | None:
    """The card with this id, name or NVML name. Case and punctuation aside, the match is exact: an L4 is no L40."""
    return _spellings().get(slug(name))


def find_gpu(name: str) -> Gpu:
    if gpu := lookup_gpu(name):
        return gpu
    raise InputError(f"Unknown GPU {name!r}.{suggest_gpus(name)} `roofcast list gpus` names them all.")


def suggest_gpus(name: str) -> str:
    """A clause that offers the variants of a family such as `h100`, or else the nearest spelling."""
    variants = [
        gpu_id for gpu_id, gpu in load_gpus().items() if f"-{slug(name)}-" in f"-{gpu_id}-" and not gpu.is_slice
    ]
    if "-mig" in slug(name):
        return " For a MIG slice that is not listed, run `roofcast probe` on it, or describe it in a TOML file."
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
    return replace(_slice(card, profile, sm_count, memory_bytes), id=slug(name), names=(name,))


def _slice(card: Gpu, profile: str, sm_count: int, memory_bytes: int) -> Gpu:
    memory_share = max(round(_MEMORY_SLICES * memory_bytes / card.memory_bytes), 1) / _MEMORY_SLICES
    return replace(
        card,
        name=f"{card.name}{MIG}{profile}",
        names=tuple(f"{name}{MIG}{profile}" for name in card.names),
        sm_count=sm_count,
        l2_bytes=int(memory_share * (card.l2_bytes or 0)),
        marketing_gb=round(memory_share * card.marketing_gb),
        memory_bytes=memory_bytes,
        bandwidth=memory_share * card.bandwidth,
        peaks={unit: rate * sm_count / (card.sm_count or sm_count) for unit, rate in card.peaks.items()},
        tdp_w=None,
        nvlink_bandwidth=None,
    )


def slug(name: str) -> str:
    """A name in the form of an id: `h100-80gb-hbm3` for `NVIDIA H100 80GB HBM3`."""
    return re.sub(r"[^a-z0-9]+", "-", name.casefold()).strip("-").removeprefix("nvidia-")


@cache
def _spellings() -> dict[str, Gpu]:
    return {slug(name): gpu for gpu in load_gpus().values() for name in (gpu.id, gpu.name, *gpu.names)}


def _within(least: float, most: float) -> msgspec.Meta:
    return msgspec.Meta(ge=least, le=most)


class _Datasheet(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An entry of gpus.toml, which explains the keys. The bounds catch a figure in the wrong unit."""

    name: str
    compute_capability: tuple[Annotated[int, _within(5, 99)], Annotated[int, _within(0, 9)]]
    memory_mib: Annotated[int, _within(1024, 2**24)]
    bandwidth_gbps: Annotated[float, _within(20, 100_000)]
    tflops: dict[MathUnit, Annotated[float, _within(1, 1_000_000)]]
    nvml_names: tuple[str, ...] = ()
    sm_count: Annotated[int, _within(1, 10_000)] | None = None
    l2_mib: Annotated[int, _within(1, 10_000)] | None = None
    marketing_gb: int | None = None
    reserved_mib: Annotated[int, _within(0, 1000)] = _USUAL_RESERVE_MIB
    memory_fraction: Annotated[float, _within(0.1, 1)] | None = None
    ecc: bool | None = None
    tdp_w: Annotated[float, _within(5, 10_000)] | None = None
    nvlink_gbps: Annotated[float, _within(10, 100_000)] | None = None
    bridge_gpus: Annotated[int, _within(2, 8)] | None = None
    peer_to_peer: bool = True
    pcie: tuple[Annotated[int, _within(1, 8)], Annotated[int, _within(1, 32)]] = (4, 16)
    per_host: Annotated[int, _within(1, 256)] | None = None
    sold_in: Annotated[int, _within(1, 256)] = 1
    mig: dict[str, tuple[int, int]] = {}
    note: str | None = None

    def __post_init__(self) -> None:
        if "bf16" not in self.tflops:
            raise ValueError("`tflops` needs `bf16`, the dense 16-bit peak")

    def gpu(self, gpu_id: str) -> Gpu:
        return Gpu(
            id=gpu_id,
            name=self.name,
            names=self.nvml_names,
            compute_capability=self.compute_capability,
            sm_count=self.sm_count,
            l2_bytes=self.l2_mib and self.l2_mib * MIB,
            marketing_gb=self.marketing_gb or round(self.memory_mib / 1024),
            memory_bytes=(self.memory_mib - self.reserved_mib) * MIB,
            bandwidth=self.bandwidth_gbps * 1e9,
            peaks={unit: rate * 1e12 for unit, rate in self.tflops.items()},
            tdp_w=self.tdp_w,
            nvlink_bandwidth=self.nvlink_gbps and self.nvlink_gbps * 1e9,
            nvlink_bridge=bool(self.bridge_gpus),
            nvlink_gpus=self.bridge_gpus,
            pcie_generation=self.pcie[0],
            pcie_width=self.pcie[1],
            peer_to_peer=self.peer_to_peer,
            ecc=self.ecc,
            memory_fraction=self.memory_fraction,
            per_host=self.per_host,
            sold_in=self.sold_in,
            note=self.note,
        )
