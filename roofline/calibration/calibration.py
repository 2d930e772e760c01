"""A card, and the time that any operation takes on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.errors import InputError
from ...catalog.gpus import Gpu
from ..datasheet import hardware_of, ideal_seconds, ideal_times
from ..operations import Gemm, Operation, beats_the_pins
from ..profile import Profile
from ..store import shipped_ids
from .borrowing import equivalents, shipped_evidence, stand_ins
from .evidence import Evidence, Fit

Provenance = Literal["probed", "published", "borrowed", "spec"]

_REMEMBERED_OPERATIONS = 2**16


@dataclass(frozen=True)
class _Basis:
    """What prices one operation and dtype."""

    fit: Fit
    evidence: Evidence
    peaks: Gpu  # to evaluate the surface with
    source: Provenance
    origin: str


class Calibration:
    """Each operation and dtype comes from the first of `profiles` that timed it, else from the card's shipped
    profile, else it is borrowed. Under `spec`, every operation runs at the datasheet's peaks."""

    def __init__(
        self,
        gpu: Gpu,
        profiles: Sequence[Profile] = (),
        *,
        spec: bool = False,
        label: str = "",
        warnings: Sequence[str] = (),
    ) -> None:
        if not (gpu.bandwidth and "bf16" in gpu.peaks and gpu.memory_bytes):
            raise InputError(
                f"{gpu.name} is not in the catalog, and its profile lacks its memory size, bandwidth or 16-bit matmul "
                "rate. Probe it without --only."
            )
        self.gpu = gpu
        self.spec = spec
        self.warnings = [] if spec else list(warnings)
        self._label = label
        self._profiles = profiles
        self._own = [Evidence(profile) for profile in profiles]
        if gpu.id in shipped_ids():
            self._own.append(shipped_evidence(gpu.id))
        self._bases: dict[tuple[type, Dtype], _Basis | None] = {}
        self.seconds = lru_cache(_REMEMBERED_OPERATIONS)(self._seconds)

    @classmethod
    def from_profile(cls, profile: Profile, spec: bool = False) -> "Calibration":
        return cls(hardware_of(profile), [profile], spec=spec, label="the given profile", warnings=profile.warnings)

    def datasheet(self) -> "Calibration":
        """The same card at its peaks."""
        return self if self.spec else Calibration(self.gpu, self._profiles, spec=True)

    @property
    def profile(self) -> Profile | None:
        """The profile that is asked first, unless everything is borrowed."""
        return self._own[0].profile if self._own else None

    @property
    def source(self) -> Provenance:
        if self.spec:
            return "spec"
        if self.profile is None:
            return "borrowed"
        return "probed" if any(row.source == "probed" for row in self.profile.measurements) else "published"

    @property
    def description(self) -> str:
        """Where the figures come from, as a phrase."""
        if self.spec:
            listed = self.profile is None or self.profile.device.gpu_id
            return "datasheet peaks" if listed else "its own best measured rates as peaks"
        if self.profile is None:
            return f"efficiency {self.origin_of(Gemm('bf16', 1, 1, 1))}"
        if not self._profiles:
            return (
                f"shipped profile, {'probed on another such card' if self.source == 'probed' else 'published timings'}"
            )
        made = "probed" if self.source == "probed" else "built from published timings"
        on_cpu = " on a CPU" if self.profile.device.kind == "cpu" else ""
        return f"{self._label}, {made}{on_cpu} on {self.profile.created:%Y-%m-%d}"

    def source_of(self, op: Operation) -> Provenance:
        basis = self._basis(op)
        return basis.source if basis else "spec"

    def origin_of(self, op: Operation) -> str:
        """`source_of` in full, such as `borrowed from H100 SXM`."""
        basis = self._basis(op)
        return basis.origin if basis else "datasheet"

    def includes_cast(self, op: Gemm) -> bool:
        """Whether `seconds(op)` already pays for quantising the activations."""
        basis = self._basis(op)
        return basis is not None and basis.fit.includes_cast

    def watts(self, op: Operation) -> float | None:
        """The power drawn by the most similar operation whose power was measured on this kind of card."""
        metered = next((evidence.watts for evidence in self._own if evidence.watts), None)
        if self.spec or not metered:
            return None
        return metered[min(metered, key=lambda other: self._unlikeness(op, other))]

    def _unlikeness(self, op: Operation, other: Operation) -> float:
        """Power follows how busy the pins and the tensor cores are."""

        def busy(op: Operation) -> list[float]:
            return [time / self.seconds(op) for time in ideal_times(op, self.gpu)]

        return sum(abs(a - b) for a, b in zip(busy(op), busy(other), strict=True))

    def _seconds(self, op: Operation) -> float:
        basis = self._basis(op)
        if basis is None:
            return ideal_seconds(op, self.gpu)
        seconds = basis.fit.surface.seconds(op, basis.peaks)
        return op.traffic / self.gpu.bandwidth if beats_the_pins(op, seconds, self.gpu.bandwidth) else seconds

    def _basis(self, op: Operation) -> _Basis | None:
        key = type(op), op.dtype
        if key not in self._bases:
            self._bases[key] = None if self.spec else self._measured(*_kind(op)) or self._borrowed(*_kind(op))
        return self._bases[key]

    def _measured(self, name: str, dtype: Dtype) -> _Basis | None:
        for evidence in self._own:
            for equivalent in equivalents(name, dtype):
                if fit := evidence.fit(name, equivalent):
                    where = "" if evidence is self._own[0] else " (an earlier or the shipped profile)"
                    return _Basis(fit, evidence, evidence.gpu, fit.source, fit.source + where)
        return None

    def _borrowed(self, name: str, dtype: Dtype) -> _Basis | None:
        for evidence, other_name, other_dtype in stand_ins(name, dtype, self.gpu, self._own):
            if fit := evidence.fit(other_name, other_dtype):
                own = evidence in self._own
                kernel = [other_dtype] * (other_dtype not in equivalents(name, dtype)) + [other_name] * (
                    other_name != name
                )
                lender = " ".join(([] if own else [evidence.gpu.name]) + kernel)
                peaks = self.gpu if own or (name == "gemm" and dtype == "bf16") else self._as_efficient_as(evidence)
                return _Basis(fit, evidence, peaks, "borrowed", f"borrowed from {lender}")
        return None

    def _as_efficient_as(self, donor: Evidence) -> Gpu:
        """Peaks that carry over how this card compares with the donor on BF16 matmuls: a power limit that holds
        those back holds back the borrowed kernel too."""
        basis, theirs = self._basis(Gemm("bf16", 1, 1, 1)), donor.fit("gemm", "bf16")
        if not (basis and theirs):
            return self.gpu
        ours = basis.fit.surface.law
        memory = theirs.surface.law.memory_stretch / ours.memory_stretch
        compute = theirs.surface.law.compute_stretch / ours.compute_stretch
        peaks = {unit: rate * compute for unit, rate in self.gpu.peaks.items()}
        return replace(self.gpu, bandwidth=self.gpu.bandwidth * memory, peaks=peaks)


def _kind(op: Operation) -> tuple[str, Dtype]:
    return op.name, op.dtype
