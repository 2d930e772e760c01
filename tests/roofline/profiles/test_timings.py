from typing import get_args

import pytest
from made_up import DEVICE, gemms, profile_of

from roofcast.catalog.errors import InputError
from roofcast.cli.app import main
from roofcast.roofline import operations as ops
from roofcast.roofline.profiles.building import merged
from roofcast.roofline.profiles.profile import Measurement
from roofcast.roofline.profiles.timings import read_timings, timings_csv

EVERY_OPERATION = [
    ops.Gemm("fp8-block", 16, 4096, 2048),
    ops.DecodeAttention("fp8", 4, 8192, 32, 8, 128, window=1024),
    ops.MlaDecode("bf16", 4, 8192, 16, 512, 64),
    ops.PrefillAttention("bf16", 1, 512, 32, 8, 128, context=100),
    ops.GatedDeltaDecode("bf16", 4, 1, 16, 32, 128),
    ops.GatedDeltaPrefill("bf16", 1, 512, 16, 32, 128),
    ops.Moe("int4", 16, 2048, 768, 128, 8, gated=False, skew=0.25),
    *(kind("fp32", 2**33) for kind in (ops.Read, ops.Write, ops.Copy, ops.Triad, ops.L2Read, ops.HostToDevice)),
    ops.DeviceToHost("fp32", 2**20),
    ops.PeerCopy("bf16", 8, 0, 3),
    *(kind("bf16", 4096, 8) for kind in (ops.AllReduce, ops.AllGather, ops.AllToAll)),
    ops.silu_mul(16, 14336),
    ops.Launch("bf16", "eager"),
]


def read(folder, text):
    (folder / "timings.csv").write_text(text)
    return read_timings(folder / "timings.csv")


def test_every_operation_makes_the_round_trip(tmp_path):
    assert {type(op) for op in EVERY_OPERATION} == set(get_args(ops.Operation))
    rows = [
        Measurement(op=op, impl='=cmd, "x"', seconds=12.345e-6, source="probed", timing="burst", joules=0.25, method=2)
        for op in EVERY_OPERATION
    ]
    assert read(tmp_path, timings_csv(rows)) == rows


def test_a_minimal_table_from_a_spreadsheet(tmp_path):
    [row] = read(tmp_path, "My card\n\nOp;Dtype;M;N;K;us\nGEMM;FP8_Block;16;4096;2048;7,5\n")
    assert row == Measurement(op=EVERY_OPERATION[0], impl="unknown", seconds=7.5e-6, source="published")


def test_small_kernels_are_told_apart_by_their_providers(tmp_path):
    text = "op,dtype,impl,bytes,us\nelementwise,bf16,fused_add_rmsnorm,64,2\nelementwise,bf16,gelu,64,2\n"
    assert [row.op.kernel for row in read(tmp_path, text)] == ["add_rmsnorm", None]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("gem,bf16,1,8,8,5", "line 2: unknown op 'gem'. Did you mean 'gemm'"),
        ("gemm,fp7,1,8,8,5", "unknown dtype"),
        ("gemm,bf16,1,,8,5", "gemm needs n"),
        ("gemm,bf16,0,8,8,5", "m is 0"),
        ("gemm,bf16,1,8,8,0", "the time is 0"),
        ("gemm,bf16,1,8,8,-5", "the time is -5"),
        ("gemm,bf16,1,8,8,", "us is empty"),
        ("", "has 0 timings"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, f"op,dtype,m,n,k,us\n{row}\n")


def test_probed_rows_replace_published_ones_for_what_they_measured():
    probed = gemms()
    replaced = gemms(impl="engine", source="published", timing=None)
    other_dtype = gemms(dtype="fp8", impl="engine", source="published", timing=None)
    peers = gemms(impl="peer", source="published", timing="burst")
    profile = merged(DEVICE, [profile_of(probed)], replaced + other_dtype + peers + peers)
    assert profile.measurements == probed + other_dtype + peers


@pytest.mark.parametrize("gpu", ["h100-sxm", "Z9000"])
def test_nanoseconds_are_not_taken_for_microseconds(tmp_path, capsys, gpu):
    (table := tmp_path / "t.csv").write_text("op,dtype,m,n,k,us\ngemm,bf16,8192,4096,4096,397580\n")
    assert main(["calibrate", str(table), "--gpu", gpu, "--memory-gib", "80"]) == 2
    assert "divide nanoseconds" in " ".join(capsys.readouterr().err.split())
