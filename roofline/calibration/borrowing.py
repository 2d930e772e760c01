"""Finds a substitute for a missing timing: a similar kernel, or the nearest measured card."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain, product
from math import ceil, inf, log2

from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.gpus import Gpu, load_gpus
from ..operations import AllReduce, Collective
from ..profiles.store import shipped_ids, shipped_profile
from .evidence import Evidence
from .surface import Law

_CLOCK_WITH_POWER = 1 / 3  # an exponent: voltage falls with the clock, so power falls with its cube
_UNCAPPED_SHARE = 0.9  # what the best bursts in the shipped profiles reach
_HALF_RATE = 0.55  # of the donor's peak for each SM, with room for a higher clock
# A PCIe table describes its host as much as its card. This one's share of the link's rate agrees with published serving
# on L4 and L40S hosts; that of the L40S's own table is a fifth of it beyond two cards, and stands for cards that
# must talk through host memory.
_USUAL_PCIE_HOST, _SLOW_PCIE_HOST = "rtx-pro-6000-server", "l40s"
_CARDS_A_SOCKET = 4
_MATMULS = ("gemm", "moe")
_DECODING = ("decode_attention", "mla_decode")
_UNQUANTISED: tuple[Dtype, ...] = ("bf16", "fp16", "fp32")
_SAME_WEIGHTS: dict[Dtype, tuple[Dtype, ...]] = {"bf16": ("fp16",), "fp16": ("bf16",)}
_SAME_CACHE: dict[Dtype, tuple[Dtype, ...]] = {**_SAME_WEIGHTS, "int8": ("fp8",)}
_KINDRED_DTYPES: dict[Dtype, tuple[Dtype, ...]] = {
    "fp8": ("fp8-block",),
    "fp8-block": ("fp8",),
    "mxfp4": ("nvfp4",),
    "nvfp4": ("mxfp4",),
}
_KINDRED_OPERATIONS = {
    "mla_decode": ("decode_attention",),
    "copy": ("triad", "read"),
    "triad": ("copy",),
    "l2_read": ("read",),
}


def equivalents(name: str, dtype: Dtype) -> tuple[Dtype, ...]:
    """The dtypes whose timings count as timings of this one, since one kernel serves them at one speed."""
    if name in _MATMULS + _DECODING:
        return dtype, *(_SAME_WEIGHTS if name in _MATMULS else _SAME_CACHE).get(dtype, ())
    return dtype, *_UNQUANTISED


def stand_ins(name: str, dtype: Dtype, gpu: Gpu, own: Sequence[Evidence]) -> Iterator[tuple[Evidence, str, Dtype]]:
    """The (evidence, operation, dtype) to try, best first, for an operation that the card's own profiles lack."""
    alike = equivalents(name, dtype) + _KINDRED_DTYPES.get(dtype, ())
    dequantises = name in _MATMULS and gpu.dequantises(dtype)
    if dequantises:
        alike = (dtype, "int4")
    elif name in _MATMULS and dtype == "int8":
        alike = ("fp8",)  # the only INT8 timings on offer are of a torch kernel that engines do not run
    if any(evidence.profile.device.kind == "cpu" for evidence in own):
        alike += _UNQUANTISED  # any timing of a CPU tells more about it than a GPU's does
    for operation, dtypes in product((name, *_KINDRED_OPERATIONS.get(name, ())), (alike, _UNQUANTISED)):
        for evidence in chain(own, map(shipped_evidence, donors(gpu))):
            unlike = [dtype] if dequantises and not evidence.gpu.dequantises(dtype) else []
            yield from ((evidence, operation, other) for other in dtypes if other not in unlike)


def donors(gpu: Gpu) -> list[str]:
    """The ids of the other measured cards: the nearest, then those nearest to it, so that like cards stay alike."""
    first = load_gpus()[gpu.id if gpu.id in shipped_ids() else min(shipped_ids(), key=partial(_distance, gpu))]
    return sorted(set(shipped_ids()) - {gpu.id}, key=partial(_distance, first))


def lesser_cards(gpu: Gpu) -> list[Gpu]:
    """The best catalog cards that are no faster than `gpu` in any rate, for each card that lends its timings."""
    lesser = [other for other in load_gpus().values() if other.id != gpu.id and _is_at_least(gpu, other)]
    origins = {other.id: other.id if other.id in shipped_ids() else donors(other)[0] for other in lesser}
    best: list[Gpu] = []
    for other in sorted(lesser, key=lambda other: (-other.bandwidth, -other.peaks["bf16"], -(other.tdp_w or inf))):
        if not any(origins[kept.id] == origins[other.id] and _is_at_least(kept, other) for kept in best):
            best.append(other)
    return best


