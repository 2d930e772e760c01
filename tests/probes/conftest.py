import pynvml
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def driver(monkeypatch):
    """Installs a stand-in NVML that knows the card `GPU-abc` and its slice `MIG-def`, and only the given answers."""

    def install(answers):
        def getter(name):
            def get(handle, *arguments):
                if name not in answers:
                    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
                answer = answers[name]
                if callable(answer):
                    return answer(handle, *arguments)
                return answer[arguments[0]] if isinstance(answer, dict) else answer

            return get

        for function in [name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")]:
            monkeypatch.setattr(pynvml, function, getter(function.removeprefix("nvmlDeviceGet")))
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "card", "MIG-def": "slice"}.get)

    return install
