"""The worker's own side: `python -m roofcast.probes.harness.serve DEVICE SOCKET`."""

import ctypes
import logging
import pickle
import resource
import signal
import socket
import sys

import torch

from .devices import describe
from .measure import Rig, describe_error

_PR_SET_PDEATHSIG = 1


def serve(device: torch.device, channel: socket.socket) -> None:
    """Each reply is a result, and why this process cannot go on, if it cannot."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung kernel must not outlive the run
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of gigabytes would outlast the deadline
    requests = channel.makefile("rb")
    try:
        rig = Rig.on(device)
        result: object = describe(device, rig.sensors), rig.bench
        while True:
            channel.sendall(pickle.dumps((result, None)))
            function, arguments, options = pickle.load(requests)
            result = function(rig, *arguments, **options)
            torch.randn(1, device=device).item()  # after a bad memory access, CUDA refuses all further work
    except Exception as error:
        logging.exception("The worker cannot go on")
        channel.sendall(pickle.dumps((None, describe_error(error))))


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    serve(torch.device(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
