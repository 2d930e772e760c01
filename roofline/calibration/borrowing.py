"""What stands in for a timing that nobody made: a kindred kernel, or the nearest measured card."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, product
from math import log2

from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.gpus import Gpu, load_gpus
from ..profiles.store import shipped_ids, shipped_profile
from .evidence import Evidence
from .surface import Law

_RATE_WITH_POWER = 2 / 3  # an exponent: voltage falls with the clock, so rate falls more slowly than power
_UNCAPPED_SHARE = 0.9  # what the best bursts in the shipped profiles reach
_HALF_RATE = 0.55  # of the donor's peak for each SM, with room for a higher clock
_WEIGHTED = ("gemm", "moe")
_DECODING = ("decode_attention", "mla_decode")
_PLAIN: tuple[Dtype, ...] = ("bf16", "fp16", "fp32")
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
    if name in _WEIGHTED + _DECODING:
        return dtype, *(_SAME_WEIGHTS if name in _WEIGHTED else _SAME_CACHE).get(dtype, ())
    return dtype, *_PLAIN


def stand_ins(name: str, dtype: Dtype, gpu: Gpu, own: Sequence[Evidence]) -> Iterator[tuple[Evidence, str, Dtype]]:
    """Where to look, best first, for an operation that the card's own profiles lack."""
    alike = equivalents(name, dtype) + _KINDRED_DTYPES.get(dtype, ())
    if name in _WEIGHTED and dtype not in _PLAIN and not gpu.is_native(dtype):
        alike = ("int4",)  # as there, the kernel dequantises the weights
    elif name in _WEIGHTED and dtype == "int8":
        alike = ("fp8",)  # the only INT8 timings on offer are of a torch kernel that engines do not run
    if any(evidence.profile.device.kind == "cpu" for evidence in own):
        alike += _PLAIN  # any timing of a CPU tells more about it than a GPU's does
    for operation, dtypes in product((name, *_KINDRED_OPERATIONS.get(name, ())), (alike, _PLAIN)):
        for evidence in chain(own, map(shipped_evidence, donors(gpu, over_links=name == "all_reduce"))):
            yield from ((evidence, operation, other) for other in dtypes)


def donors(gpu: Gpu, over_links: bool = False) -> list[str]:
    """The other measured cards, nearest first: by architecture, then by bandwidth."""

    def distance(gpu_id: str) -> tuple[bool, float]:
        donor = load_gpus()[gpu_id]
        architecture = abs(_generation(gpu) - _generation(donor)) if gpu.compute_capability else 0
        unlike_link = over_links and donor.has_nvlink != gpu.has_nvlink
        return unlike_link, architecture + abs(log2(gpu.bandwidth / donor.bandwidth)) / 2

    return sorted(set(shipped_ids()) - {gpu.id}, key=distance)


def comparable_peaks(gpu: Gpu, own: Sequence[Evidence], donor: Evidence) -> Gpu:
    """Peaks on which the donor's efficiencies apply to `gpu`.

    BF16 matmuls are the yardstick: whatever holds those back on this card holds back a borrowed kernel too.
    """
    measured = next(filter(None, map(_matmul_law, own)), None)
    nearest = donor if measured else shipped_evidence(donors(gpu)[0])
    ours, theirs = measured or _matmul_law(nearest), _matmul_law(donor)
    if not (ours and theirs):
        return gpu
    share = 1 / ours.compute_stretch if measured else _share_of_peak(gpu, nearest.gpu, 1 / ours.compute_stretch)
    return replace(
        gpu,
        bandwidth=gpu.bandwidth * theirs.memory_stretch / ours.memory_stretch,
        peaks={unit: rate * share * theirs.compute_stretch for unit, rate in gpu.peaks.items()},
    )


def _matmul_law(evidence: Evidence) -> Law | None:
    fits = (evidence.fit("gemm", dtype) for dtype in _PLAIN)
    return next((fit.surface.law for fit in fits if fit), None)


def _share_of_peak(gpu: Gpu, donor: Gpu, donor_share: float) -> float:
    """How much of its peak an unmeasured card sustains, given that power limits large matmuls.

    Less than the donor's share if it has fewer watts; more if its tensor cores run at half rate and so need fewer.
    """
    if not (gpu.tdp_w and donor.tdp_w and gpu.sm_count and donor.sm_count):
        return donor_share
    peak_ratio = gpu.peaks["bf16"] / donor.peaks["bf16"]
    half_rate = peak_ratio < _HALF_RATE * gpu.sm_count / donor.sm_count
    powered: float = donor_share / peak_ratio * (gpu.tdp_w / donor.tdp_w) ** _RATE_WITH_POWER
    return min(powered, _UNCAPPED_SHARE if half_rate else donor_share)


@cache
def shipped_evidence(gpu_id: str) -> Evidence:
    profile = shipped_profile(gpu_id)
    assert profile is not None
    return Evidence(profile)


def _generation(gpu: Gpu) -> float:
    major, minor = gpu.compute_capability or (0, 0)
    return major + minor / 10
