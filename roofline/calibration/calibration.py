"""A card, and the time that any operation takes on it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import product
from operator import sub
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.errors import InputError
from ...catalog.gpus import Gpu
from ..operations import Collective, Gemm, Moe, Operation
from ..profiles.datasheet import datasheet_of, ideal_seconds, ideal_times
from ..profiles.profile import Profile
from ..profiles.store import shipped_ids
from .borrowing import (
    comparable_peaks,
    equivalents,
    lesser_cards,
    link_donor,
    shipped_evidence,
    stand_ins,
    through_host_memory,
    with_ecc,
)
from .evidence import Evidence, FittedSurface, source_of_rows

Provenance = Literal["probed", "published", "borrowed", "spec"]

_CACHED_OPERATIONS = 2**16
_MOST_OF_PIN_RATE = 0.95  # that a kernel is believed to reach unless it was probed: refresh takes the rest


class _Estimator(msgspec.Struct, frozen=True):
    """The fitted timings from which one kind of operation and dtype is estimated."""

    fit: FittedSurface
    peaks: Gpu  # to evaluate the surface with
    source: Provenance
    origin: str


class Calibration:
    """The time of any operation on one card, as `seconds(op)`. With `spec`, it is the time at the datasheet's peaks.

    Each kind and dtype comes from the first of `profiles` that timed it, else from the card's shipped profile, else
    it is borrowed.
    """

    def __init__(
        self,
        gpu: Gpu,
        profiles: Sequence[Profile] = (),
        *,
        spec: bool = False,
        label: str = "",
        warnings: Sequence[str] = (),
    ) -> None:
        if not can_plan(gpu):
            raise InputError(
                f"{gpu.name} is not in the catalog, and its profile lacks its memory size, bandwidth or 16-bit matmul "
                "rate. Probe it without --only."
            )
        self.gpu = gpu
        self.spec = spec
        self.warnings = [] if spec else list(warnings)
        if gpu.note:
            self.warnings.append(f"On the datasheet of {gpu.name}: {gpu.note}.")
        self.has_datasheet = not profiles or datasheet_of(profiles[0].device) is not None
        self._label = label
        self._profiles = profiles
        self.evidence = [Evidence(profile) for profile in profiles]
        if self.has_datasheet and gpu.id in shipped_ids():
            self.evidence.append(shipped_evidence(gpu.id))
        self._estimators: dict[tuple[type, Dtype, bool], _Estimator | None] = {}
        self._installed: dict[str, Calibration] = {}
        self.seconds = lru_cache(_CACHED_OPERATIONS)(self._seconds)
        self._busy = lru_cache(_CACHED_OPERATIONS)(self._shares_of_peak)

    def datasheet(self) -> "Calibration":
        """A calibration of the same card at its datasheet's peaks."""
        return self if self.spec else Calibration(self.gpu, self._profiles, spec=True)

    def of(self, gpu: Gpu) -> "Calibration":
        """The same timings for this card as it is installed, with another link or ECC mode."""
        if gpu == self.gpu:
            return self
        if (key := repr(gpu)) not in self._installed:
            self._installed[key] = other = Calibration(gpu, self._profiles, spec=self.spec, label=self._label)
            other.warnings, other.evidence = self.warnings, self.evidence
        return self._installed[key]

    @property
    def profile(self) -> Profile | None:
        """The profile that is asked first, unless everything is borrowed."""
        return self.evidence[0].profile if self.evidence else None

    @property
    def source(self) -> Provenance:
        if self.spec:
            return "spec"
        return source_of_rows(self.profile.measurements) if self.profile else "borrowed"

    @property
    def description(self) -> str:
        """Where the figures come from, as a phrase."""
        if self.spec:
            return "datasheet peaks" if self.has_datasheet else "its best measured rates"
        if self.profile is None:
            return f"efficiency {self.origin_of(Gemm('bf16', 1, 1, 1))}"
        if not self._profiles:
            made = "probed on another card of this model" if self.source == "probed" else "from published timings"
            return f"the shipped profile, {made}"
        made = "probed" if self.source == "probed" else "built from published timings"
        on_cpu = " on a CPU" if self.profile.device.kind == "cpu" else ""
        return f"{self._label}, {made}{on_cpu} ({self.profile.created:%Y-%m-%d})"

    def source_of(self, op: Operation) -> Provenance:
        estimator = self._estimator(op)
        return estimator.source if estimator else "spec"

    def origin_of(self, op: Operation) -> str:
        """The source of `op`'s timings, or a phrase such as `borrowed from H100 SXM` if the first profile has none."""
        estimator = self._estimator(op)
        return estimator.origin if estimator else "spec"

    def provider_of(self, op: Operation) -> str:
        """The kernel that most of the timings behind `seconds(op)` are of."""
        estimator = self._estimator(op)
        return estimator.fit.provider if estimator else ""

    def includes_cast(self, op: Gemm) -> bool:
        """Whether `seconds(op)` already pays for quantising the activations."""
        estimator = self._estimator(op)
        return estimator is not None and estimator.fit.includes_cast

    def watts(self, op: Operation) -> float | None:
        """The power drawn by the most similar operation whose power was measured on this kind of card."""
        metered = next((evidence.watts for evidence in self.evidence if evidence.watts), None)
        if self.spec or not metered:
            return None
        busy = self._busy(op, self.seconds(op))  # power follows how busy the memory bus and the tensor cores are
        return metered[min(metered, key=lambda row: sum(map(abs, map(sub, busy, self._busy(row.op, row.seconds)))))]

    def _shares_of_peak(self, op: Operation, seconds: float) -> list[float]:
        return [time / seconds for time in ideal_times(op, self.gpu)]

    def _seconds(self, op: Operation) -> float:
        seconds = self._estimate(op)
        # Published timings of dequantised experts cover one model's shapes, and extrapolate badly. The kernel is the
        # same on every card, so unless it was probed, it is no slower here than on a lesser card.
        if isinstance(op, Moe) and self.gpu.dequantises(op.dtype) and self.source_of(op) in ("published", "borrowed"):
            return min([seconds, *(other._estimate(op) for other in self._lesser if other.gpu.dequantises(op.dtype))])
        return seconds

    @cached_property
    def _lesser(self) -> list["Calibration"]:
        return [] if self._profiles else [Calibration(gpu) for gpu in lesser_cards(self.gpu)]

    def _estimate(self, op: Operation) -> float:
        estimator = self._estimator(op)
        if estimator is None:
            return ideal_seconds(op, self.gpu)
        if isinstance(op, Collective) and estimator.source != "probed" and self.gpu.talks_through_host(op.gpus):
            op = through_host_memory(op)
        seconds = estimator.fit.surface.seconds(op, estimator.peaks)
        if op.flops and not self.has_datasheet:  # its peaks are the best that it ever did
            return max(seconds, ideal_seconds(op, self.gpu))
        most = self.gpu.bandwidth * (1 if estimator.source == "probed" else _MOST_OF_PIN_RATE)
        return max(seconds, max(op.cold_bytes, op.traffic - (self.gpu.l2_bytes or 0)) / most)

    def _estimator(self, op: Operation) -> _Estimator | None:
        key = type(op), op.dtype, isinstance(op, Collective) and self.gpu.joins_by_nvlink(op.gpus)
        if key not in self._estimators:
            kind = op.name, op.dtype
            if self.spec:
                self._estimators[key] = None
            elif isinstance(op, Collective):
                self._estimators[key] = self._for_collective(op)
            else:
                self._estimators[key] = self._measured(*kind) or self._borrowed(*kind)
        return self._estimators[key]

    def _for_collective(self, op: Collective) -> _Estimator:
        """A collective's estimator. The user's timings stand for their host, and others for any with that link."""
        donor, link = link_donor(self.gpu, op.gpus), self.gpu.bandwidth_among(op.gpus)
        own = [*self.evidence[: len(self._profiles)], *([donor] if donor in self.evidence else [])]
        alike = [evidence for evidence in own if evidence.gpu.bandwidth_among(op.gpus) == link]
        # A ring's all-gather or all-to-all moves its bytes as each half of an all-reduce does.
        for evidence, name in product((*alike, donor), (op.name, "all_reduce")):
            if fit := next(filter(None, (evidence.fit(name, dtype) for dtype in equivalents(name, op.dtype))), None):
                if evidence in alike and name == op.name:
                    return _Estimator(fit, self.gpu, fit.source, self._origin(evidence, fit))
                return _Estimator(fit, self.gpu, "borrowed", f"borrowed from {evidence.gpu.name}")
        raise AssertionError("every shipped profile times an all-reduce")

    def _origin(self, evidence: Evidence, fit: FittedSurface) -> str:
        rank = self.evidence.index(evidence)
        fallback = "an earlier probe" if rank < len(self._profiles) else "the shipped profile"
        return f"taken from {fallback}" if rank else fit.source

    def _measured(self, name: str, dtype: Dtype) -> _Estimator | None:
        for evidence in self.evidence:
            for equivalent in equivalents(name, dtype):
                if fit := evidence.fit(name, equivalent):
                    return _Estimator(fit, self._as_installed(evidence.gpu), fit.source, self._origin(evidence, fit))
        return None

    def _as_installed(self, measured: Gpu) -> Gpu:
        installed = replace(measured, ecc=self.gpu.ecc, pcie_generation=self.gpu.pcie_generation)
        return with_ecc(installed, measured)

    def _borrowed(self, name: str, dtype: Dtype) -> _Estimator | None:
        for evidence, other_name, other_dtype in stand_ins(name, dtype, self.gpu, self.evidence):
            if fit := evidence.fit(other_name, other_dtype):
                own = evidence in self.evidence
                lender = [] if own else [evidence.gpu.name]
                if other_name != name or other_dtype not in equivalents(name, dtype):
                    lender += [other_dtype, other_name.replace("_", " ")]
                peaks = with_ecc(self.gpu, evidence.gpu) if own else comparable_peaks(self.gpu, self.evidence, evidence)
                return _Estimator(fit, peaks, "borrowed", f"borrowed from {' '.join(lender)}")
        return None


def can_plan(gpu: Gpu) -> bool:
    """Whether the card's memory size, bandwidth and 16-bit peak are known. Outside the catalog, they may not be."""
    return bool(gpu.bandwidth and "bf16" in gpu.peaks and gpu.memory_bytes)


def least_sure(*sources: Provenance) -> Provenance:
    """The least reliable of the sources, which is that of any figure derived from them all."""
    return max(sources, key=["spec", "probed", "published", "borrowed"].index)
