"""The child process that runs every kernel, so that a crash or a hang costs one case and not the run.

It is a plain subprocess: CUDA does not survive a fork, and multiprocessing's spawn would run the caller's script again.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, get_args

import psutil
import torch

from ...catalog.errors import InputError
from ...catalog.files import home
from ...kernels.toolchain import Library, search_path
from ...roofline.profiles.profile import Device
from .bench import Bench
from .log import WorkerLog
from .measure import Rig

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DEADLINE_SECONDS = 90.0  # with a new worker's start, a hang costs under two minutes

_LONGEST_BUILD_SECONDS = 1200
_POLL_SECONDS = 0.5
_DYING_SECONDS = 10
_STARTS = 3
_LAST_WORDS = 400
_LIBRARIES = get_args(Library)


class WorkerLostError(Exception):
    def __init__(self, cause: Literal["crashed", "hung"], reason: str) -> None:
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason


class NoWorkerError(InputError):
    """The device cannot be opened, or no longer."""


class Worker:
    """Runs functions on a device's `Rig` in a child process, which is replaced whenever it is lost.

    `device` and `bench` describe what the first child found. This process never opens the card.
    """

    device: Device
    bench: Bench
    log: WorkerLog

    def __init__(
        self, target: torch.device, deadline: float | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self.deadline = deadline or DEADLINE_SECONDS
        self._target, self._environment = target, environment or {}
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        self.log = WorkerLog()
        try:
            self._child, (self.device, self.bench) = self._start()
        except NoWorkerError as error:  # so there will be no profile to keep the log beside
            with closing(self.log):
                self.log.keep_in(path := home() / "worker.log")
            raise NoWorkerError(f"{error} What it printed is in {path}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.log.close()

    def ask(
        self,
        function: Callable[Concatenate[Rig, Arguments], Result],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        """`function(rig, ...)` in the child. Raises WorkerLostError, or NoWorkerError if no new child will start."""
        request = pickle.dumps((function, arguments, options))
        if self._child is None:
            self._child, _ = self._start()
        try:
            result: Result = self._child.exchange(request, self.deadline)
        except BaseException:
            self.stop()
            raise
        finally:
            self.log.flush()
        return result

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _start(self) -> tuple["_Child", tuple[Device, Bench]]:
        for _ in range(_STARTS):
            child = _Child(self._target, self._environment, self.log)
            try:
                return child, child.exchange(b"", max(self.deadline, DEADLINE_SECONDS))
            except BaseException as error:
                child.kill()
                if not isinstance(error, WorkerLostError):
                    raise
                reason = error.reason
        raise NoWorkerError(f"No worker will start on {self._target}: {reason}. Check the device with nvidia-smi.")


class _Child:
    def __init__(self, target: torch.device, environment: Mapping[str, str], log: WorkerLog) -> None:
        self._channel, theirs = socket.socketpair()
        self._log = log
        log.write(f"A worker started on {target} at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC.")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serve", str(target), str(theirs.fileno())],
                env={**os.environ, "PATH": search_path(), "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                stdin=subprocess.DEVNULL,
                stdout=log.spool,  # libraries print, and standard output is for results
                stderr=log.spool,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that its compilers die with it, and Ctrl-C reaches only the parent
            )

    def exchange(self, request: bytes, deadline: float) -> Any:
        logged = self._log.size
        self._channel.settimeout(deadline)
        try:
            self._channel.sendall(request)
            self._await_reply(deadline)
            with self._channel.makefile("rb") as replies:
                result, failure = pickle.load(replies)
        except TimeoutError:
            raise WorkerLostError("hung", f"no answer in {deadline:g} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerLostError("crashed", self._how_it_died(logged)) from None
        if failure:
            raise WorkerLostError("crashed", failure)
        return result

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot die
            self._process.wait(_DYING_SECONDS)
        self._channel.close()

    def _await_reply(self, deadline: float) -> None:
        """The clock starts again while a library builds its kernels, which takes minutes the first time."""
        started = counted_from = time.monotonic()
        while not select.select([self._channel], [], [], _POLL_SECONDS)[0]:
            now = time.monotonic()
            if self._process.poll() is not None:
                raise EOFError
            if now - started < _LONGEST_BUILD_SECONDS and _a_library_is_building():
                counted_from = now
            if now - counted_from > deadline:
                raise TimeoutError

    def _how_it_died(self, logged: int) -> str:
        try:
            code = self._process.wait(_DYING_SECONDS)
        except subprocess.TimeoutExpired:
            return "the worker stopped answering"
        how = f"exited with code {code}" if code >= 0 else f"got signal {-code} ({signal.strsignal(-code)})"
        last_words = textwrap.shorten(self._log.last_line(logged), _LAST_WORDS)
        return f"the worker {how} after: {last_words}" if last_words else f"the worker {how}"


def _a_library_is_building() -> bool:
    """Anywhere on the host, since ranks wait on a lock while one builds for all. Humming keeps its compiler alive."""
    for process in psutil.process_iter(["name", "cmdline", "status"]):
        name, command, status = process.info["name"], " ".join(process.info["cmdline"] or ()), process.info["status"]
        if name == "ninja" and any(library in command for library in _LIBRARIES):
            return True
        if name == "nvrtc_compile" and status == psutil.STATUS_RUNNING:
            return True
    return False
