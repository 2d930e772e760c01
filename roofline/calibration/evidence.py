"""Which of a profile's timings count: cold, usable by an engine, sustained, and from the fastest provider."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import TypeVar

from msgspec.structs import replace

from ...catalog.dtypes import MATH_UNIT, Dtype, MathUnit
from ..datasheet import hardware_of, ideal_times, pin_bandwidth
from ..operations import DecodeAttention, Gemm, MlaDecode, Moe, Operation, beats_the_pins
from ..profile import Measurement, Profile, Source
from .coordinates import coordinates
from .surface import Surface

# Large GEMMs on an H100 run this much faster in a burst than under its power cap. A profile with both has its own.
USUAL_BURST_GAIN = 1.12
_OUTCLASSED = 1.15  # slower than a rival by more than interpolation could be wrong
_LATENCY_BOUND = 0.25  # of the time goes on bytes, so it matters little where they came from
_ENGINES = ("vllm", "sglang", "trtllm", "tensorrt")

Key = TypeVar("Key", bound=Hashable)
Rows = Sequence[Measurement]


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
        rows = self.cold(name, dtype)
        if (name, dtype) == ("moe", "fp8"):  # a kernel for block scales serves a single scale too
            rows += [replace(row, op=replace(row.op, dtype=dtype)) for row in self.cold(name, "fp8-block")]
        providers = [[self._sustained(row) for row in best_of(own)] for own in grouped(rows, _provider).values()]
        return _padded_where_faster(best_of(self._contenders(providers)))

    def cold(self, name: str, dtype: Dtype) -> list[Measurement]:
        providers = grouped(self._rows.get((name, dtype), ()), _provider)
        return [row for rows in providers.values() for row in self._without_cache_hits(rows)]

    @cached_property
    def watts(self) -> dict[Operation, float]:
        """Power by operation. NVML averages over a second, so only long runs count."""
        rows = self.profile.measurements
        held = (row for row in rows if row.timing == "sustained")
        sampled = {row.op: row.telemetry.power_w for row in held if row.telemetry and row.telemetry.power_w}
        return {row.op: row.joules / row.seconds for row in rows if row.joules} or sampled

    def _fitted(self, rows: Rows) -> Fit:
        source: Source = "probed" if any(row.source == "probed" for row in rows) else "published"
        by_engines = sum(_provider(row).startswith(_ENGINES) for row in rows)
        return Fit(self._surface(rows), source, includes_cast=2 * by_engines > len(rows))

    def _surface(self, rows: Rows) -> Surface:
        return Surface({row.op: row.seconds for row in rows}, self.gpu)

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

    def _sustained(self, row: Measurement) -> Measurement:
        """A burst may run no faster than the rate that the card holds under its power cap."""
        if row.timing == "sustained" or not isinstance(row.op, Gemm) or self.profile.device.kind == "cpu":
            return row
        rate = self._sustained_rates.get(MATH_UNIT[row.op.dtype])
        return replace(row, seconds=max(row.seconds, row.op.flops / rate)) if rate else row

    @cached_property
    def _sustained_rates(self) -> dict[MathUnit, float]:
        gemms = [row for (name, _), rows in self._rows.items() if name == "gemm" for row in rows]
        large = [row for row in gemms if _is_large(row.op) and self.gpu.is_native(row.op.dtype)]
        gain = burst_gain(large) or USUAL_BURST_GAIN
        rates = {}
        for unit, rows in grouped(large, lambda row: MATH_UNIT[row.op.dtype]).items():
            held = [row for row in rows if row.timing == "sustained"]
            rates[unit] = typical_rate(held) if held else typical_rate(rows) / gain
        return rates

    def _contenders(self, providers: list[list[Measurement]]) -> Iterable[Measurement]:
        """Leave out a provider where it is outclassed, lest it stand for the shapes that only it has run."""
        if len(providers) < 2:
            return providers[0] if providers else []
        surfaces = [self._surface(rows) for rows in providers]
        kept = []
        for rows, own in zip(providers, surfaces, strict=True):
            rivals = [surface for surface in surfaces if surface is not own]
            for alike in grouped(rows, lambda row: round(coordinates(row.op)[1])).values():
                lags = [self._lag(row, rivals) for row in alike]
                outclassed = median(lags) > _OUTCLASSED
                kept += [row for row, lag in zip(alike, lags, strict=True) if lag <= 1 or not outclassed]
        return kept

    def _lag(self, row: Measurement, rivals: list[Surface]) -> float:
        estimates = [rival.seconds(row.op, self.gpu) for rival in rivals if rival.covers(row.op)]
        return row.seconds / min(estimates, default=row.seconds)


def engine_could_use(row: Measurement) -> bool:
    """Engines keep their caches in pages."""
    contiguous = any(word in _provider(row) for word in ("unpaged", "contiguous"))
    return not (contiguous and isinstance(row.op, DecodeAttention | MlaDecode))


def best_of(rows: Iterable[Measurement]) -> list[Measurement]:
    """For each operation the fastest timing, where any sustained one outranks the rest."""
    same_op = grouped(rows, lambda row: row.op).values()
    return [min(rivals, key=lambda row: (row.timing != "sustained", row.seconds)) for rivals in same_op]


def typical_rate(rows: Rows) -> float:
    """The median FLOP/s over operations, each by its fastest provider."""
    return median(row.op.flops / row.seconds for row in best_of(rows))


def burst_gain(rows: Rows) -> float | None:
    """How much faster a burst is, over the operations that one provider timed both ways."""
    bursts = {(row.op, row.impl): row.seconds for row in rows if row.timing == "burst"}
    held = [row for row in rows if row.timing == "sustained" and (row.op, row.impl) in bursts]
    return max(1.0, median(row.seconds / bursts[row.op, row.impl] for row in held)) if held else None


def grouped(rows: Iterable[Measurement], key: Callable[[Measurement], Key]) -> dict[Key, list[Measurement]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _provider(row: Measurement) -> str:
    return row.impl.casefold()


def _is_large(op: Operation) -> bool:
    """Compute-bound on any card, with tiles enough for every SM."""
    return isinstance(op, Gemm) and op.m >= 1024 and min(op.n, op.k) >= 4096


def _padded_where_faster(rows: list[Measurement]) -> list[Measurement]:
    """An engine pads a batch that falls on a slow path, so no batch costs more than a larger one by a wide margin."""
    if not rows or not isinstance(rows[0].op, Gemm | Moe):
        return rows
    padded = []
    for curve in grouped(rows, lambda row: coordinates(row.op)[0]).values():
        larger = float("inf")
        for row in sorted(curve, key=lambda row: -row.op.flops):
            padded.append(replace(row, seconds=larger) if row.seconds > _OUTCLASSED * larger else row)
            larger = padded[-1].seconds
    return padded
