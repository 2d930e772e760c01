"""Choosing among the kernels that ran an operation: the fastest of those that an engine would run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import median
from typing import TypeVar

from msgspec.structs import replace

from ...catalog.gpus import Gpu
from ...catalog.providers import traits_of
from ..operations import AllReduce, Gemm, Moe
from ..profiles.profile import Measurement
from .coordinates import coordinates, is_ragged
from .surface import Surface

_OUTCLASSED = 1.15  # slower than a rival by more than interpolation could be wrong
_USUALLY_SLOWER = 1.02  # the same margin for a median over shapes

Key = TypeVar("Key", bound=Hashable)
Rows = Sequence[Measurement]


def grouped(rows: Iterable[Measurement], key: Callable[[Measurement], Key]) -> dict[Key, list[Measurement]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def by_provider(rows: Iterable[Measurement]) -> Iterable[Rows]:
    return grouped(rows, lambda row: row.impl.casefold()).values()


def best_of(rows: Iterable[Measurement]) -> list[Measurement]:
    """The fastest timing of each operation, where any sustained one outranks the rest."""
    same_op = grouped(rows, lambda row: row.op).values()
    return [min(rivals, key=lambda row: (row.timing != "sustained", row.seconds)) for rivals in same_op]


def probed_first(rows: Rows) -> list[Measurement]:
    """One kernel's timings, less the published ones that were also probed on this card."""
    probed = {(row.op, row.timing) for row in rows if row.source == "probed"}
    return [row for row in rows if row.source == "probed" or (row.op, row.timing) not in probed]


def contenders(providers: Sequence[Rows], gpu: Gpu) -> list[Measurement]:
    """The timings that compete to stand for their shapes, whichever grid of shapes each provider was timed on."""
    if len(providers) < 2:
        return [row for rows in providers for row in rows]
    first_choice = [rows for rows in providers if not _is_fallback(rows)]
    if 0 < len(first_choice) < len(providers):
        leads = contenders(first_choice, gpu)
        cover = Surface(best_of(leads), gpu)
        fallbacks = contenders([rows for rows in providers if _is_fallback(rows)], gpu)
        return leads + [row for row in fallbacks if not cover.covers(row.op)]
    surfaces = [Surface(rows, gpu) for rows in providers]
    return [
        row
        for rows, own in zip(providers, surfaces, strict=True)
        for row in _not_outclassed(rows, [surface for surface in surfaces if surface is not own], gpu)
    ]


def without_slow_paths(rows: list[Measurement]) -> list[Measurement]:
    """The timings, less sizes that are slower than a larger one. Engines pad their way round such sizes."""
    if not rows or not isinstance(rows[0].op, Gemm | Moe | AllReduce):
        return rows
    kept, over_larger = [], {}
    for curve in grouped(rows, lambda row: coordinates(row.op)[0]).values():
        *others, smallest = sorted(curve, key=_load, reverse=True)
        larger = float("inf")
        for row in others:
            over_larger[row] = row.seconds / larger
            larger = min(larger, row.seconds)
        # The smallest size anchors the curve, so it is padded rather than dropped.
        kept.append(replace(smallest, seconds=larger) if smallest.seconds > _OUTCLASSED * larger else smallest)
    for alike in grouped(over_larger, _load).values():
        if not (is_ragged(alike[0].op) and median(over_larger[row] for row in alike) > _USUALLY_SLOWER):
            kept += [row for row in alike if over_larger[row] <= _OUTCLASSED]
    return kept


def _load(row: Measurement) -> float:
    return coordinates(row.op)[1]


def _is_fallback(rows: Rows) -> bool:
    """Whether a provider counts only where no other ran: engines do not ship it, or its timing method is unknown."""
    traits = traits_of(rows[0].impl)
    probed_ours = traits.ours and any(row.source == "probed" for row in rows)
    return probed_ours or traits.niche or not any(row.timing for row in rows)


def _not_outclassed(rows: Rows, rivals: list[Surface], gpu: Gpu) -> Iterator[Measurement]:
    """One provider's timings. At a load where it usually lags its rivals, only the shapes where it leads are kept."""

    def lag(row: Measurement) -> float:
        estimates = [rival.seconds(row.op, gpu) for rival in rivals if rival.covers(row.op)]
        return row.seconds / min(estimates, default=row.seconds)

    for alike in grouped(rows, lambda row: round(_load(row))).values():
        lags = [lag(row) for row in alike]
        outclassed = median(lags) > _OUTCLASSED
        yield from (row for row, own in zip(alike, lags, strict=True) if own <= 1 or not outclassed)
