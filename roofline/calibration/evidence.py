"""Which of a profile's timings count: cold, usable by an engine, sustained, and from the fastest provider."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median

from msgspec.structs import replace

from ...catalog.dtypes import MATH_UNIT, Dtype, MathUnit
from ..datasheet import hardware_of, ideal_times, pin_bandwidth
from ..operations import Gemm, Operation, beats_the_pins
from ..profile import Measurement, Profile, Source
from .providers import Rows, best_of, contenders, engine_could_use, grouped, probed_first, provider, without_slow_paths
from .surface import Surface

# Large GEMMs on an H100 run this much faster in a burst than under its power cap. A profile with both has its own.
USUAL_BURST_GAIN = 1.12
_NARROW_SHARE = 0.94  # of peak that an H100 sustains at 8 bits, over the share that it sustains at 16
_LATENCY_BOUND = 0.25  # of the time goes on bytes, so it matters little where they came from
_ENGINES = ("vllm", "sglang", "trtllm", "tensorrt")


@dataclass(frozen=True)
class Fit:
    surface: Surface
    source: Source
    includes_cast: bool  # an engine's linear layer was timed whole, with the quantising of its input


class Evidence:
    """A profile's timings, sifted and fitted one operation and dtype at a time, on demand."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.gpu = hardware_of(profile)
        self._rows = grouped(filter(engine_could_use, profile.measurements), lambda row: (row.op.name, row.op.dtype))
        self._fits: dict[tuple[str, Dtype], Fit | None] = {}

    def fit(self, name: str, dtype: Dtype) -> Fit | None:
        if (name, dtype) not in self._fits:
            rows = self.counted(name, dtype)
            self._fits[name, dtype] = self._fitted(rows) if rows else None
        return self._fits[name, dtype]

    def counted(self, name: str, dtype: Dtype) -> list[Measurement]:
        """The one timing that stands for each measured operation."""
        by_provider = grouped(self.cold(name, dtype), provider).values()
        providers = [[self.sustained(row) for row in best_of(probed_first(rows))] for rows in by_provider]
        return without_slow_paths(best_of(contenders(providers, self.gpu)))

    def cold(self, name: str, dtype: Dtype) -> list[Measurement]:
        """Every timing whose operands came from memory."""
        providers = grouped(self._rows.get((name, dtype), ()), provider)
        rows = [row for own in providers.values() for row in self._without_cache_hits(own)]
        if rows and (name, dtype) == ("moe", "fp8"):  # a kernel for block scales serves a single scale too
            blocked = self.cold(name, "fp8-block")
            rows += [replace(row, op=replace(row.op, dtype=dtype), impl=f"{row.impl} block") for row in blocked]
        return rows

    @cached_property
    def watts(self) -> dict[Operation, float]:
        """Power by operation. NVML averages over a second, so only long runs count."""
        rows = self.profile.measurements
        held = (row for row in rows if row.timing == "sustained")
        sampled = {row.op: row.telemetry.power_w for row in held if row.telemetry and row.telemetry.power_w}
        return {row.op: row.joules / row.seconds for row in rows if row.joules} or sampled

    def _fitted(self, rows: Rows) -> Fit:
        by_engines = sum(provider(row).startswith(_ENGINES) for row in rows)
        return Fit(Surface(rows, self.gpu), source_of_rows(rows), includes_cast=2 * by_engines > len(rows))

    def _without_cache_hits(self, rows: Rows) -> list[Measurement]:
        """A provider that once beat the pins left its operands in L2, so its other small timings are suspect too."""
        pins = pin_bandwidth(self.profile.device) or float("inf")
        sound = [row for row in rows if not beats_the_pins(row.op, row.seconds, pins)]
        hits = [row.op.traffic for row in rows if beats_the_pins(row.op, row.seconds, pins) and not row.timing]
        cached = max((traffic for traffic in hits if traffic <= (self.gpu.l2_bytes or 0)), default=0)
        return [row for row in sound if row.op.traffic > cached or not self._bound_by_bytes(row)]

    def _bound_by_bytes(self, row: Measurement) -> bool:
        memory, compute = ideal_times(row.op, self.gpu)
        return memory > max(compute, _LATENCY_BOUND * row.seconds)

    def sustained(self, row: Measurement) -> Measurement:
        """A burst may run no faster than the rate that the card holds under its power cap."""
        if row.timing == "sustained" or not isinstance(row.op, Gemm) or self.profile.device.kind == "cpu":
            return row
        rate = self._sustained_rates.get(MATH_UNIT[row.op.dtype])
        return replace(row, seconds=max(row.seconds, row.op.flops / rate)) if rate else row

    @cached_property
    def _sustained_rates(self) -> dict[MathUnit, float]:
        """FLOP/s under the power cap: as measured, or else from the 16-bit rate, which every card has."""
        gemms = (row for name, dtype in self._rows if name == "gemm" for row in self.cold(name, dtype))
        by_unit = grouped((row for row in gemms if is_large_gemm(row.op)), lambda row: MATH_UNIT[row.op.dtype])
        held = {unit: [row for row in rows if row.timing == "sustained"] for unit, rows in by_unit.items()}
        rates = {unit: typical_rate(rows) for unit, rows in held.items() if rows}
        gain = burst_gain([row for rows in by_unit.values() for row in rows]) or USUAL_BURST_GAIN
        for unit in sorted(by_unit.keys() - rates.keys()):  # bf16 comes first
            rates[unit] = typical_rate(by_unit[unit]) / gain
            if unit in self.gpu.peaks and unit != "bf16" and "bf16" in rates:
                allowed = _NARROW_SHARE * self.gpu.peaks[unit] * rates["bf16"] / self.gpu.peaks["bf16"]
                rates[unit] = max(rates[unit], allowed)
        return rates


def source_of_rows(rows: Rows) -> Source:
    return "probed" if any(row.source == "probed" for row in rows) else "published"


def typical_rate(rows: Rows) -> float:
    """The median FLOP/s of the format that does best: a slow kernel says nothing about the power cap."""
    formats = grouped(best_of(rows), lambda row: row.op.dtype).values()
    return max(median(row.op.flops / row.seconds for row in own) for own in formats)


def burst_gain(rows: Rows) -> float | None:
    """How much faster a burst is, over the operations that one provider timed both ways."""
    bursts = {(row.op, row.impl): row.seconds for row in rows if row.timing == "burst"}
    held = [row for row in rows if row.timing == "sustained" and (row.op, row.impl) in bursts]
    return max(1.0, median(row.seconds / bursts[row.op, row.impl] for row in held)) if held else None


def is_large_gemm(op: Operation) -> bool:
    """Compute-bound on any card, with tiles enough for every SM."""
    return isinstance(op, Gemm) and op.m >= 1024 and min(op.n, op.k) >= 4096
