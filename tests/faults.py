"""Cases that go wrong in a worker. They stand in a module of their own so that the worker can import them."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import torch

from roofcast.probes.harness.case import Case, Trial
from roofcast.roofline.operations import Read


def case(prepare, size, impl="made up", **options):
    return Case(Read("fp32", size), impl, prepare, **options)


def sound(bench):
    return Trial.against(lambda: torch.ones(4), [lambda: torch.ones(4)])


def wrong(bench):
    return Trial.against(lambda: torch.ones(4), [lambda: torch.zeros(4)])


def raises(bench):
    return 1 / 0


def segfault(bench):
    print("about to read address 0", file=sys.stderr, flush=True)
    ctypes.string_at(0)


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def poison(bench):
    """As after a bad memory access on a card, all later work fails too."""

    def refuse(*arguments, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.randn = refuse
    refuse()


def signal_the_parent(number, bench):
    os.kill(os.getppid(), number)
    time.sleep(60)


def process_id(rig):
    return os.getpid()


def run_program(rig, *command):
    return subprocess.run(command).returncode


def fails_to_build(bench):
    """As FlashInfer reports it: the cause lies between a long command and ninja's last words."""
    command = "nvcc " + "-I/some/folder " * 60
    raise RuntimeError(
        f"Ninja build failed. Ninja output:\n[1/3] {command}\nkernel.cu(7): error: no such type\nninja: build stopped."
    )


def search_path(rig):
    return os.environ["PATH"]
