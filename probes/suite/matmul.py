"""Matrix products by token count and weight size, for each format and provider."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ...catalog.dtypes import BYTES_PER_ELEMENT
from ...kernels.formats import Matrix, matmul_reference
from ...kernels.int4 import quantize_int4
from ...kernels.providers import CUBLAS, FP8_TENSORWISE, HUMMING, PROVIDERS, TRITON, Provider, find_provider
from ...roofline.operations import ACTIVATION_BYTES, Gemm
from ..harness.awkward import NO_GPU, suited
from ..harness.bench import Bench, Scale
from ..harness.builds import Build
from ..harness.case import Case, Trial, timings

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
_AWKWARD = [(1, 384, 256), (68, 128, 384)], [(17, 1152, 4224), (36, 5248, 4224), (260, 1152, 640), (2052, 5248, 4224)]
_AWKWARD_FOR_ENGINES = [(m, *LAYER_SHAPES[0]) for m in (1, 36, 260)]  # they build for each shape of weights
_CHECKING_BYTES = 6  # for each weight and output: as it is, and in FP32


def cases(bench: Bench, scale: Scale) -> Iterator[Case]:
    for provider in PROVIDERS:
        is_lead, unsupported = (provider.dtype, provider.impl) in _LEADS, provider.why_unsupported(bench.chip.arch)
        if scale == "cpu":
            if is_lead:
                yield from _sweep(
                    provider, _LEAD_GRIDS[scale], bench, None if provider.dtype == "bf16" else "needs a GPU"
                )
        elif not provider.library:
            yield from _sweep(provider, (_LEAD_GRIDS if is_lead else _OTHER_GRIDS)[scale], bench, unsupported, is_lead)
        elif scale == "full":  # the engines' libraries compile for each shape
            yield from _sweep(
                provider, _HUMMING_GRID if provider.impl == HUMMING else _OTHER_GRIDS[scale], bench, unsupported
            )


def awkward_cases(bench: Bench) -> Iterator[Case]:
    shapes = suited(bench, *_AWKWARD)
    for provider in PROVIDERS:
        unsupported = _why_not_on_a_cpu(provider) if bench.is_cpu else provider.why_unsupported(bench.chip.arch)
        overhang = 0 if provider.library or provider.dtype == "fp8-block" else 16
        for m, n, k in _AWKWARD_FOR_ENGINES if provider.library else shapes:
            if provider.takes(m):
                op = Gemm(provider.dtype, m, n + overhang, k + -k % provider.k_step)
                yield Case(
                    op,
                    provider.impl,
                    partial(prepare, op, provider),
                    unsupported=unsupported,
                    build=_build(op, provider),
                )
    with_zeros = replace(find_provider("int4", TRITON), encode_weights=partial(quantize_int4, zero_points=True))
    for op in (Gemm("int4", *shape) for shape in shapes):
        yield Case(op, "triton with zero points", partial(prepare, op, with_zeros))


def _why_not_on_a_cpu(provider: Provider) -> str | None:
    if provider.impl == TRITON:
        return "Triton's interpreter has no BF16 arithmetic" if provider.dtype == "bf16" else None
    return None if provider.impl == CUBLAS else NO_GPU


def _sweep(
    provider: Provider, grid: Grid, bench: Bench, unsupported: str | None, metered: bool = False
) -> Iterator[Case]:
    method = 2 if provider.impl == TRITON else 1  # the first let each call start before the last had ended
    for (n, k), m in product(grid.shapes, filter(provider.takes, grid.tokens)):
        op, is_metered = Gemm(provider.dtype, m, n, k), metered and (m, n, k) in _METERED
        too_large = bench.why_too_large(_CHECKING_BYTES * n * (m + k))
        build = _build(op, provider)
        for timing in timings(sustained=is_metered or m in grid.sustained):
            prepared, counts_joules = partial(prepare, op, provider), is_metered and timing == "sustained"
            yield Case(op, provider.impl, prepared, timing, counts_joules, unsupported, too_large, method, build)


def _build(op: Gemm, provider: Provider) -> Build | None:
    shape = (op.n, op.k) if provider.impl == HUMMING else None
    return Build(provider.library, provider.impl, shape) if provider.library else None


def prepare(op: Gemm, provider: Provider, bench: Bench) -> Trial:
    """Weights are cold, as in a model too large for the cache. Activations are not: they were only just written."""
    weight_bytes = op.n * op.k * BYTES_PER_ELEMENT[op.dtype]

    def build_weights() -> list[Matrix]:
        first = provider.encode_weights(bench.random_weights(op.n, op.k))
        return [first, *(first.clone() for _ in range(bench.copies(weight_bytes) - 1))]

    x = provider.encode_inputs(bench.randn(op.m, op.k))
    # Activations push weights out of the cache too, but every call uses the same ones, so they count once. A lone
    # copy would still be there, since a kernel reads its weights until it ends.
    activation_bytes = op.m * (op.k * BYTES_PER_ELEMENT[op.dtype] + op.n * ACTIVATION_BYTES)  # or more
    needed = max(math.ceil((bench.cold_bytes - activation_bytes) / weight_bytes), 2)
    copies = bench.keep((provider.dtype, provider.impl, op.n, op.k), build_weights)[:needed]
    return Trial.against(
        partial(matmul_reference, x, copies[-1]),
        [partial(provider.multiply, x, weights) for weights in copies],
        tolerance=0.05 if op.dtype == "fp8" else 0.02,  # FP8 tensor cores keep fewer bits of a long sum
        lap_bytes=len(copies) * weight_bytes + activation_bytes,
    )
