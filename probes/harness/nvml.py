"""What the driver says of a card. It is only ever read, and any field may be missing."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pynvml

from ...catalog.gpus import MIG
from ...roofline.cards.soak import EccErrors
from ...roofline.profiles.profile import Telemetry, Throttle

_POLL_SECONDS = 0.02
_INSTANT_POWER_FIELD = 186  # plain power usage is a one-second average
_THROTTLE_BITS: dict[Throttle, int] = {
    "application clocks": 0x2,
    "power cap": 0x4,
    "hardware slowdown": 0x8,
    "thermal": 0x20 | 0x40,
    "power brake": 0x80,
}


@dataclass
class Watch:
    """The card's state while something ran."""

    telemetry: Telemetry | None = None  # the latest reading
    energy: list[tuple[float, float]] = field(default_factory=list)  # when, and the counter in joules

    def watts(self, settling_share: float) -> float | None:
        """From the first tick of the energy counter after settling, to the last."""
        settled = self.energy[int(len(self.energy) * settling_share) :]
        ticks = [later for earlier, later in pairwise(settled) if later[1] != earlier[1]]
        if len(ticks) < 2:
            return None
        (start, joules_before), (end, joules_after) = ticks[0], ticks[-1]
        return (joules_after - joules_before) / (end - start)


class Sensors:
    """One card, found by its UUID because NVML and CUDA number cards differently. With no UUID, nothing is known."""

    def __init__(self, uuid: str | None) -> None:
        self._handle = self._slice = None
        if uuid:
            _ask("nvmlInit")
            self._handle = _ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}")
            if self._handle is None:
                self._slice = _ask("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")
            if self._slice is not None:  # clocks, power and temperature are the whole card's
                self._handle = _ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", self._slice)
        # CUDA gives a MIG slice its own UUID or its card's, by version. With MIG on, only slices run kernels.
        self.is_slice = self._slice is not None or bool((self._get("MigMode") or [False])[0])

    @property
    def slice_profile(self) -> str | None:
        """Such as `1g.10gb`."""
        name = None if self._slice is None else _ask("nvmlDeviceGetName", self._slice)
        return (name or "").partition(MIG)[2] or None

    @property
    def driver_version(self) -> str | None:
        return None if self._handle is None else _ask("nvmlSystemGetDriverVersion")

    def facts(self) -> dict[str, Any]:
        """Fields of `Device`."""
        bus_bits, memory_mhz = self._get("MemoryBusWidth"), self._get("MaxClockInfo", pynvml.NVML_CLOCK_MEM)
        ecc = self._get("EccMode")
        if not self.is_slice:
            processes = self._get("ComputeRunningProcesses")
        else:  # it has only a share of the bus, and the other slices' processes do not share its SMs
            bus_bits, processes = None, self._slice and _ask("nvmlDeviceGetComputeRunningProcesses", self._slice)
        return {
            "pin_bandwidth": bus_bits / 8 * memory_mhz * 2e6 if bus_bits and memory_mhz else None,
            "ecc": None if ecc is None else bool(ecc[0]),
            "power_limit_w": _thousandths(self._get("EnforcedPowerLimit")),
            "default_power_limit_w": _thousandths(self._get("PowerManagementDefaultLimit")),
            "max_sm_mhz": self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM),
            "max_memory_mhz": memory_mhz,
            "pcie_generation": self._get("CurrPcieLinkGeneration"),
            "pcie_width": self._get("CurrPcieLinkWidth"),
            "max_pcie_generation": self._get("MaxPcieLinkGeneration"),
            "max_pcie_width": self._get("MaxPcieLinkWidth"),
            # Counted, not matched by id: a container numbers its processes differently. One of them is this one.
            "other_processes": None if processes is None else max(len(processes) - 1, 0),
        }

    def ecc_errors(self) -> EccErrors | None:
        kinds = pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        counts = [self._get("TotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC) for kind in kinds]
        return None if None in counts else EccErrors(*counts)

    def telemetry(self) -> Telemetry:
        reasons = self._get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._get("CurrentClocksThrottleReasons") or 0  # its name in older drivers
        return Telemetry(
            sm_mhz=self._get("ClockInfo", pynvml.NVML_CLOCK_SM),
            memory_mhz=self._get("ClockInfo", pynvml.NVML_CLOCK_MEM),
            power_w=self._power(),
            temperature_c=self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            throttle=tuple(name for name, bits in _THROTTLE_BITS.items() if reasons & bits),
        )

    @contextmanager
    def watch(self, *, energy: bool = False) -> Iterator[Watch]:
        """Read the card from another thread, at once and then steadily, until the block ends."""
        watch, done = Watch(), threading.Event()
        energy = energy and not self.is_slice  # the counter takes in the other slices' work

        def poll() -> None:
            while self._handle is not None:
                watch.telemetry = self.telemetry()
                if energy and (joules := _thousandths(self._get("TotalEnergyConsumption"))) is not None:
                    watch.energy.append((time.perf_counter(), joules))
                if done.wait(_POLL_SECONDS):
                    return

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield watch
        finally:
            done.set()
            thread.join()

    def _power(self) -> float | None:
        fields = self._get("FieldValues", [_INSTANT_POWER_FIELD])
        is_known = fields is not None and fields[0].nvmlReturn == pynvml.NVML_SUCCESS
        return _thousandths(fields[0].value.uiVal if is_known else self._get("PowerUsage"))

    def _get(self, what: str, *arguments: object) -> Any:
        return None if self._handle is None else _ask(f"nvmlDeviceGet{what}", self._handle, *arguments)


def _ask(function: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError):  # refused by the driver, or unknown to these bindings
        return None


def _thousandths(reading: int | None) -> float | None:
    return None if reading is None else reading / 1000
