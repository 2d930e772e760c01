"""One case from start to finish: build its operands, check the answer, time it, check again. Or say why not."""

import logging
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from ...kernels.settings import Settings, using
from ...roofline.operations import is_cache_hit
from ...roofline.profiles.profile import Measurement, Skip
from .bench import Bench
from .case import Case, Trial
from .devices import open_bench, open_sensors
from .host import HOST
from .nvml import Sensors
from .timer import SETTLING_SHARE, Timer

Result = TypeVar("Result")

_LONGEST_REASON = 500
_COMPLAINT = re.compile(r"(?i)\b(error|fatal)\s*:|not found|cannot find|undefined reference")


@dataclass(frozen=True)
class Rig:
    """A device, with its timer and its sensors."""

    bench: Bench
    timer: Timer
    sensors: Sensors

    @classmethod
    def on(cls, device: torch.device) -> "Rig":
        return cls(open_bench(device), Timer(device), open_sensors(device))

    def measure(
        self, case: Case, pin_bandwidth: float | None = None, settings: Settings | None = None
    ) -> Measurement | Skip:
        with using(settings or {}), HOST.measuring():
            result = self.attempt(case, lambda trial: self.check_and_time(case, trial))
        if isinstance(result, Measurement) and pin_bandwidth and is_cache_hit(case.op, result.seconds, pin_bandwidth):
            rate, pins = case.op.cold_bytes / result.seconds / 1e9, pin_bandwidth / 1e9
            return case.skip("cache hit", f"{rate:,.0f} GB/s is more than the pin bandwidth, {pins:,.0f}")
        return result

    def attempt(self, case: Case, use: Callable[[Trial], Result]) -> Result | Skip:
        """Prepare a case and use it, with whatever goes wrong turned into a skip."""
        if case.foreseen_skip:
            return case.foreseen_skip
        for _ in range(2):
            try:
                return use(case.prepare(self.bench))
            except torch.OutOfMemoryError:
                pass
            except Exception as error:  # compilers, drivers and libraries each raise their own
                logging.exception("%s failed at %s", case.label, case.op)
                return case.skip("failed", describe_error(error))
            self.release()  # what earlier cases left behind may be all that is in the way
        return case.skip("out of memory", "its operands do not fit in free memory")

    def check_and_time(self, case: Case, trial: Trial, seconds: float | None = None) -> Measurement | Skip:
        """`seconds` lengthens a sustained run."""
        if wrong := wrong_result(case, trial.error(), trial.tolerance):
            return wrong
        loop = self.timer.loop(trial.calls, eager=trial.eager)
        trial.reset(loop.output())
        if case.timing == "burst":
            self.timer.rest(loop)
        with self.sensors.watch(energy=case.metered) as watch:
            timed = loop.burst() if case.timing == "burst" else loop.sustained(seconds or case.sustained_seconds)
        # A race may show only when calls follow one another closely, and a weak card only when it is hot.
        if wrong := wrong_result(case, trial.error_of(loop.output()), trial.tolerance, " while it was timed"):
            return wrong
        watts = watch.watts(SETTLING_SHARE)
        return Measurement(
            op=case.op,
            impl=case.impl,
            seconds=significant(timed.seconds),
            source="probed",
            timing=case.timing,
            spread=round(timed.spread, 4),
            joules=significant(watts * timed.seconds) if watts else None,
            telemetry=watch.telemetry,
            method=case.method,
        )

    def link_facts(self) -> dict[str, int | None]:
        """Fields of `Device`."""
        facts = self.sensors.facts()
        return {name: facts[name] for name in ("pcie_generation", "pcie_width")}

    def release(self) -> None:
        self.bench.clear()
        self.timer.release()


def wrong_result(case: Case, error: float, tolerance: float, when: str = "") -> Skip | None:
    if error <= tolerance:
        return None
    how = f"off by {error:.1%}" if error < 1e3 else "nothing like the reference"
    return case.skip("wrong result", f"{how}{when}, where {tolerance:.1%} is allowed")


def describe_error(error: BaseException) -> str:
    """One line that gives the cause. A compiler's is buried among its commands, and Triton's follows the source."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_REASON:
        lines = str(error).strip().splitlines()
        cause = next(filter(_COMPLAINT.search, lines), lines[-1])
        text = textwrap.shorten(cause if cause == lines[0] else f"{lines[0]} ... {cause}", _LONGEST_REASON)
    return f"{type(error).__name__}: {text}"


def significant(value: float) -> float:
    return float(f"{value:.5g}")
