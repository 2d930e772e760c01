"""A kernel that needs too much shared memory compiles, and fails only when a card loads it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_LIMIT_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
MATRIX_KERNELS = {"_w4a16", "_matmul", "_grouped", "_paged_decode", "_mla_decode", "_across_chunks"}


@pytest.mark.parametrize("arch", SHARED_LIMIT_KIB)
def test_every_config_compiles_and_fits(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(arch)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]

    room = (SHARED_LIMIT_KIB[arch] + 1) * 1024  # CUDA keeps 1 KiB for each block
    assert [kernel for kernel in kernels if kernel["per_sm"] * (kernel["shared"] + 1024) > room] == []
    # Of the kernels that begin an operation, only these have a peer that overlaps the launch before it.
    early = {kernel["name"] for kernel in kernels if kernel["starts_early"]}
    first = {90: {"_paged_decode"}, 100: {"_paged_decode", "_w4a16"}, 120: {"_paged_decode", "_w4a16"}}.get(arch)
    assert early == (first | {"_merge", "_sum_splits", "_grouped", "_across_chunks"} if first else set())
    matrix = [kernel for kernel in kernels if kernel["name"] in MATRIX_KERNELS]
    assert {kernel["name"] for kernel in matrix} == MATRIX_KERNELS
    assert [kernel for kernel in matrix if not (kernel["tensor_cores"] and kernel["prefetches"])] == []
