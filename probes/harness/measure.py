"""One case from start to finish: build its operands, check the answer, time it. Or say why not."""

from dataclasses import dataclass

import torch

from ...roofline.operations import beats_the_pins
from ...roofline.profile import Measurement, Skip, SkipCause
from .bench import Bench
from .case import Case
from .devices import open_bench, open_sensors
from .nvml import Sensors
from .timer import SETTLING_SHARE, Timer

_LONGEST_REASON = 200


@dataclass(frozen=True)
class Rig:
    """A device, with its timer and its sensors."""

    bench: Bench
    timer: Timer
    sensors: Sensors

    @classmethod
    def on(cls, device: torch.device) -> "Rig":
        return cls(open_bench(device), Timer(device), open_sensors(device))

    def measure(self, case: Case, pin_bandwidth: float | None = None) -> Measurement | Skip:
        if case.unsupported:
            return skip(case, "unsupported", case.unsupported)
        result = self._attempt(case)
        if isinstance(result, Skip) and result.cause == "out of memory":
            self.release()  # what earlier cases left behind may be all that is in the way
            result = self._attempt(case)
        if isinstance(result, Measurement) and pin_bandwidth and beats_the_pins(case.op, result.seconds, pin_bandwidth):
            rate, pins = case.op.traffic / result.seconds / 1e9, pin_bandwidth / 1e9
            return skip(case, "cache hit", f"{rate:,.0f} GB/s is more than the pins' {pins:,.0f}")
        return result

    def release(self) -> None:
        self.bench.clear()
        self.timer.release()

    def _attempt(self, case: Case) -> Measurement | Skip:
        try:
            return self._check_and_time(case)
        except torch.OutOfMemoryError:
            return skip(case, "out of memory", "its operands do not fit in free memory")
        except Exception as error:  # compilers, drivers and libraries each raise their own
            return skip(case, "failed", describe_error(error))

    def _check_and_time(self, case: Case) -> Measurement | Skip:
        trial = case.prepare(self.bench)
        if (error := trial.error()) > trial.tolerance:
            return skip(case, "wrong result", f"off by {error:.1%} where {trial.tolerance:.1%} is allowed")
        loop = self.timer.loop(trial.calls, eager=trial.eager)
        if case.timing == "burst":
            self.timer.rest(loop)
        with self.sensors.watch(energy=case.metered) as watch:
            timed = loop.burst() if case.timing == "burst" else loop.sustained(case.sustained_seconds)
        watts = watch.watts(SETTLING_SHARE)
        return Measurement(
            op=case.op,
            impl=case.impl,
            seconds=_significant(timed.seconds),
            source="probed",
            timing=case.timing,
            spread=round(timed.spread, 4),
            joules=_significant(watts * timed.seconds) if watts else None,
            telemetry=watch.telemetry,
        )


def skip(case: Case, cause: SkipCause, reason: str) -> Skip:
    return Skip(op=case.op, impl=case.impl, cause=cause, reason=reason)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_REASON]


def _significant(value: float) -> float:
    return float(f"{value:.5g}")
