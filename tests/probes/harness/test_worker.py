"""Real crashes and hangs, in real child processes."""

import shutil
import subprocess
import sysconfig

import faults
import psutil
import pytest
import torch

from roofcast.probes import suite
from roofcast.probes.harness import worker as workers
from roofcast.probes.harness.builds import Build
from roofcast.probes.harness.worker import NoWorkerError, Worker, WorkerLostError
from roofcast.probes.run import new_profile, run_probes
from roofcast.roofline.profiles.store import load_profile

CPU = torch.device("cpu")


def probe(monkeypatch, path, cases, deadline=None):
    monkeypatch.setitem(suite.PROBES, "launch", lambda bench, scale: iter(cases))
    with Worker(CPU, deadline) as worker:
        list(run_probes(worker, new_profile(worker.device, ["launch"], quick=True), path))
    return load_profile(path)


def test_each_fault_costs_one_case_and_is_recorded_with_its_cause(monkeypatch, tmp_path):
    troubles = [faults.raises, faults.wrong, faults.segfault, faults.freeze, faults.poison]
    prepares = [prepare for trouble in troubles for prepare in (trouble, faults.sound)]
    cases = [faults.case(prepare, size) for size, prepare in enumerate(prepares, start=1)]
    profile = probe(monkeypatch, tmp_path / "cpu.json", cases, deadline=3)

    assert [row.op.bytes for row in profile.measurements] == [2, 4, 6, 8, 10]
    assert [(skip.op.bytes, skip.cause, skip.reason) for skip in profile.skips] == [
        (1, "failed", "ZeroDivisionError: division by zero"),
        (3, "wrong result", "off by 100.0%, where 2.0% is allowed"),
        (5, "crashed", "the worker got signal 11 (Segmentation fault) after: about to read address 0"),
        (7, "hung", "no answer in 3 s"),
        (9, "crashed", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ]
    assert (profile.run.finished, profile.run.attempt) == (True, None)
    assert not [child for child in psutil.Process().children() if "serve" in " ".join(child.cmdline())]


def test_a_kernel_that_keeps_crashing_is_given_up_and_a_wrong_one_keeps_no_timing(monkeypatch, tmp_path):
    cases = [faults.case(faults.segfault if size < 3 else faults.sound, size, "fragile") for size in (1, 2, 3)]
    cases += [faults.case(faults.sound, 1, "fragile", timing="sustained"), faults.case(faults.sound, 4)]
    cases += [faults.case(faults.sound, 5), faults.case(faults.wrong, 5, timing="sustained")]
    profile = probe(monkeypatch, tmp_path / "cpu.json", cases)
    assert [row.op.bytes for row in profile.measurements] == [4]
    assert [skip.cause for skip in profile.skips] == ["crashed"] * 3 + ["wrong result"]
    assert profile.skips[2].reason.startswith("not tried after it crashed")


def test_a_library_that_fails_twice_is_given_up_but_our_own_kernel_is_not(monkeypatch, tmp_path):
    prepares = list(enumerate([faults.fails_to_build, faults.fails_to_build, faults.sound], start=1))
    cases = [faults.case(prepare, size, "theirs", build=Build("flashinfer", "theirs")) for size, prepare in prepares]
    cases += [faults.case(prepare, size, "ours") for size, prepare in prepares]
    profile = probe(monkeypatch, tmp_path / "cpu.json", cases)
    assert [(row.impl, row.op.bytes) for row in profile.measurements] == [("ours", 3)]
    cause = "RuntimeError: Ninja build failed. Ninja output: ... kernel.cu(7): error: no such type"
    assert [skip.reason for skip in profile.skips[1:3]] == [
        cause,
        f"not tried after it failed at other shapes ({cause})",
    ]


def test_a_worker_finds_the_programs_of_its_own_environment(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    with Worker(CPU) as worker:
        assert worker.ask(faults.search_path).split(":")[:2] == [sysconfig.get_path("scripts"), "/usr/bin"]


def test_a_worker_that_waits_for_another_ranks_build_has_not_hung(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_LIBRARIES", [str(tmp_path)])  # so that other tests' workers do not see it
    ninja = shutil.copy(shutil.which("sleep"), tmp_path / "ninja")
    with Worker(CPU, deadline=1) as worker:
        first = worker.ask(faults.process_id)
        with subprocess.Popen([ninja, "2"]):
            assert worker.ask(faults.run_program, "sleep", "2") == 0
        assert worker.ask(faults.process_id) == first
        with pytest.raises(WorkerLostError, match="hung"):
            worker.ask(faults.run_program, "sleep", "61.5")
    assert not [other for other in psutil.process_iter(["cmdline"]) if other.info["cmdline"] == ["sleep", "61.5"]]


def test_a_device_that_starts_no_worker_is_named(monkeypatch):
    monkeypatch.setattr(workers.sys, "executable", shutil.which("false"))
    with pytest.raises(NoWorkerError, match="No worker will start on cpu: the worker exited with code 1"):
        Worker(CPU).__enter__()
