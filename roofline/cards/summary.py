"""A card's headline figures: what it achieves on large operations, beside its datasheet."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from statistics import linear_regression
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from ...catalog.dtypes import Dtype
from ...catalog.files import GIB
from ...catalog.gpus import Gpu
from .. import operations as ops
from ..calibration import Calibration, Provenance
from ..calibration.evidence import Evidence
from ..calibration.providers import Rows, best_of
from ..operations import Gemm, Operation
from ..profiles.datasheet import datasheet_of, ideal_seconds, ideal_times
from ..profiles.profile import FAILURES, Measurement, Profile

Unit = Literal["B/s", "FLOP/s", "s"]

CURVE_ROWS = (1, 16, 64, 256, 257, 1024, 8192)
CURVE_WIDTH = 8192

_CURVE_DTYPES: tuple[Dtype, ...] = ("bf16", "fp8", "int4", "nvfp4")
_FEW_TOKENS = 64
_FEW_ROWS = 16  # a matmul this thin only streams its weights


class Figure(msgspec.Struct, frozen=True, kw_only=True):
    key: str  # the same for every card: "read", "matmul.fp8", "decode_attention.bf16", "all_reduce.8" ...
    label: str
    unit: Unit
    datasheet: float | None
    measured: float
    source: Provenance
    provider: str  # or, if borrowed, from where
    burst: float | None = None  # where `measured` is a slower, sustained rate
    derated: bool = False  # only bursts were timed, so the sustained rate is inferred
    adjusted: bool = False  # it is the rate that plans use at one standard shape, and no timing itself

    @property
    def efficiency(self) -> float | None:
        return self.measured / self.datasheet if self.datasheet else None


class _Headline(msgspec.Struct, frozen=True):
    key: str
    label: str
    unit: Unit
    typical: Operation  # gives the kind and dtype, and is what a borrowed figure is computed on
    accepts: Callable[[Operation], bool] = lambda op: True
    span: float = 8  # the rows that count are within this factor of the largest
    essential: bool = False  # borrowed, where it was not measured

    def is_of(self, op: Operation) -> bool:
        """Whether a timing of `op` could make up this figure."""
        any_dtype = f".{self.typical.dtype}" not in self.key
        return op.name == self.typical.name and (any_dtype or op.dtype == self.typical.dtype) and self.accepts(op)

    def work(self, op: Operation) -> float:
        """The bytes or FLOPs of `op`. For a collective, it is the bytes on each link."""
        if isinstance(op, ops.Collective):
            return op.link_bytes
        return op.flops if self.unit == "FLOP/s" else op.traffic

    def value(self, op: Operation, seconds: float) -> float:
        return seconds if self.unit == "s" else self.work(op) / seconds

    def ceiling(self, gpu: Gpu | None) -> float | None:
        if gpu is None or isinstance(self.typical, ops.Launch | ops.L2Read):
            return None
        memory, compute = ideal_times(self.typical, gpu)
        return self.value(self.typical, compute if self.unit == "FLOP/s" else memory)

    def figure(self, gpu: Gpu | None, measured: float, source: Provenance, provider: str) -> Figure:
        """This headline with a value, beside the ceiling from `gpu`'s datasheet if there is one."""
        return Figure(
            key=self.key,
            label=self.label,
            unit=self.unit,
            datasheet=self.ceiling(gpu),
            measured=measured,
            source=source,
            provider=provider,
        )


class Recipe(NamedTuple):
    """The shapes that make up a headline figure, so that two profiles can be compared on the very same ones."""

    headline: _Headline
    rows: Rows

    def as_timed(self, rows: Rows) -> Figure | None:
        """The figure over one kernel's `rows`, with bursts left as they were and not turned into sustained rates."""
        if isinstance(self.headline.typical, ops.L2Read):
            return _from_slope(self.headline, rows)
        middle = _median(self.headline, rows)
        return self.headline.figure(None, self.headline.value(middle.op, middle.seconds), middle.source, middle.impl)


def recipes(profile: Profile) -> list[Recipe]:
    evidence = Evidence(profile)
    return [Recipe(each, rows) for each in _headlines_of(profile) if (rows := _largest(each, evidence))]


def summarize(profile: Profile) -> list[Figure]:
    """The figures that a profile measured. Each is the median over the largest shapes, by their fastest kernels."""
    evidence = Evidence(profile)
    return [figure for headline in _headlines_of(profile) if (figure := _measured(headline, evidence))]


def why_probe_failed(profile: Profile) -> str | None:
    """The reason that a probe failed, if it timed nothing that it tried, or failures cost it a headline figure."""
    if not profile.measurements and any(skip.cause != "unsupported" for skip in profile.skips):
        return "no case could be timed"
    failed = [skip.op for skip in profile.skips if skip.cause in (*FAILURES, "wrong result")]
    measured = {figure.key for figure in summarize(profile)}
    lost = [each.label for each in _headlines() if each.key not in measured and any(map(each.is_of, failed))]
    return f"failures left it with no figure for {'; '.join(lost)}" if lost else None


