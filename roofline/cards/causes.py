"""What a profile's device facts and telemetry say might be slowing a card."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Literal

import msgspec

from ..profiles.datasheet import datasheet_of
from ..profiles.profile import Device, Profile, Throttle
from .conditions import usual_power_limit

Resource = Literal["compute", "memory", "link"]

_CARD: tuple[Resource, ...] = ("compute", "memory")
_NOTICEABLY_LESS = 0.97
_HOT_C = 87  # about where data-centre cards begin to slow themselves
_UNSTEADY_SPREAD = 0.1
_GDDR6_CARDS = ((7, 5), (8, 6), (8, 9))  # by compute capability. HBM and GDDR7 have spare bits for ECC


class Suspect(msgspec.Struct, frozen=True):
    name: str
    evidence: str
    advice: str
    slows: tuple[Resource, ...]
    is_fault: bool = True  # worth a remark even where nothing falls short
    is_selective: bool = False  # it can slow some kernels and leave others that use the same resource


def suspects(profile: Profile, reference: Profile | None) -> list[Suspect]:
    """The possible causes of a slow card, the most telling first."""
    device = profile.device
    theirs = reference.device if reference else Device(name=device.name)
    faults = [*_sharing(profile), *_power(profile, theirs), *_heat(profile), *_clocks(profile, theirs), *_link(device)]
    found = [*faults, *_ecc(device, theirs), *_software(device, theirs)]
    if reference and is_tuned_otherwise(profile, reference):
        evidence, advice = "Its kernels lacked the reference's tuned settings.", "Run `roofcast tune`, and probe again."
        found.append(Suspect("tuning", evidence, advice, _CARD, is_fault=False, is_selective=True))
    # A healthy card meets its power cap too, so that explains a shortfall only when no fault does.
    if not any("compute" in suspect.slows for suspect in faults) and (capped := _throttled(profile, "power cap")):
        advice = "If a second probe agrees, this chip needs more power than most: check its cooling, or exchange it."
        found.append(Suspect("power cap", f"It ran at its usual power cap in {capped}.", advice, ("compute",), False))
    return found


def is_tuned_otherwise(profile: Profile, reference: Profile) -> bool:
    return any(profile.tuned_settings.get(regime) != setting for regime, setting in reference.tuned_settings.items())


def _throttled(profile: Profile, *reasons: Throttle) -> str | None:
    states = Counter([row.telemetry.throttle for row in profile.measurements if row.telemetry])
    held = sum(timings for throttle, timings in states.items() if set(throttle).intersection(reasons))
    return f"{held:,} of {states.total():,} timings" if held else None


def _is_less(value: float | None, usual: float | None) -> bool:
    return bool(value and usual and value < _NOTICEABLY_LESS * usual)


def _sharing(profile: Profile) -> Iterator[Suspect]:
    spreads = [row.spread for row in profile.measurements if row.spread is not None]
    advice = "Stop whatever else is running, and probe again."
    if others := profile.device.other_processes:
        evidence = f"{others:,} other {'process was' if others == 1 else 'processes were'} using the card."
        yield Suspect("another process", evidence, advice, (*_CARD, "link"), is_selective=True)
    elif spreads and median(spreads) > _UNSTEADY_SPREAD:  # a container may hide its neighbours
        evidence = f"Timings were unsteady, varying by {median(spreads):.0%}, as when the device is shared."
        yield Suspect("another process", evidence, advice, (*_CARD, "link"), is_selective=True)


def _power(profile: Profile, reference: Device) -> Iterator[Suspect]:
    device = profile.device
    usual = max(reference.power_limit_w or 0, usual_power_limit(device) or 0)
    if _is_less(device.power_limit_w, usual):
        evidence = f"The power limit is {device.power_limit_w:,.0f} W, not {usual:,.0f} W."
        yield Suspect("power cap", evidence, f"Raise it: nvidia-smi --power-limit={usual:.0f}", _CARD)
    if braked := _throttled(profile, "power brake"):
        evidence = f"The power supply made the card slow down (a power brake) in {braked}."
        yield Suspect("power supply", evidence, "Check the supply and its cables.", _CARD)


def _heat(profile: Profile) -> Iterator[Suspect]:
    hottest = max((row.telemetry.temperature_c or 0 for row in profile.measurements if row.telemetry), default=0)
    advice = "Check the fans, the airflow and the inlet temperature."
    if slowed := _throttled(profile, "thermal"):
        reached = f", and reached {hottest} °C" if hottest else ""
        yield Suspect("heat", f"The card slowed itself to cool down in {slowed}{reached}.", advice, _CARD)
    elif hottest >= _HOT_C:
        yield Suspect("heat", f"The card reached {hottest} °C.", advice, _CARD)
    elif (slowed := _throttled(profile, "hardware slowdown")) and not _throttled(profile, "power brake"):
        evidence = f"The hardware cut its clock in {slowed}, as it does for heat or a weak supply."
        yield Suspect("hardware slowdown", evidence, "Check the cooling and the power cables.", _CARD)


def _clocks(profile: Profile, reference: Device) -> Iterator[Suspect]:
    device = profile.device
    states = [row.telemetry for row in profile.measurements if row.telemetry]
    cores = max((state.sm_mhz or 0 for state in states), default=0) or device.max_sm_mhz
    memory = max((state.memory_mhz or 0 for state in states), default=0) or device.max_memory_mhz
    advice = "Undo any lock: nvidia-smi --reset-gpu-clocks; nvidia-smi --reset-memory-clocks"
    is_set = _throttled(profile, "application clocks") or not _throttled(profile, "power cap", "thermal")
    if is_set and _is_less(cores, usual := reference.max_sm_mhz or device.max_sm_mhz):
        evidence = f"The cores never ran above {cores:,} MHz, of {usual:,}."
        yield Suspect("low clocks", evidence, advice, _CARD, is_fault=False)
    if _is_less(memory, usual := reference.max_memory_mhz or device.max_memory_mhz):
        evidence = f"The memory never ran above {memory:,} MHz, of {usual:,}."
        yield Suspect("low memory clock", evidence, advice, ("memory",), is_fault=False)


def _link(device: Device) -> Iterator[Suspect]:
    """Faults of the PCIe link, judged by the datasheet, since the driver's maximum already allows for the slot."""
    card = datasheet_of(device)
    generation = card.pcie_generation if card else device.max_pcie_generation
    width = card.pcie_width if card else device.max_pcie_width
    advice = "Check the slot, any riser, and the BIOS settings."
    if _is_less(device.pcie_width, width):
        yield Suspect("narrow PCIe link", f"The PCIe link is x{device.pcie_width}, not x{width}.", advice, ("link",))
    if _is_less(device.pcie_generation, generation):  # an idle link slows down by itself, so this may be no fault
        evidence = f"The link ran at PCIe {device.pcie_generation}.0, not {generation}.0."
        yield Suspect("slow PCIe link", evidence, advice, ("link",), is_fault=False)


def _ecc(device: Device, reference: Device) -> Iterator[Suspect]:
    card = datasheet_of(device)
    has_a_cost = card.ecc is not None if card else device.compute_capability in _GDDR6_CARDS
    if has_a_cost and device.ecc and not reference.ecc:
        evidence = f"ECC is on, and for the reference it {'was' if reference.ecc is False else 'may have been'} off."
        advice = "ECC costs GDDR6 memory some bandwidth. Check against a profile made with it on."
        yield Suspect("ECC", evidence, advice, ("memory",), is_fault=False)


def _software(device: Device, reference: Device) -> Iterator[Suspect]:
    before = reference.versions
    changed = [
        f"{name} {now} (was {before[name]})" for name, now in device.versions.items() if before.get(name, now) != now
    ]
    if changed:
        advice = "Probe with the reference's versions, to tell the software from the card."
        yield Suspect(
            "software",
            f"It ran with {', '.join(changed)}.",
            advice,
            (*_CARD, "link"),
            is_fault=False,
            is_selective=True,
        )
