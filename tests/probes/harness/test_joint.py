"""Gloo ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
from itertools import permutations

import pytest
from made_up import calibration_of
from torch import distributed

from roofcast.cli.app import main
from roofcast.probes.harness.joint import SIZES
from roofcast.probes.harness.ranks import Meeting, Rank
from roofcast.roofline.operations import AllReduce
from roofcast.roofline.profiles.profile import Device
from roofcast.roofline.profiles.store import load_profile

PROBE = ["probe", "--device", "cpu", "--quick"]
# The command, in a rank whose worker freezes at the second message size.
FAULTY = """
import dataclasses, sys, faults
from roofcast.cli.app import main
from roofcast.probes import suite

def cases(rank, scale):
    first, second, third = suite.all_reduce.joint_cases(rank, scale)
    return [first, dataclasses.replace(second, prepare=faults.freeze), third]

suite.JOINT_PROBES["all-reduce"] = cases
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def start(tmp_path, port):
    """Starts one of two ranks by hand, so that nothing stops it when the other ends."""

    def start_rank(rank, *program):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
        environment = os.environ | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        arguments = [*PROBE, "--only", "launch,all-reduce", "--deadline", "10s", "-o", tmp_path / "node.json"]
        return subprocess.Popen([sys.executable, *program, *arguments], env=environment)

    return start_rank


def test_under_torchrun_each_rank_measures_its_device_and_then_the_links(tmp_path, port, capsys):
    torchrun = ["torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={port}"]
    only = "launch,all-reduce,all-gather,all-to-all,peer"
    probe = ["roofcast.cli", *PROBE, "--only", only, "-o", tmp_path / "node.json"]
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", *probe], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert all(title in result.stdout for title in ("All-gather, 3 GPUs", "Card to card, latency in us (probed)"))

    profiles = [load_profile(tmp_path / f"node-rank{rank}.json") for rank in range(3)]
    for profile in profiles:
        assert profile.skips == []
        names = list(dict.fromkeys(row.op.name for row in profile.measurements))
        assert names == ["launch", "all_reduce", "all_gather", "all_to_all", "peer_copy"]
        assert [row.seconds for row in profile.measurements[1:]] == [
            row.seconds for row in profiles[0].measurements[1:]
        ]

    assert main(["show", str(tmp_path / "node-rank2.json"), "--json"]) == 0
    links = json.loads(capsys.readouterr().out)["links"]
    assert [(link["sender"], link["receiver"]) for link in links] == list(permutations(range(3), 2))
    assert all(link["bandwidth"] > 0 < link["latency"] for link in links)

    profile, largest = profiles[0], AllReduce("bf16", SIZES["cpu"][-1], 3)
    profile.device = Device(name="NVIDIA L40S", gpu_id="l40s")  # a datasheet, to plan with
    (seconds,) = (row.seconds for row in profile.measurements if row.op == largest)
    calibration = calibration_of(profile)
    assert calibration.source_of(largest) == "probed"
    assert calibration.seconds(largest) == pytest.approx(seconds, rel=0.05)


def test_a_hung_collective_costs_only_the_collectives_after_it(tmp_path, start):
    ranks = start(0, "-m", "roofcast.cli"), start(1, "-c", FAULTY)
    assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    for rank in (0, 1):
        profile = load_profile(tmp_path / f"node-rank{rank}.json")
        assert [row.op.name for row in profile.measurements] == ["launch", "all_reduce"]
        assert [skip.op.bytes for skip in profile.skips] == list(SIZES["cpu"][1:])
        assert all("lost touch" in skip.reason for skip in profile.skips)
        assert profile.run.finished


@pytest.mark.parametrize("partner", ["slow", "silent"])
def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(monkeypatch, port, partner):
    store = distributed.TCPStore("127.0.0.1", int(port), is_master=True, wait_for_workers=False)
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    for name, value in (place | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).items():
        monkeypatch.setenv(name, value)
    if partner == "slow":
        threading.Timer(4, Meeting(Rank(1, 1, 2), patience=2).wait).start()
    absence = Meeting(Rank(0, 0, 2), patience=2).wait()
    assert absence == {"slow": None, "silent": "TimeoutError: rank 1 was silent for 2 s"}[partner]
