"""Our kernels beside their peers, in the configs that roofcast picks. Each is checked, then timed in a burst."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import pytest
import torch
from peers import DOT, FLA, FUSED_GROUPED_MM, GROUPED_MM, fla_delta, grouped_moe

from roofcast.catalog.files import GIB
from roofcast.kernels.attention_providers import DECODERS, MLA_DECODERS
from roofcast.kernels.providers import CUBLAS, FP8_TENSORWISE, HUMMING, PROVIDERS, TRITON, find_provider
from roofcast.probes.harness.case import TORCH, Trial
from roofcast.probes.suite import bandwidth, decode, gated_delta, matmul, mla, moe
from roofcast.roofline.operations import Copy, DecodeAttention, Gemm, MlaDecode, Moe, Read, Triad, Write

INT4_TOKENS = (1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 8192)
DENSE_PEERS = {"bf16": CUBLAS, "fp8": FP8_TENSORWISE}
BLOCK_FP8 = [provider.impl for provider in PROVIDERS if provider.dtype == "fp8-block"]


def race_matmul(race, require, contest, op, impl):
    provider = find_provider(op.dtype, impl)
    require(impl, provider)
    race(contest, op, impl, partial(matmul.prepare, op, provider))


@pytest.mark.parametrize("impl", [TRITON, TORCH])
@pytest.mark.parametrize(("kind", "buffers"), [(Read, 1), (Write, 1), (Copy, 2), (Triad, 3)])
def test_bandwidth(race, rig, kind, buffers, impl):
    size = 4 * GIB if rig.bench.holds(16 * GIB) else GIB
    op = kind("fp32", buffers * size)
    race(op.name, op, impl, partial(bandwidth.prepare, op, impl))
    rig.release()


def test_read_by_a_dot(race, rig):
    size = 4 * GIB if rig.bench.holds(16 * GIB) else GIB

    def prepare(bench):
        first, second = bench.randn(2, size // 8, dtype=torch.float32).abs_()
        dot = partial(torch.dot, first, second)
        return Trial.against(lambda: (first * second).sum()[None], [dot], read=lambda out: out[None], tolerance=1e-3)

    race("read", Read("fp32", size), DOT, prepare)
    rig.release()


@pytest.mark.parametrize(
    ("dtype", "layout", "load", "impl"),
    list(product(("bf16", "fp8"), decode.MAIN_LAYOUTS, decode.LOADS, DECODERS)),
    ids=str,
)
def test_paged_decode(race, rig, require, dtype, layout, load, impl):
    op = DecodeAttention(dtype, *load, *layout)
    require(impl, DECODERS[impl])
    if reason := decode.why_too_large(op, rig.bench):
        pytest.skip(reason)
    race(f"paged decode, {dtype} KV", op, impl, partial(decode.prepare, op, impl))


@pytest.mark.parametrize(("load", "impl"), list(product(product(*mla.GRIDS["full"]), MLA_DECODERS)), ids=str)
def test_mla_decode(race, rig, require, load, impl):
    op = MlaDecode("bf16", *load, 512, 64)
    require(impl, MLA_DECODERS[impl])
    if reason := rig.bench.why_too_large(op.traffic):
        pytest.skip(reason)
    race(f"MLA decode, {op.q_heads} heads", op, impl, partial(mla.prepare, op, impl))


@pytest.mark.parametrize(
    ("shape", "impl", "m"), list(product(matmul.LAYER_SHAPES, BLOCK_FP8, (16, 64, 256, 1024, 8192))), ids=str
)
def test_block_fp8(race, require, shape, impl, m):
    race_matmul(race, require, f"block FP8, M {'<= 64' if m <= 64 else '>= 256'}", Gemm("fp8-block", m, *shape), impl)


@pytest.mark.parametrize(
    ("shape", "impl", "m"), list(product(matmul.LAYER_SHAPES, (TRITON, HUMMING), INT4_TOKENS)), ids=str
)
def test_w4a16(race, require, shape, impl, m):
    contest = f"W4A16, M {'<= 64' if m <= 64 else '>= 128'}"
    race_matmul(race, require, contest, Gemm("int4", m, *shape), impl)


@pytest.mark.parametrize(
    ("dtype", "shape", "m", "side"),
    list(product(DENSE_PEERS, (*matmul.LAYER_SHAPES, matmul.LARGEST_SHAPE), (16, 1024, 2048, 8192), ("ours", "peer"))),
    ids=str,
)
def test_dense_matmul(race, require, dtype, shape, m, side):
    impl = TRITON if side == "ours" else DENSE_PEERS[dtype]
    race_matmul(race, require, f"{dtype} matmul, M {'= 16' if m == 16 else '>= 1,024'}", Gemm(dtype, m, *shape), impl)


@pytest.mark.parametrize(
    ("layer", "tokens", "impl"), list(product(*moe.GRIDS["full"][1:], (TRITON, GROUPED_MM))), ids=str
)
def test_moe(race, rig, require, layer, tokens, impl):
    op = Moe("bf16", tokens, *layer)
    if impl == GROUPED_MM:
        require(impl, FUSED_GROUPED_MM)
    if reason := rig.bench.why_too_large(2 * op.experts * op.params_per_expert):
        pytest.skip(reason)
    race("MoE layer, bf16", op, impl, partial(moe.prepare, op, impl, peer=grouped_moe))


@pytest.mark.parametrize(("op", "impl"), list(product(gated_delta.operations("full"), (TRITON, FLA))), ids=str)
def test_gated_delta(race, require, op, impl):
    if impl == FLA:
        require(impl, missing=None if find_spec("fla") else "fla-core is not installed; it comes with roofcast[peers]")
    race(op.name.replace("_", " "), op, impl, partial(gated_delta.prepare, op, peer=fla_delta if impl == FLA else None))
