"""A card under sustained load for minutes, with a pattern in its free memory all the while."""

import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

import torch
from torch import Tensor

from ..catalog.files import MIB
from ..kernels.providers import CUBLAS, find_provider
from ..roofline.cards.soak import EccErrors, Round, Soak, judge_soak
from ..roofline.operations import Gemm
from ..roofline.profiles.profile import Skip
from .harness.case import Call, Case, Trial
from .harness.measure import Rig
from .harness.nvml import Sensors
from .harness.progress import Progress
from .harness.worker import Worker, WorkerLostError
from .suite import matmul

_LOADS = {"cuda": Gemm("bf16", 8192, 8192, 8192), "cpu": Gemm("bf16", 64, 1024, 1024)}
_SAME_WITHIN = 0.1  # products are about 1, and BF16 rounds the largest by 0.03
_FEWEST_ROUNDS = 6
_LONGEST_ROUND_SECONDS = 10
_CHUNK_BYTES = {"cuda": 256 * MIB, "cpu": 16 * MIB}
_SPARE_CHUNKS = 9  # for the load and its check
_CPU_CHUNKS = 2
_ODD_MULTIPLIER = -0x61C8864680B583EB  # 2^64 over the golden ratio, which scatters the bits of an address


def soak(worker: Worker, seconds: float, tolerance: float | None = None) -> Generator[Progress, None, Soak]:
    """Ends early if the load fails."""
    op = _LOADS[worker.device.kind]
    case = Case(op, CUBLAS, partial(matmul.prepare, op, find_provider(op.dtype, CUBLAS)), "sustained")
    length = min(seconds / _FEWEST_ROUNDS, _LONGEST_ROUND_SECONDS, worker.deadline / 4)
    before, rounds, started = _ecc_errors(worker), [], time.monotonic()
    for index in count():
        yield Progress("soaking", (time.monotonic() - started) / seconds)
        try:
            rounds.append(worker.ask(soak_round, case, index, length))
        except WorkerLostError as lost:
            rounds.append(Round(load=case.skip(lost.cause, lost.reason)))
        if isinstance(rounds[-1].load, Skip) or time.monotonic() - started >= seconds:
            break
    elapsed = round(time.monotonic() - started, 1)
    return judge_soak(worker.device, rounds, elapsed, before, _ecc_errors(worker), tolerance)


def soak_round(rig: Rig, case: Case, index: int, seconds: float) -> Round:
    def under_load(trial: Trial) -> Round:
        watched, worst = watching_every_product(trial)
        chunks = _fill_memory(rig, index)
        load = rig.check_and_time(case, watched, seconds)
        if not worst <= _SAME_WITHIN:
            load = case.skip("wrong result", f"a product differed from the first by {float(worst):.3g}")
        return Round(
            load=load, tested_bytes=sum(chunk.nbytes for chunk in chunks), wrong_words=wrong_words(chunks, index)
        )

    result = rig.attempt(case, under_load)
    return Round(load=result) if isinstance(result, Skip) else result


def watching_every_product(trial: Trial) -> tuple[Trial, Tensor]:
    """A failing card may be wrong once in thousands of calls. The tensor holds the furthest that any has strayed."""
    first = cast(Tensor, trial.calls[0]())
    worst = first.new_zeros(())

    def watched(call: Call) -> Tensor:
        product = cast(Tensor, call())
        torch.maximum(worst, torch.dist(product, first, torch.inf), out=worst)
        return product

    return replace(trial, calls=[partial(watched, call) for call in trial.calls]), worst


def pattern(words: int, chunk: int, index: int, device: torch.device) -> Tensor:
    """Each word's is a scramble of its address, so that a write to the wrong place shows. Odd rounds invert it."""
    addresses = torch.arange(chunk * words, (chunk + 1) * words, device=device)
    scrambled = addresses.add_(index // 2 << 40).mul_(_ODD_MULTIPLIER)
    return scrambled.bitwise_not_() if index % 2 else scrambled


def wrong_words(chunks: list[Tensor], index: int) -> int:
    return sum(int((chunk != pattern(len(chunk), n, index, chunk.device)).sum()) for n, chunk in enumerate(chunks))


def _fill_memory(rig: Rig, index: int) -> list[Tensor]:
    bench = rig.bench
    size = _CHUNK_BYTES[bench.device.type]
    chunks = _CPU_CHUNKS if bench.device.type == "cpu" else int(0.95 * bench.free_bytes) // size - _SPARE_CHUNKS
    return [pattern(size // 8, chunk, index, bench.device) for chunk in range(chunks)]


def _ecc_errors(worker: Worker) -> EccErrors | None:
    """Read from this process, since a card that has just failed may start no worker."""
    return Sensors((worker.device.uuid or "").removeprefix("GPU-")).ecc_errors()
