"""Which cases each card gets, and that their operands and checks are sound."""

import pickle
from collections import Counter
from dataclasses import replace

import pytest
import torch
from tensors import small_bench

from roofcast.catalog.errors import InputError
from roofcast.catalog.files import GIB, MIB
from roofcast.kernels import attention_providers
from roofcast.kernels.launch import Chip
from roofcast.kernels.providers import CUBLAS, TRITON, find_provider
from roofcast.probes import suite
from roofcast.probes.harness.bench import Bench
from roofcast.probes.harness.case import TORCH
from roofcast.probes.suite import bandwidth, decode, elementwise, gated_delta, launch, matmul, mla, moe, prefill
from roofcast.roofline import operations as ops
from roofcast.roofline.profiles.profile import Measurement
from roofcast.roofline.profiles.validity import measurement_problem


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


def test_a_16_gb_card_gets_every_probe_at_sizes_that_fit_and_records_the_rest():
    small, large = cases(89, 14), cases(89, 78)
    assert [(case.op, case.impl) for case in small] == [(case.op, case.impl) for case in large]
    runs, left_out = ([case for case in small if bool(case.too_large) == side] for side in (False, True))
    assert {(case.op.name, case.op.dtype) for case in runs} == {(case.op.name, case.op.dtype) for case in large}
    assert max(case.op.traffic for case in runs) <= 7 * GIB < max(case.op.traffic for case in large)
    skip = next(case.foreseen_skip for case in left_out if isinstance(case.op, ops.Moe))
    assert (skip.cause, skip.reason) == ("out of memory", "needs 36.0 GiB, of 14.0 free")


@pytest.mark.parametrize("scale", ["full", "cpu"])
def test_every_case_can_travel_to_the_worker(scale):
    planned = cases(90, 78, scale)
    assert [case.op for case in pickle.loads(pickle.dumps(planned))] == [case.op for case in planned]


def least_reuse_distance(laps):
    """Over calls that repeat, each a dictionary of the bytes that it reads: the fewest from a use to the next."""
    stack, distances = [], []  # the most recently used last
    for call in laps * 2:
        for block, size in call.items():
            names = [name for name, _ in stack]
            if block in names:
                distances.append(sum(size for _, size in stack[names.index(block) :]))
                del stack[names.index(block)]
            stack.append((block, size))
    return min(distances)


@pytest.mark.parametrize("tokens", [1, 3, 8, 200])
@pytest.mark.parametrize("cache_kib", [100, 700, 3000])
def test_no_expert_is_read_again_before_four_caches_of_others(tokens, cache_kib):
    bench = replace(small_bench(), cache_bytes=cache_kib * 1024)
    trial = moe.prepare(ops.Moe("bf16", tokens, 128, 128, 16, 2), TRITON, bench)
    laps = []
    for _, logits, gate_up, down, top_k in (call.args for call in trial.calls):
        experts = logits.topk(top_k).indices.unique().tolist()
        laps.append({gate_up[expert].data_ptr(): gate_up[expert].nbytes + down[expert].nbytes for expert in experts})
    assert least_reuse_distance(laps) == trial.lap_bytes >= 4 * bench.cache_bytes


@pytest.mark.parametrize("m", [1, 300, 3000])
def test_activations_count_once_towards_evicting_the_weights(m):
    bench = replace(small_bench(), cache_bytes=100_000)
    trial = matmul.prepare(ops.Gemm("bf16", m, 64, 128), find_provider("bf16", TRITON), bench)
    weights = {call.args[1].data_ptr(): call.args[1].nbytes for call in trial.calls}
    assert len(weights) > 1
    assert sum(weights.values()) + 2 * m * (128 + 64) == trial.lap_bytes >= 4 * bench.cache_bytes


@pytest.mark.parametrize("ragged", [False, True])
def test_windowed_decode_holds_only_its_windows_and_no_page_twice_in_one(ragged):
    op = ops.DecodeAttention("bf16", 5, 1000, 2, 1, 64, window=40)
    _, cache = decode.prepare(op, TORCH, small_bench(), ragged).calls[0].args
    assert len(cache.keys) == 5 * 4  # 40 tokens can straddle four pages of 16
    windows = zip(cache.block_tables.tolist(), cache.lengths.tolist(), strict=True)
    slots = [(pages[token // 16], token % 16) for pages, end in windows for token in range(max(end - 40, 0), end)]
    assert len(set(slots)) == len(slots)


def test_an_l40s_has_room_for_every_windowed_case():
    bench = Bench(torch.device("cuda"), Chip(89, 142, 101_376), 96 * MIB, 44 * GIB)
    windowed = [case for case in decode.cases(bench, "full") if case.op.window]
    assert [case.too_large for case in windowed] == [None] * 12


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
    "delta decode": lambda bench: gated_delta.prepare(ops.GatedDeltaDecode("bf16", 2, 1, 1, 2, 64), bench),
    "delta prefill": lambda bench: gated_delta.prepare(ops.GatedDeltaPrefill("bf16", 1, 70, 1, 2, 64), bench),
    "norm": lambda bench: elementwise.prepare_norm(2, TRITON, bench),
    "rope": lambda bench: elementwise.prepare_rope(2, TRITON, bench),
    "silu": lambda bench: elementwise.prepare_silu(1, TRITON, bench),
}


@pytest.mark.parametrize("name", TRIALS)
def test_the_triton_kernel_passes_its_probes_check(name):
    trial = TRIALS[name](small_bench())
    assert trial.error() <= trial.tolerance
    trial.reset(output := trial.calls[-1]())
    assert trial.error_of(output) > trial.tolerance
    assert trial.error_of(trial.calls[-1]()) <= trial.tolerance


def test_a_probes_check_catches_a_kernel_that_ignores_the_window(monkeypatch):
    monkeypatch.setattr(
        attention_providers, "paged_decode", lambda q, cache, window: decode.paged_decode_reference(q, cache)
    )
    trial = TRIALS["decode"](small_bench())
    assert trial.error() > trial.tolerance


MANY_ROWS = {
    "gemm": lambda bench: matmul.prepare(ops.Gemm("bf16", 100, 64, 64), find_provider("bf16", CUBLAS), bench),
    "decode": lambda bench: decode.prepare(ops.DecodeAttention("bf16", 9, 20, 2, 1, 64), TORCH, bench),
    "mla": lambda bench: mla.prepare(ops.MlaDecode("bf16", 9, 20, 2, 512, 64), TORCH, bench),
    "moe": lambda bench: moe.prepare(ops.Moe("bf16", 9, 128, 128, 8, 2), TORCH, bench),
    "prefill": lambda bench: prefill.prepare(ops.PrefillAttention("bf16", 1, 40, 2, 1, 64), "sdpa flash", bench),
}


@pytest.mark.parametrize("name", MANY_ROWS)
def test_no_row_goes_unchecked(name, monkeypatch):
    monkeypatch.setattr(prefill, "_SCORES_AT_ONCE", 500)
    trial = MANY_ROWS[name](small_bench())
    right = trial.calls[-1]().contiguous()
    assert trial.error_of(right) <= trial.tolerance
    for row in range(right[..., 0].numel()):
        faulty = right.clone()
        faulty.view(-1, right.shape[-1])[row] *= 1.1
        assert trial.error_of(faulty) > trial.tolerance


@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
def test_routing_touches_as_many_experts_as_the_planner_expects(tokens):
    op = ops.Moe("bf16", tokens, 2048, 768, 128, 8)
    touched = moe.typical_logits(op).topk(8).indices.unique()
    assert len(touched) == pytest.approx(op.experts_touched, abs=1.5)