def _is_at_least(gpu: Gpu, other: Gpu) -> bool:
    return (
        gpu.bandwidth * gpu.share_after_ecc >= other.bandwidth * other.share_after_ecc
        and gpu.peaks["bf16"] >= other.peaks["bf16"]
        and (gpu.tdp_w or inf) >= (other.tdp_w or 0)
    )


def link_donor(gpu: Gpu, gpus: int) -> Evidence:
    """The shipped timings that stand in for collectives among `gpus` cards that nobody probed together."""
    if not gpu.joins_by_nvlink(gpus):
        return shipped_evidence(_USUAL_PCIE_HOST if gpu.peer_to_peer else _SLOW_PCIE_HOST)
    linked = (gpu_id for gpu_id in (gpu.id, *donors(gpu)) if gpu_id in shipped_ids() and load_gpus()[gpu_id].has_nvlink)
    return shipped_evidence(next(linked))


def through_host_memory(op: Collective) -> AllReduce:
    """The all-reduce among four cards that takes as long as `op`, where every byte passes through the host's memory.

    The cards of one socket share that path, so two have twice the rate each of four, and eight fill two sockets.
    """
    share = (
        min(op.gpus / _CARDS_A_SOCKET, 1) * op.link_bytes / AllReduce(op.dtype, op.bytes, _CARDS_A_SOCKET).link_bytes
    )
    return AllReduce(op.dtype, ceil(share * op.bytes), _CARDS_A_SOCKET)


def _distance(gpu: Gpu, donor_id: str) -> float:
    """How unlike `gpu` a measured card is: by architecture, then by kind of memory and its bandwidth."""
    donor = load_gpus()[donor_id]
    architecture = abs(_generation(gpu) - _generation(donor)) if gpu.compute_capability else 0
    other_memory = (gpu.ecc is None) != (donor.ecc is None)
    return architecture + (other_memory + abs(log2(gpu.bandwidth / donor.bandwidth))) / 2


def comparable_peaks(gpu: Gpu, own: Sequence[Evidence], donor: Evidence) -> Gpu:
    """Peaks on which the donor's efficiencies apply to `gpu`.

    BF16 matmuls are the yardstick: whatever holds those back on this card holds back a borrowed kernel too.
    """
    measured = next(filter(_matmul_law, own), None)
    nearest = measured or shipped_evidence(donors(gpu)[0])
    ours, theirs = _matmul_law(nearest), _matmul_law(donor)
    if not (ours and theirs):
        return gpu
    share = 1 / ours.compute_stretch if measured else _share_of_peak(gpu, nearest.gpu, 1 / ours.compute_stretch)
    return replace(
        gpu,
        bandwidth=with_ecc(gpu, nearest.gpu).bandwidth * theirs.memory_stretch / ours.memory_stretch,
        peaks={unit: rate * share * theirs.compute_stretch for unit, rate in gpu.peaks.items()},
    )


def with_ecc(gpu: Gpu, measured: Gpu) -> Gpu:
    """Peaks that allow for ECC being in another mode than where the timings were made."""
    return replace(gpu, bandwidth=gpu.bandwidth * gpu.share_after_ecc / measured.share_after_ecc)


def _matmul_law(evidence: Evidence) -> Law | None:
    fits = (evidence.fit("gemm", dtype) for dtype in _UNQUANTISED)
    return next((fit.surface.law for fit in fits if fit), None)


def _share_of_peak(gpu: Gpu, donor: Gpu, donor_share: float) -> float:
    """How much of its peak an unmeasured card sustains, given that power limits large matmuls.

    Less than the donor's share if it has fewer watts for each FLOP; more if its tensor cores run at half rate.
    """
    if not (gpu.tdp_w and donor.tdp_w and gpu.sm_count and donor.sm_count):
        return donor_share
    peak_ratio = gpu.peaks["bf16"] / donor.peaks["bf16"]
    half_rate = peak_ratio < _HALF_RATE * gpu.sm_count / donor.sm_count
    powered: float = donor_share * (gpu.tdp_w / donor.tdp_w / peak_ratio) ** _CLOCK_WITH_POWER
    return min(powered, _UNCAPPED_SHARE if half_rate else donor_share)


@cache
def shipped_evidence(gpu_id: str) -> Evidence:
    profile = shipped_profile(gpu_id)
    assert profile is not None
    return Evidence(profile)


def _generation(gpu: Gpu) -> float:
    major, minor = gpu.compute_capability or (0, 0)
    return major + minor / 10
