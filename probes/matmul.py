"""Matrix products by token count and weight size, for each format and provider."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..catalog.dtypes import BYTES_PER_ELEMENT
from ..kernels.formats import Matrix, exact
from ..kernels.providers import CUBLAS, FP8_TENSORWISE, HUMMING, PROVIDERS, TRITON, Provider
from ..roofline.operations import Gemm
from .harness.bench import Bench, Scale
from .harness.case import Case, Trial, spread_over, timings

Shape = tuple[int, int]  # n, k


@dataclass(frozen=True)
class Grid:
    shapes: tuple[Shape, ...]
    tokens: tuple[int, ...]
    sustained: tuple[int, ...] = ()


# Linear layers of Llama 3 8B and 70B, whole and split eight ways, and a few squares.
LAYER_SHAPES = (
    (1280, 8192), (2048, 2048), (4096, 4096), (4096, 14336), (6144, 4096), (8192, 8192), (8192, 28672), (28672, 4096),
)  # fmt: skip
LARGEST_SHAPE = (57344, 8192)
_FEW_SHAPES = ((2048, 2048), (4096, 4096), (8192, 8192), (28672, 4096))
_TOKENS = (1, 8, 16, 32, 64, 128, 192, 256, 257, 512, 1024, 2048, 8192)  # 257 is one past a tile's edge
_FEW_TOKENS = (1, 16, 64, 256, 1024, 8192)
_HEAVY = tuple(m for m in _TOKENS if m >= 256)  # enough to reach the power limit

# Forecasts rest on these providers, so they get the dense grid.
_LEADS = {("bf16", CUBLAS), ("fp8", FP8_TENSORWISE), ("int4", TRITON)}
_LEAD_GRIDS: dict[Scale, Grid] = {
    "full": Grid(((1024, 1024), (4096, 1024), *LAYER_SHAPES, LARGEST_SHAPE), _TOKENS, _HEAVY),
    "quick": Grid(_FEW_SHAPES, (1, 16, 64, 128, 256, 1024, 8192), (256, 1024, 8192)),
    "cpu": Grid(((512, 512), (1024, 1024), (4096, 1024)), (1, 8, 64)),
}
_OTHER_GRIDS: dict[Scale, Grid] = {
    "full": Grid(_FEW_SHAPES, _FEW_TOKENS, (8192,)),
    "quick": Grid(((8192, 8192),), (16, 8192)),
}
_HUMMING_GRID = Grid(LAYER_SHAPES, _TOKENS, _HEAVY)
_METERED = {(16, 8192, 8192), (8192, 8192, 8192)}
_CHECKED_ROWS = 32


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for provider in PROVIDERS:
        is_lead = (provider.dtype, provider.impl) in _LEADS
        if scale == "cpu":
            if is_lead:
                reason = None if provider.dtype == "bf16" else "needs a GPU"
                yield from _sweep(provider, _LEAD_GRIDS[scale], reason)
        elif provider.impl != HUMMING:
            grid = (_LEAD_GRIDS if is_lead else _OTHER_GRIDS)[scale]
            yield from _sweep(provider, grid, provider.why_unsupported(bench.chip.arch), metered=is_lead)
        elif scale == "full":  # it compiles for a quarter of a minute on each shape
            yield from _sweep(provider, _HUMMING_GRID, provider.why_unsupported(bench.chip.arch))


def _sweep(provider: Provider, grid: Grid, unsupported: str | None, metered: bool = False) -> Iterator[Case]:
    for n, k in grid.shapes:
        for m in grid.tokens:
            if m >= provider.least_m:
                op, is_metered = Gemm(provider.dtype, m, n, k), metered and (m, n, k) in _METERED
                for timing in timings(sustained=is_metered or m in grid.sustained):
                    prepared = partial(prepare, op, provider)
                    yield Case(op, provider.impl, prepared, timing, is_metered and timing == "sustained", unsupported)


def prepare(op: Gemm, provider: Provider, bench: Bench) -> Trial:
    """Weights are cold, as in a model too large for the cache. Activations are not: they were only just written."""

    def build_weights() -> list[Matrix]:
        first = provider.encode_weights(bench.random_weights(op.n, op.k))
        return [first, *(first.clone() for _ in range(bench.copies(op.n * op.k * BYTES_PER_ELEMENT[op.dtype]) - 1))]

    # Large activations push weights out of the cache by themselves.
    copies = bench.keep((provider, op.n, op.k), build_weights)[: bench.copies(op.traffic)]
    x = provider.encode_inputs(bench.randn(op.m, op.k))

    def compare() -> tuple[Tensor, Tensor]:
        rows = spread_over(op.m, _CHECKED_ROWS)
        return provider.multiply(x, copies[-1])[rows], exact(x)[rows] @ exact(copies[-1]).T

    # FP8 tensor cores keep fewer bits of a long sum.
    return Trial(
        [partial(provider.multiply, x, weights) for weights in copies], compare, 0.05 if op.dtype == "fp8" else 0.02
    )
