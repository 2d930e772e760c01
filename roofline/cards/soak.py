"""What a long run under load says of a card: whether it stays right, and stays fast."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from statistics import median
from typing import TypeVar

import msgspec

from ..profiles.profile import Device, Measurement, Profile, Skip
from .causes import Suspect, suspects

Sample = TypeVar("Sample")

_ALLOWED_DRIFT = 0.05
_FEWEST_ROUNDS = 3


class EccErrors(msgspec.Struct, frozen=True):
    """The counts of ECC errors since the driver was loaded."""

    corrected: int
    uncorrected: int


class Round(msgspec.Struct, frozen=True, kw_only=True):
    """One round of a soak: write a pattern over the free memory, run a matmul for some seconds, read it back."""

    load: Measurement | Skip
    tested_bytes: int = 0
    wrong_words: int = 0


class Drift(msgspec.Struct, frozen=True):
    """Medians over the first and the last third of the rounds."""

    first: float
    last: float

    @property
    def change(self) -> float:
        return self.last / self.first - 1


class Soak(msgspec.Struct, frozen=True, kw_only=True):
    healthy: bool
    device: Device
    seconds: float
    faults: list[str]
    causes: list[Suspect]
    remarks: list[str]
    rate: Drift | None  # FLOP/s
    sm_mhz: Drift | None
    memory_mhz: Drift | None
    temperature_c: Drift | None
    power_w: Drift | None
    ecc_before: EccErrors | None
    ecc_after: EccErrors | None
    rounds: list[Round]


def judge_soak(
    device: Device,
    rounds: list[Round],
    seconds: float,
    ecc_before: EccErrors | None,
    ecc_after: EccErrors | None,
    tolerance: float | None = None,
) -> Soak:
    loads = [each.load for each in rounds if isinstance(each.load, Measurement)]
    states = [load.telemetry for load in loads if load.telemetry]
    rate = _drift(loads, lambda load: load.op.flops / load.seconds)
    faults, remarks = list(_wrong_answers(rounds)), []
    # A CPU shares its cores with whatever else runs, so its drift is judged only on request.
    allowed = tolerance or (None if device.kind == "cpu" else _ALLOWED_DRIFT)
    fall = -rate.change if rate else 0.0
    if slowed := allowed is not None and fall > allowed:
        faults.append(f"The matmul rate fell by {fall:.1%}, where {allowed:.1%} is allowed.")
    if rate is None:
        remarks.append(f"Measuring drift needs at least {_FEWEST_ROUNDS} rounds, and only {len(loads)} ran.")
    if not (ecc_before and ecc_after):
        remarks.append("The driver gave no ECC counts.")
    else:
        if (uncorrected := ecc_after.uncorrected - ecc_before.uncorrected) > 0:
            faults.append(f"ECC met {uncorrected:,} error(s) that it could not correct.")
        if (corrected := ecc_after.corrected - ecc_before.corrected) > 0:
            remarks.append(f"ECC corrected {corrected:,} error(s). Soak again: a count that keeps rising is a fault.")
    found = suspects(Profile(created=datetime.now(UTC), device=device, measurements=loads), None)
    causes = [suspect for suspect in found if slowed and "compute" in suspect.slows]
    return Soak(
        healthy=not faults,
        device=device,
        seconds=seconds,
        faults=faults,
        causes=causes,
        remarks=remarks + [suspect.evidence for suspect in found if suspect.is_fault and suspect not in causes],
        rate=rate,
        sm_mhz=_drift(states, lambda state: state.sm_mhz),
        memory_mhz=_drift(states, lambda state: state.memory_mhz),
        temperature_c=_drift(states, lambda state: state.temperature_c),
        power_w=_drift(states, lambda state: state.power_w),
        ecc_before=ecc_before,
        ecc_after=ecc_after,
        rounds=rounds,
    )


def _wrong_answers(rounds: Sequence[Round]) -> Iterator[str]:
    if wrong := sum(each.wrong_words for each in rounds):
        yield f"{wrong:,} word(s) of memory did not hold what was written to them."
    for number, each in enumerate(rounds, start=1):
        if isinstance(each.load, Skip):
            yield f"The load ended in round {number:,} ({each.load.cause}: {each.load.reason})."


def _drift(samples: Sequence[Sample], reading: Callable[[Sample], float | None]) -> Drift | None:
    values = [value for sample in samples if (value := reading(sample))]
    third = len(values) // _FEWEST_ROUNDS
    return Drift(median(values[:third]), median(values[-third:])) if third else None