def card_figures(calibration: Calibration) -> list[Figure]:
    """The figures from all of a card's profiles, with the essential ones borrowed where none has them."""
    figures = []
    for headline in _headlines():
        found = next(filter(None, (_measured(headline, evidence) for evidence in calibration.evidence)), None)
        if found or (headline.essential and _applies(headline, calibration)):
            figures.append(found or _inferred(headline, calibration))
    return figures


def as_planned(figure: Figure, calibration: Calibration) -> Figure:
    """The rate that plans use, on one shape for every card. Profiles differ in their largest shapes and kernels."""
    headline = next(each for each in _headlines() if each.key == figure.key)
    op, profile = headline.typical, calibration.profile
    if not (op.flops or isinstance(op, ops.AllReduce)) or (profile and profile.device.kind == "cpu"):
        return figure
    label = f"{figure.label}, as planned"
    if (source := calibration.source_of(op)) == "borrowed":
        return replace(_inferred(headline, calibration), label=label, adjusted=True)
    measured, provider = headline.value(op, calibration.seconds(op)), calibration.provider_of(op)
    burst = (
        figure.burst
        if (figure.burst or 0) > measured and (provider, source) == (figure.provider, figure.source)
        else None
    )
    if source == "probed" and calibration.origin_of(op) != source:
        source, provider = "borrowed", f"{provider}, from another profile of this card"
    return replace(figure, label=label, measured=measured, burst=burst, source=source, provider=provider, adjusted=True)


def efficiency_curves(calibration: Calibration) -> list[dict[str, Any]]:
    """The matmul efficiency that plans use for square weights of each dtype, by the number of rows."""
    curves = []
    for dtype in filter(calibration.gpu.is_native, _CURVE_DTYPES):
        ops = [Gemm(dtype, m, CURVE_WIDTH, CURVE_WIDTH) for m in CURVE_ROWS]
        efficiency = {op.m: ideal_seconds(op, calibration.gpu) / calibration.seconds(op) for op in ops}
        curves.append({"dtype": dtype, "source": calibration.source_of(ops[0]), "efficiency": efficiency})
    return curves


def _headlines_of(profile: Profile) -> list[_Headline]:
    kinds = {type(row.op) for row in profile.measurements}
    return [headline for headline in _headlines() if type(headline.typical) in kinds]


@cache
def _headlines() -> list[_Headline]:
    return list(_every_headline())


@cache
def _dtypes_of(headline: _Headline) -> list[Dtype]:
    return [dtype for dtype in get_args(Dtype) if headline.is_of(replace(headline.typical, dtype=dtype))]


def _every_headline() -> Iterator[_Headline]:
    for kind, label in ((ops.Read, "read"), (ops.Write, "write"), (ops.Copy, "copy (in + out)"), (ops.Triad, "triad")):
        stream = kind("fp32", 4 * GIB)
        yield _Headline(stream.name, f"Memory {label}", "B/s", stream, span=1.5, essential=kind is ops.Read)
    yield _Headline("l2_read", "L2 read", "B/s", ops.L2Read("fp32", 1), span=math.inf)
    yield _Headline("host_to_device", "Host to device", "B/s", ops.HostToDevice("fp32", GIB), span=1.5)
    yield _Headline("device_to_host", "Device to host", "B/s", ops.DeviceToHost("fp32", GIB), span=1.5)
    for dtype in get_args(Dtype):
        essential = dtype in ("bf16", "fp8", "int4", "nvfp4")
        square = Gemm(dtype, 8192, 8192, 8192)
        yield _Headline(f"matmul.{dtype}", f"Matmul {dtype}", "FLOP/s", square, _has_many_rows, 16, essential)
    for dtype in get_args(Dtype):
        thin, label = Gemm(dtype, _FEW_ROWS, 28672, 8192), f"Matmul {dtype}, M ≤ {_FEW_ROWS}"
        yield _Headline(f"thin_matmul.{dtype}", label, "B/s", thin, _has_few_rows, 4, dtype in ("bf16", "int4"))
    for dtype in get_args(Dtype):
        decode, label = ops.DecodeAttention(dtype, 64, 8192, 32, 8, 128), f"Decode attention {dtype}"
        yield _Headline(f"{decode.name}.{dtype}", label, "B/s", decode, span=4, essential=dtype == "bf16")
        latent = ops.MlaDecode(dtype, 64, 8192, 16, 512, 64)
        yield _Headline(f"{latent.name}.{dtype}", f"MLA decode {dtype}", "B/s", latent)
    prefill = ops.PrefillAttention("bf16", 1, 8192, 32, 8, 128)
    yield _Headline(prefill.name, "Prefill attention", "FLOP/s", prefill, span=16, essential=True)
    state, scan = ops.GatedDeltaDecode("bf16", 128, 1, 16, 32, 128), ops.GatedDeltaPrefill("bf16", 1, 8192, 16, 32, 128)
    yield _Headline(state.name, "Gated delta decode", "B/s", state, span=4)
    yield _Headline(scan.name, "Gated delta prefill", "FLOP/s", scan, span=4)
    for dtype in get_args(Dtype):
        moe = ops.Moe(dtype, 64, 4096, 1536, 128, 8)
        yield _Headline(f"moe.{dtype}", f"MoE {dtype}, M ≤ 64", "B/s", moe, _has_few_tokens, span=4)
    yield _Headline("peer_copy", "Card to card", "B/s", ops.PeerCopy("bf16", GIB, 0, 1), span=1.5)
    collectives: tuple[type[ops.AllReduce | ops.AllGather | ops.AllToAll], ...]
    collectives = ops.AllReduce, ops.AllGather, ops.AllToAll
    for collective, gpus in product(collectives, (*range(2, 9), 16, 32, 64)):
        joint = collective("bf16", GIB, gpus)
        label = f"{joint.name.replace('_', '-').capitalize()}, {gpus} GPUs"
        yield _Headline(f"{joint.name}.{gpus}", label, "B/s", joint, _same("gpus", joint), 2)
    in_graph, eager = ops.Launch("bf16"), ops.Launch("bf16", "eager")
    for launch, label in ((in_graph, "Launch in a graph"), (eager, "Launch from Python")):
        yield _Headline(f"launch.{launch.mode}", label, "s", launch, _same("mode", launch))


