"""What a probe of a catalog card would do, worked out on torch's meta device, where tensors take no memory."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..catalog.errors import InputError
from ..catalog.files import MIB
from ..catalog.gpus import Gpu
from ..kernels.launch import Chip, rehearse
from ..kernels.providers import TRITON
from ..roofline.operations import Operation
from ..roofline.profiles.datasheet import ideal_seconds
from ..roofline.profiles.profile import Skip, Timing
from .harness.bench import Bench
from .harness.builds import BuildNotices
from .harness.case import Case
from .harness.devices import require_tensor_cores
from .run import BURST_CASE_SECONDS
from .suite import cases_of
from .tuning.run import BRIEF_SECONDS, needs_tuning
from .tuning.targets import find_targets

_CONTEXT_BYTES = 600 * MIB  # about what CUDA and cuBLAS take before the first tensor
_CALLS_A_CASE = 12  # the check, the warm-up and the rounds, and a reference that runs in FP32
# What is left of a quick probe's 66 s on an H100 with 16 host cores, once its cases are paid for.
_START_SECONDS = 10
_COMPILE_SECONDS_A_CASE = 0.12


class PlannedCase(msgspec.Struct, frozen=True, kw_only=True):
    op: Operation
    impl: str
    timing: Timing
    peak_bytes: int
    caches_a_lap: float | None  # how many L2s of other data pass before an operand's next use
    cold: bool | None  # None where operands are meant to be warm
    seconds: float


class DryRun(msgspec.Struct, frozen=True, kw_only=True):
    gpu: str
    quick: bool
    source: str = "datasheet"
    cases: list[PlannedCase]
    providers: list[str]
    skips: list[Skip]
    tunes_first: bool
    peak_bytes: int
    free_bytes: int
    expected_seconds: float
    first_build_seconds: float  # on top of that, until the engines' libraries have built their kernels

    @property
    def warm(self) -> list[PlannedCase]:
        return [case for case in self.cases if case.cold is False]


def dry_run(gpu: Gpu, probes: Sequence[str], quick: bool, may_tune: bool = True) -> DryRun:
    if not (gpu.compute_capability and gpu.l2_bytes):
        raise InputError(f"The catalog lacks the compute capability or the L2 size of {gpu.name}.")
    require_tensor_cores(gpu.name, gpu.compute_capability)
    bench = Bench(torch.device("meta"), Chip.of(gpu), gpu.l2_bytes, gpu.memory_bytes - _CONTEXT_BYTES)
    cases = cases_of(probes, bench, "quick" if quick else "full")
    running = [case for case in cases if not case.foreseen_skip]
    # An operation's first provider stands for the rest, since the engines' libraries cannot run on the meta device.
    firsts = {case.op: case for case in reversed(running)}
    with rehearse(bench.chip, compiles=False), _Ledger() as ledger:
        built = {op: _build(firsts[op], bench, ledger) for op in dict.fromkeys(case.op for case in running)}
    planned = [_planned(case, *built[case.op], gpu, bench) for case in running]
    tunes = may_tune and needs_tuning(None, bench.chip.arch, find_targets(running, bench))
    compiling = _COMPILE_SECONDS_A_CASE * len({case.op for case in running if case.impl == TRITON})
    return DryRun(
        gpu=gpu.id,
        quick=quick,
        cases=planned,
        providers=sorted({case.impl for case in running}),
        skips=list(dict.fromkeys(case.foreseen_skip for case in cases if case.foreseen_skip)),
        tunes_first=tunes,
        peak_bytes=max((case.peak_bytes for case in planned), default=0),
        free_bytes=bench.free_bytes,
        expected_seconds=round(_START_SECONDS + BRIEF_SECONDS * tunes + compiling + sum(c.seconds for c in planned)),
        first_build_seconds=BuildNotices(case.build for case in running).seconds,
    )


class _Ledger(TorchDispatchMode):
    """Counts the bytes that meta tensors would hold."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if (
            isinstance(result, torch.Tensor)
            and result.is_meta
            and (new := result.untyped_storage()) not in self._storages
        ):
            self._storages.add(new)
            self._add(new.nbytes())
            weakref.finalize(new, self._add, -new.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _build(case: Case, bench: Bench, ledger: _Ledger) -> tuple[int, float | None]:
    """Its peak memory, and the bytes of a lap."""
    ledger.peak = ledger.held
    trial = case.prepare(bench)
    with suppress(NotImplementedError, RuntimeError):  # a reference that reads values; those take a sequence at a time
        trial.compare()
    return ledger.peak, trial.lap_bytes


def _planned(case: Case, peak_bytes: int, lap_bytes: float | None, gpu: Gpu, bench: Bench) -> PlannedCase:
    held = case.sustained_seconds if case.timing == "sustained" else 0
    return PlannedCase(
        op=case.op,
        impl=case.impl,
        timing=case.timing,
        peak_bytes=peak_bytes,
        caches_a_lap=None if lap_bytes is None else round(lap_bytes / bench.cache_bytes, 2),
        cold=None if lap_bytes is None else lap_bytes >= bench.cold_bytes,
        seconds=round(BURST_CASE_SECONDS + held + _CALLS_A_CASE * ideal_seconds(case.op, gpu), 3),
    )
