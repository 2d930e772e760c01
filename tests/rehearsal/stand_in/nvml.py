"""NVML's answers for the stand-in card. It refuses every other question, as a driver may."""

import pynvml

MHZ, WATTS = 2000, 300


def install(card):
    gpu = card.gpu
    answers = {
        "Count": 1,
        "HandleByIndex": "card",
        "HandleByUUID": "card",
        "Name": gpu.names[0],
        "MemoryBusWidth": round(8 * gpu.bandwidth / (2e6 * MHZ)),
        "MaxClockInfo": MHZ,
        "ClockInfo": MHZ,
        "EnforcedPowerLimit": 1000 * gpu.tdp_w,
        "PowerManagementDefaultLimit": 1000 * gpu.tdp_w,
        "PowerUsage": 1000 * WATTS,
        "Temperature": 50,
        "CurrentClocksEventReasons": 0,
        "ComputeRunningProcesses": ["this one"],
        "TotalEccErrors": 0,
        "CurrPcieLinkGeneration": gpu.pcie_generation,
        "CurrPcieLinkWidth": gpu.pcie_width,
    }

    def getter(field):
        def get(*_):
            if field not in answers:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answers[field]

        return get

    for name in [name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")]:
        setattr(pynvml, name, getter(name.removeprefix("nvmlDeviceGet")))
    pynvml.nvmlDeviceGetTotalEnergyConsumption = lambda handle: int(1000 * WATTS * card.now())
    pynvml.nvmlSystemGetDriverVersion = lambda: card.driver
    pynvml.nvmlInit = lambda: None
