"""Which cases each card gets, and that their operands and checks are sound."""

from collections import Counter

import pytest
import torch
from tensors import small_bench

from roofcast.catalog.errors import InputError
from roofcast.catalog.files import GIB, MIB
from roofcast.kernels.launch import Chip
from roofcast.kernels.providers import TRITON, find_provider
from roofcast.probes import bandwidth, decode, elementwise, launch, matmul, mla, moe, prefill, suite
from roofcast.probes.harness.bench import Bench
from roofcast.roofline import operations as ops
from roofcast.roofline.profile import Measurement
from roofcast.roofline.soundness import measurement_problem


def cases(arch, free_gib, scale="full"):
    bench = Bench(torch.device("cuda"), Chip(arch, 100, 101_376), 48 * MIB, free_gib * GIB)
    return suite.cases_of(suite.NAMES, bench, scale)


@pytest.mark.parametrize("scale", ["full", "quick", "cpu"])
def test_cases_are_distinct_and_storable_with_bursts_first(scale):
    planned = cases(90, 78, scale)
    assert max(Counter((case.op, case.impl, case.timing) for case in planned).values()) == 1
    assert [case.timing for case in planned] == sorted(case.timing for case in planned)
    rows = (Measurement(op=case.op, impl=case.impl, seconds=1e-3, source="probed") for case in planned)
    assert not any(map(measurement_problem, rows))


def test_a_quick_probe_can_be_checked_against_a_full_one():
    quick, full = (
        {(case.op, case.impl, case.timing) for case in cases(90, 78, scale) if not case.unsupported}
        for scale in ("quick", "full")
    )
    assert quick < full


@pytest.mark.parametrize(
    ("arch", "runs"),
    [
        (80, {"bf16", "fp16", "int4", "int8"}),
        (89, {"bf16", "fp16", "int4", "int8", "fp8", "fp8-block"}),
        (100, {"bf16", "fp16", "int4", "int8", "fp8", "fp8-block", "nvfp4", "mxfp4"}),
        (120, {"bf16", "fp16", "int4", "int8", "fp8", "fp8-block", "nvfp4"}),
    ],
)
def test_a_format_that_the_card_lacks_is_recorded_once(arch, runs):
    gemms = [case for case in cases(arch, 40) if isinstance(case.op, ops.Gemm)]
    assert {case.op.dtype for case in gemms if not case.unsupported} == runs
    assert set(Counter((case.op.dtype, case.impl) for case in gemms if case.unsupported).values()) == {1}


def test_a_16_gb_card_gets_every_probe_at_sizes_that_fit():
    small, large = cases(89, 14), cases(89, 78)
    assert {(case.op.name, case.op.dtype) for case in small} == {(case.op.name, case.op.dtype) for case in large}
    assert max(case.op.traffic for case in small) <= 7 * GIB < max(case.op.traffic for case in large)


def test_only_takes_names_in_any_order_and_case():
    assert suite.select(" Matmul, bandwidth,") == ["bandwidth", "matmul"]
    with pytest.raises(InputError, match="Did you mean 'matmul'"):
        suite.select("matmull")
    with pytest.raises(InputError, match="Choose from"):
        suite.select(",")


TRIALS = {
    "read": lambda bench: bandwidth.prepare(ops.Read("fp32", 2**16), TRITON, bench),
    "write": lambda bench: bandwidth.prepare(ops.Write("fp32", 2**14), TRITON, bench),
    "copy": lambda bench: bandwidth.prepare(ops.Copy("fp32", 2**14), TRITON, bench),
    "triad": lambda bench: bandwidth.prepare(ops.Triad("fp32", 3 * 2**12), TRITON, bench),
    "l2": lambda bench: bandwidth.prepare_l2(ops.L2Read("fp32", 2**16), bench),
    "launch": lambda bench: launch.prepare(ops.Launch("fp32"), TRITON, bench),
    "int4": lambda bench: matmul.prepare(ops.Gemm("int4", 3, 64, 256), find_provider("int4", TRITON), bench),
    "int8": lambda bench: matmul.prepare(ops.Gemm("int8", 3, 64, 256), find_provider("int8", TRITON), bench),
    "decode": lambda bench: decode.prepare(ops.DecodeAttention("fp8", 4, 70, 4, 1, 64, window=50), TRITON, bench),
    "mla": lambda bench: mla.prepare(ops.MlaDecode("bf16", 2, 70, 4, 512, 64), TRITON, bench),
    "prefill": lambda bench: prefill.prepare(ops.PrefillAttention("bf16", 2, 40, 4, 2, 64), "sdpa flash", bench),
    "moe": lambda bench: moe.prepare(ops.Moe("int4", 2, 128, 128, 8, 2), TRITON, bench),
    "norm": lambda bench: elementwise.prepare_norm(2, TRITON, bench),
    "rope": lambda bench: elementwise.prepare_rope(2, TRITON, bench),
    "silu": lambda bench: elementwise.prepare_silu(1, TRITON, bench),
}


@pytest.mark.parametrize("name", TRIALS)
def test_the_triton_kernel_passes_its_probes_check(name):
    trial = TRIALS[name](small_bench())
    assert trial.error() <= trial.tolerance


def test_a_probes_check_catches_a_kernel_that_ignores_the_window(monkeypatch):
    monkeypatch.setattr(decode, "paged_decode", lambda q, cache, window: decode.paged_decode_reference(q, cache))
    trial = TRIALS["decode"](small_bench())
    assert trial.error() > trial.tolerance


@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
def test_routing_touches_as_many_experts_as_the_planner_expects(tokens):
    op = ops.Moe("bf16", tokens, 2048, 768, 128, 8)
    touched = moe.typical_logits(op).topk(8).indices.unique()
    assert len(touched) == pytest.approx(op.experts_touched, abs=1.5)
