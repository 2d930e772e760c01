"""Our kernels beside their peers, in the configs that roofcast picks. Each is checked, then timed in a burst."""

from functools import partial
from itertools import product

import pytest

from roofcast.catalog.files import GIB
from roofcast.kernels.engines import why_missing
from roofcast.kernels.providers import CUBLAS, FP8_TENSORWISE, HUMMING, TRITON, find_provider
from roofcast.probes import bandwidth, decode, matmul
from roofcast.probes.harness.case import TORCH
from roofcast.roofline.operations import Copy, DecodeAttention, Gemm, Read, Triad, Write

INT4_TOKENS = (1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 8192)
DENSE_PEERS = {"bf16": CUBLAS, "fp8": FP8_TENSORWISE}


def race_matmul(race, rig, contest, op, impl):
    provider = find_provider(op.dtype, impl)
    if reason := provider.why_unsupported(rig.bench.chip.arch):
        pytest.skip(reason)
    race(contest, op, impl, partial(matmul.prepare, op, provider))


@pytest.mark.parametrize("impl", [TRITON, TORCH])
@pytest.mark.parametrize(("kind", "buffers"), [(Read, 1), (Write, 1), (Copy, 2), (Triad, 3)])
def test_bandwidth(race, rig, kind, buffers, impl):
    size = 4 * GIB if rig.bench.holds(16 * GIB) else GIB
    op = kind("fp32", buffers * size)
    race(f"{op.name} against torch", op, impl, partial(bandwidth.prepare, op, impl))
    rig.release()


@pytest.mark.parametrize(
    ("dtype", "layout", "load", "impl"),
    list(product(("bf16", "fp8"), decode.MAIN_LAYOUTS, decode.LOADS, (TRITON, decode.FLASHINFER))),
    ids=str,
)
def test_paged_decode(race, rig, dtype, layout, load, impl):
    op = DecodeAttention(dtype, *load, *layout)
    if impl == decode.FLASHINFER and (reason := why_missing("flashinfer")):
        pytest.skip(reason)
    if not decode.fits(op, rig.bench):
        pytest.skip("does not fit in free memory")
    race(f"paged decode, {dtype} KV, against FlashInfer", op, impl, partial(decode.prepare, op, impl))


@pytest.mark.parametrize(
    ("shape", "impl", "m"), list(product(matmul.LAYER_SHAPES, (TRITON, HUMMING), INT4_TOKENS)), ids=str
)
def test_w4a16(race, rig, shape, impl, m):
    contest = f"W4A16, M {'<= 64' if m <= 64 else '>= 128'}, against Humming"
    race_matmul(race, rig, contest, Gemm("int4", m, *shape), impl)


@pytest.mark.parametrize(
    ("dtype", "shape", "m", "side"),
    list(product(DENSE_PEERS, (*matmul.LAYER_SHAPES, matmul.LARGEST_SHAPE), (1024, 2048, 8192), ("ours", "peer"))),
    ids=str,
)
def test_dense_matmul(race, rig, dtype, shape, m, side):
    impl = TRITON if side == "ours" else DENSE_PEERS[dtype]
    race_matmul(race, rig, f"{dtype} matmul, M >= 1,024, against cuBLAS", Gemm(dtype, m, *shape), impl)
