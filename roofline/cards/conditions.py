"""What besides the silicon shapes a measurement: ECC, power limit, clocks, link and software."""

from collections.abc import Mapping

from ...catalog.gpus import load_gpus, slug
from ..profiles.datasheet import datasheet_of
from ..profiles.profile import Device

# One card has more of these than another by design, so they are worth a remark only between cards of a kind.
_BY_DESIGN = ("Power limit", "Highest clocks", "PCIe link")


def conditions(device: Device) -> dict[str, str]:
    """The conditions that were recorded for the device, as text by name."""
    clocks = device.max_sm_mhz and device.max_memory_mhz
    link = device.pcie_generation and device.pcie_width
    known = {
        "ECC": device.ecc is not None and ("on" if device.ecc else "off"),
        "Power limit": device.power_limit_w and f"{device.power_limit_w:,.0f} W",
        "Highest clocks": clocks and f"{device.max_sm_mhz:,} MHz, memory {device.max_memory_mhz:,}",
        "PCIe link": link and f"{device.pcie_generation}.0 x{device.pcie_width}",
        **{f"Version of {name}": version for name, version in device.versions.items()},
    }
    return {name: value for name, value in known.items() if isinstance(value, str)}


def same_kind(one: Device, other: Device) -> bool:
    if one.gpu_id and other.gpu_id:
        return one.gpu_id == other.gpu_id
    return slug(one.name) == slug(other.name)


def kind_of(device: Device) -> str:
    """The catalog's name for the card, or else the driver's."""
    known = load_gpus().get(device.gpu_id or "")
    return known.name if known else device.name


def usual_power_limit(device: Device) -> float | None:
    datasheet = datasheet_of(device)
    return device.default_power_limit_w or (datasheet.tdp_w if datasheet else None)


def differences(devices: Mapping[str, Device]) -> list[str]:
    """A sentence for each condition that was not the same on all of the named devices."""
    recorded = {name: conditions(device) for name, device in devices.items()}
    sentences = []
    for condition in dict.fromkeys(condition for known in recorded.values() for condition in known):
        values = {name: known[condition] for name, known in recorded.items() if condition in known}
        unlike = [
            name
            for name in values
            if any(
                values[name] != values[other]
                and (condition not in _BY_DESIGN or same_kind(devices[name], devices[other]))
                for other in values
            )
        ]
        if unlike:
            sentences.append(f"{condition} differs: {'; '.join(f'{values[name]} for {name}' for name in unlike)}.")
    return sentences
