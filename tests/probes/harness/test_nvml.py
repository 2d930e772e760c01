from types import SimpleNamespace

import pynvml
import pytest
import torch

from roofcast.probes.harness.devices import describe, open_sensors
from roofcast.probes.harness.nvml import Sensors, Watch
from roofcast.probes.run import new_profile
from roofcast.roofline.profiles.profile import Device, Telemetry

H100 = {
    "MemoryBusWidth": 5120,
    "MaxClockInfo": {pynvml.NVML_CLOCK_SM: 1980, pynvml.NVML_CLOCK_MEM: 2619},
    "ClockInfo": {pynvml.NVML_CLOCK_SM: 1380, pynvml.NVML_CLOCK_MEM: 2619},
    "EccMode": [1, 1],
    "EnforcedPowerLimit": 700_000,
    "ComputeRunningProcesses": ["this one", "another"],
    "CurrentClocksEventReasons": 0x4 | 0x40 | 0x1,
    "FieldValues": [SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=699_000))],
    "PowerUsage": 300_000,
    "Temperature": 61,
}


def test_facts_and_the_warning_about_another_process(driver):
    driver(H100)
    device = Device(name="card", **Sensors("abc").facts())
    assert device.pin_bandwidth == pytest.approx(3352e9, rel=1e-3)
    assert (device.ecc, device.power_limit_w, device.pcie_width, device.other_processes) == (True, 700, None, 1)
    assert "1 other process" in new_profile(device, [], quick=True).warnings[0]


def test_a_watch_reads_the_card_even_if_the_work_is_over_at_once(driver):
    driver(H100)
    with Sensors("abc").watch() as watch:
        pass
    expected = Telemetry(sm_mhz=1380, memory_mhz=2619, power_w=699, temperature_c=61, throttle=("power cap", "thermal"))
    assert watch.telemetry == expected


def test_an_old_driver_answers_under_old_names(driver):
    driver({"CurrentClocksThrottleReasons": 0x80, "PowerUsage": 250_000})
    assert Sensors("abc").telemetry() == Telemetry(power_w=250, throttle=("power brake",))


@pytest.mark.parametrize(("answers", "uuid"), [({}, "abc"), (H100, "another card"), (H100, None)])
def test_what_is_not_known_is_none(driver, answers, uuid):
    driver(answers)
    assert set(Sensors(uuid).facts().values()) == {None}
    assert Sensors(uuid).telemetry() == Telemetry()


@pytest.mark.parametrize(
    ("name", "uuid", "named"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "def", "3g.40gb"),
        ("NVIDIA H100 80GB HBM3", "def", "3g.40gb"),
        ("NVIDIA H100 80GB HBM3", "abc", "60sm.40gb"),
    ],
)
def test_a_mig_slice_is_named_as_one_and_has_no_claim_to_the_whole_card(driver, monkeypatch, name, uuid, named):
    sliced = {
        "MigMode": [1, 1],
        "DeviceHandleFromMigDeviceHandle": "card",
        "Name": "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
        "ComputeRunningProcesses": lambda handle: ["this one"] + ["a neighbour"] * (handle == "card"),
        "TotalEnergyConsumption": 1000,
    }
    driver(H100 | sliced)
    sizes = {"total_memory": int(39.6 * 2**30), "multi_processor_count": 60, "L2_cache_size": 25 * 2**20}
    card = SimpleNamespace(name=name, uuid=uuid, major=9, minor=0, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    sensors = open_sensors(torch.device("cuda", 0))
    device = describe(torch.device("cuda", 0), sensors)
    assert device.name == f"NVIDIA H100 80GB HBM3 MIG {named}"
    assert device.gpu_id == {"3g.40gb": "h100-sxm-mig-3g.40gb", "60sm.40gb": None}[named]
    assert (device.pin_bandwidth, device.power_limit_w, device.other_processes or 0) == (None, 700, 0)
    with sensors.watch(energy=True) as watch:
        pass
    assert (watch.telemetry.temperature_c, watch.energy) == (61, [])


def test_power_comes_from_whole_ticks_of_the_energy_counter():
    readings = [(poll * 0.02, 1000 + 50 * ((poll + 3) // 5)) for poll in range(74)]  # 50 J every 0.1 s
    assert Watch(energy=readings).watts(1 / 3) == pytest.approx(500)
    assert Watch(energy=readings[:6]).watts(1 / 3) is None


@pytest.mark.gpu
def test_the_real_driver_knows_the_card_that_torch_sees():
    card = torch.device("cuda", 0)
    device = describe(card, open_sensors(card))
    assert device.versions["driver"]
    assert device.pin_bandwidth is None or 1e11 < device.pin_bandwidth < 3e13
