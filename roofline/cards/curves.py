"""How a card's rate changes along one dimension of an operation."""

from collections.abc import Sequence
from math import log
from statistics import mode

import msgspec
from msgspec.structs import asdict

from ..calibration import Provenance
from ..calibration.coordinates import is_ragged
from ..calibration.evidence import Evidence
from ..calibration.providers import Rows, grouped
from ..operations import Gemm, Operation
from .card import Card

_EACH_MISSING_POINT = 0.2  # a shape timed at five more points is worth being e times further from the one asked for


class Curve(msgspec.Struct, frozen=True):
    seconds: dict[Operation, float]
    source: Provenance
    provider: str  # of most of the timings
    other_shape: dict[str, int]  # the sizes that are not those asked for


def curve(card: Card, wanted: Sequence[Operation]) -> Curve | None:
    """The timings that plans rest on, along the fields in which `wanted` differ, at the nearest shape that was timed.

    A card with no such timings gives its borrowed estimate of `wanted` itself.
    """
    first, last = asdict(wanted[0]), asdict(wanted[-1])
    fixed = {name: size for name, size in first.items() if size == last[name] and name != "dtype"}
    for rank, evidence in enumerate(card.evidence):
        if rows := _nearest_series(evidence, wanted, fixed):
            source, provider = mode((row.source, row.impl) for row in rows)
            seconds = {row.op: row.seconds for row in rows}
            other = {name: size for name in fixed if (size := getattr(rows[0].op, name)) != fixed[name]}
            return Curve(seconds, "borrowed" if rank and source == "probed" else source, provider, other)
    math_dtype = wanted[0].dtype if isinstance(wanted[0], Gemm) else "bf16"
    if card.calibration and card.gpu.compute_capability and card.gpu.is_native(math_dtype):
        return Curve({op: card.calibration.seconds(op) for op in wanted}, "borrowed", "", {})
    return None


def _nearest_series(evidence: Evidence, wanted: Sequence[Operation], fixed: dict[str, int | None]) -> Rows:
    # Engines pad ragged sizes, and on a logarithmic axis 257 would sit on top of 256.
    rows = [row for row in evidence.counted(wanted[0].name, wanted[0].dtype) if not is_ragged(row.op)]

    def distance(series: Rows) -> float:
        shape = sum(abs(log((getattr(series[0].op, name) or 1) / (size or 1))) for name, size in fixed.items())
        return shape + _EACH_MISSING_POINT * max(0, len(wanted) - len(series))

    shapes = grouped(rows, lambda row: tuple(getattr(row.op, name) for name in fixed)).values()
    return min([series for series in shapes if series[1:]] or shapes, key=distance, default=[])
