"""Which of a profile's timings count: cold, usable by an engine, sustained, and from the fastest provider."""

from functools import cached_property
from statistics import mode

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import MATH_UNIT, Dtype, MathUnit
from ...catalog.providers import traits_of
from ..operations import DecodeAttention, Gemm, MlaDecode, is_cache_hit
from ..profiles.datasheet import hardware_of, ideal_times, pin_bandwidth
from ..profiles.profile import Measurement, Profile, Source
from .power_cap import sustained_rates
from .providers import Rows, best_of, by_provider, contenders, grouped, probed_first, without_slow_paths
from .surface import Surface

_LATENCY_BOUND = 0.25  # when bytes take less of the time than this, it matters little where they came from
_HEAD_START = 2.5e-6  # the constant lead over Humming, on an H100, of a W4A16 that overlapped the launch before it


class FittedSurface(msgspec.Struct, frozen=True):
    surface: Surface
    source: Source
    provider: str  # of most of its timings
    includes_cast: bool  # an engine's linear layer was timed whole, with the quantising of its input


class Evidence:
    """A profile's timings, sifted and fitted one operation and dtype at a time, on demand."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.gpu = hardware_of(profile)
        self._rows = grouped(filter(_engine_could_use, profile.measurements), lambda row: (row.op.name, row.op.dtype))
        self._fits: dict[tuple[str, Dtype], FittedSurface | None] = {}
        self._cold: dict[tuple[str, Dtype], list[Measurement]] = {}

    def fit(self, name: str, dtype: Dtype) -> FittedSurface | None:
        if (name, dtype) not in self._fits:
            rows = self.counted(name, dtype)
            self._fits[name, dtype] = self._fitted(rows) if rows else None
        return self._fits[name, dtype]

    def counted(self, name: str, dtype: Dtype) -> list[Measurement]:
        """The one timing that stands for each measured operation."""
        providers = [
            [self.sustained(self._without_head_start(row)) for row in best_of(probed_first(rows))]
            for rows in by_provider(self.cold(name, dtype))
        ]
        return without_slow_paths(best_of(contenders(providers, self.gpu)))

    def cold(self, name: str, dtype: Dtype) -> list[Measurement]:
        """Every timing whose operands came from memory."""
        if (name, dtype) not in self._cold:
            self._cold[name, dtype] = self._sifted(name, dtype)
        return self._cold[name, dtype]

    def _sifted(self, name: str, dtype: Dtype) -> list[Measurement]:
        rows = [row for own in by_provider(self._rows.get((name, dtype), ())) for row in self._without_cache_hits(own)]
        if rows and (name, dtype) == ("moe", "fp8"):  # a kernel for block scales serves a single scale too
            blocked = self.cold(name, "fp8-block")
            rows += [replace(row, op=replace(row.op, dtype=dtype), impl=f"{row.impl} block") for row in blocked]
        return rows

    @cached_property
    def watts(self) -> dict[Measurement, float]:
        """The power drawn during each timing that has it. NVML averages over a second, so only long runs count."""
        rows = self.profile.measurements
        held = (row for row in rows if row.timing == "sustained")
        sampled = {row: row.telemetry.power_w for row in held if row.telemetry and row.telemetry.power_w}
        return {row: row.joules / row.seconds for row in rows if row.joules} or sampled

    def _fitted(self, rows: Rows) -> FittedSurface:
        by_engines = sum(traits_of(row.impl).whole_layer for row in rows)
        usual = mode(row.impl for row in rows)
        includes_cast = 2 * by_engines > len(rows)
        return FittedSurface(Surface(rows, self.gpu), source_of_rows(rows), usual, includes_cast)

    def _without_cache_hits(self, rows: Rows) -> list[Measurement]:
        """One provider's timings, less its cache hits and any equally small ones that L2 may also have served."""
        pins = pin_bandwidth(self.profile.device) or float("inf")
        cold = [row for row in rows if not is_cache_hit(row.op, row.seconds, pins)]
        if len(cold) == len(rows):
            return cold
        hits = [row.op.traffic for row in rows if is_cache_hit(row.op, row.seconds, pins) and not row.timing]
        cached = max((traffic for traffic in hits if traffic <= (self.gpu.l2_bytes or 0)), default=0)
        if not cached:
            return cold
        return [row for row in cold if row.op.traffic > cached or not self._bound_by_bytes(row)]

    def _without_head_start(self, row: Measurement) -> Measurement:
        """The timing, corrected if method 1 let our W4A16 overlap the call before it, as it did from Hopper on."""
        is_ours = traits_of(row.impl).ours and (row.op.name, row.op.dtype, row.source) == ("gemm", "int4", "probed")
        overlapped = is_ours and row.method == 1 and (self.profile.device.compute_capability or (0, 0)) >= (9, 0)
        return replace(row, seconds=row.seconds + _HEAD_START) if overlapped else row

    def _bound_by_bytes(self, row: Measurement) -> bool:
        memory, compute = ideal_times(row.op, self.gpu)
        return memory > max(compute, _LATENCY_BOUND * row.seconds)

    def sustained(self, row: Measurement) -> Measurement:
        """The timing, slowed if it is a burst faster than the rate that the card holds under its power cap."""
        if row.timing == "sustained" or not isinstance(row.op, Gemm) or self.profile.device.kind == "cpu":
            return row
        rate = self._sustained_rates.get(MATH_UNIT[row.op.dtype])
        return replace(row, seconds=max(row.seconds, row.op.flops / rate)) if rate else row

    @cached_property
    def _sustained_rates(self) -> dict[MathUnit, float]:
        gemms = [row for name, dtype in self._rows if name == "gemm" for row in self.cold(name, dtype)]
        return sustained_rates(gemms, self.gpu)


def _engine_could_use(row: Measurement) -> bool:
    """Whether the kernel suits an engine, whose KV cache is paged."""
    return not (traits_of(row.impl).unpaged and isinstance(row.op, DecodeAttention | MlaDecode))


def source_of_rows(rows: Rows) -> Source:
    return "probed" if any(row.source == "probed" for row in rows) else "published"
