"""Two gloo ranks on loopback."""

import os
import socket
import subprocess
import sys

import pytest

from roofcast.probes.all_reduce import SIZES
from roofcast.roofline.calibration import Calibration
from roofcast.roofline.operations import AllReduce
from roofcast.roofline.store import load_profile

PROBE = ["probe", "--device", "cpu", "--quick"]
# The command, in a rank that dies as it starts on the second message size.
DYING = """
import os, sys
from roofcast.cli.app import main
from roofcast.probes import all_reduce

measure = all_reduce._measure
all_reduce._measure = lambda rig, op, *rest: measure(rig, op, *rest) if op.bytes == 4096 else os._exit(9)
main(sys.argv[1:])
"""


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_under_torchrun_each_rank_has_a_profile_that_prices_tensor_parallelism(tmp_path, port):
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    probe = ["roofcast.cli", *PROBE, "--only", "bandwidth,matmul,all-reduce", "-o", tmp_path / "node.json"]
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", *probe], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr[-3000:]

    for rank in (0, 1):
        profile = load_profile(tmp_path / f"node-rank{rank}.json")
        reduced = {row.op: row.seconds for row in profile.measurements if row.impl == "gloo"}
        assert list(reduced) == [AllReduce("bf16", size, 2) for size in SIZES["cpu"]]
        largest = AllReduce("bf16", SIZES["cpu"][-1], 2)
        calibration = Calibration.from_profile(profile)
        assert calibration.source_of(largest) == "probed"
        assert calibration.seconds(largest) == pytest.approx(reduced[largest], rel=0.05)


def test_a_rank_outlives_its_partner(tmp_path, port):
    def start(rank, *program):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        environment = os.environ | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        arguments = [*PROBE, "--only", "launch,all-reduce", "-o", tmp_path / "node.json"]
        return subprocess.Popen([sys.executable, *program, *arguments], env=environment)

    ranks = start(0, "-m", "roofcast.cli"), start(1, "-c", DYING)
    assert [rank.wait(timeout=240) for rank in ranks] == [0, 9]

    survivor = load_profile(tmp_path / "node-rank0.json")
    assert [row.op.name for row in survivor.measurements] == ["all_reduce", "launch"]
    assert [skip.op.bytes for skip in survivor.skips] == list(SIZES["cpu"][1:])
    assert all("lost touch" in skip.reason for skip in survivor.skips)
    assert not load_profile(tmp_path / "node-rank1.json").run.finished