def _has_many_rows(op: Operation) -> bool:
    return isinstance(op, Gemm) and op.m > _FEW_ROWS


def _has_few_rows(op: Operation) -> bool:
    return isinstance(op, Gemm) and op.m <= _FEW_ROWS


def _has_few_tokens(op: Operation) -> bool:
    return isinstance(op, ops.Moe) and op.tokens <= _FEW_TOKENS


def _same(field: str, typical: Operation) -> Callable[[Operation], bool]:
    return lambda op: bool(getattr(op, field) == getattr(typical, field))


def _measured(headline: _Headline, evidence: Evidence) -> Figure | None:
    rows = _largest(headline, evidence)
    if not rows:
        return None
    if isinstance(headline.typical, ops.L2Read):
        return _from_slope(headline, best_of(rows))
    power_limited = headline.unit == "FLOP/s"
    held = [row for row in rows if row.timing == "sustained"]
    bursts = [row for row in rows if row.timing != "sustained"]
    middle = _median(headline, (held or list(map(evidence.sustained, bursts))) if power_limited else rows)
    fastest = _median(headline, bursts or held)
    measured, burst = (headline.value(row.op, row.seconds) for row in (middle, fastest))
    figure = headline.figure(datasheet_of(evidence.profile.device), measured, middle.source, middle.impl)
    return replace(figure, burst=burst, derated=not held) if power_limited and burst > measured else figure


def _from_slope(headline: _Headline, rows: Rows) -> Figure | None:
    """The L2 bandwidth, from the slope of time over size, which leaves out the launch that dominates a short read."""
    sizes = [row.op.traffic for row in rows]
    if len(set(sizes)) < 2 or (slope := linear_regression(sizes, [row.seconds for row in rows]).slope) <= 0:
        return None
    return headline.figure(None, 1 / slope, rows[0].source, rows[0].impl)


def _largest(headline: _Headline, evidence: Evidence) -> Rows:
    name = headline.typical.name
    rows = [row for dtype in _dtypes_of(headline) for row in evidence.cold(name, dtype) if headline.accepts(row.op)]
    rows = [row for row in rows if row.source == "probed"] or rows
    work = [headline.work(row.op) for row in rows]
    least = max(work, default=0) / headline.span
    return [row for row, own in zip(rows, work, strict=True) if own >= least]


def _median(headline: _Headline, rows: Rows) -> Measurement:
    ranked = sorted(best_of(rows), key=lambda row: headline.value(row.op, row.seconds))
    return ranked[len(ranked) // 2]


def _applies(headline: _Headline, calibration: Calibration) -> bool:
    on_cpu = calibration.profile is not None and calibration.profile.device.kind == "cpu"
    return not on_cpu and calibration.gpu.is_native(headline.typical.dtype if headline.typical.flops else "bf16")


def _inferred(headline: _Headline, calibration: Calibration) -> Figure:
    op = headline.typical
    gpu = calibration.gpu if calibration.has_datasheet else None
    lender = calibration.origin_of(op).removeprefix("borrowed ") if calibration.source_of(op) == "borrowed" else ""
    return headline.figure(gpu, headline.value(op, calibration.seconds(op)), "borrowed", lender)
