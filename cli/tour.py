"""What `make run` shows: a quick probe of the local GPU, or else of the CPU, and a plan from the result."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ..catalog.errors import InputError
from ..roofline.api import stored_profiles
from .app import main
from .device.extras import require_probe_extra
from .terminal import note, say

MODEL = "Qwen/Qwen3-4B"  # fits a 16 GB card
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHIPPED_GPU = "h100-sxm"


def tour() -> int:
    try:
        require_probe_extra()
    except InputError as error:
        say(f"{error}\nUntil then, this plan comes from the shipped profile of {SHIPPED_GPU}.")
        return _plan_from_shipped()
    from ..probes.harness.devices import NoCardError, find_device

    try:
        find_device(None)
    except NoCardError:
        say(f"There is no GPU here to probe, so the CPU stands in. A plan from the shipped {SHIPPED_GPU} follows.")
        return _probe_and_plan_cpu() or _plan_from_shipped()
    except InputError as error:  # there is a card, so a plan for some other device would only hide the fault
        note(str(error), "red")
        return error.exit_code
    return _run("probe", "--quick") or _plan(stored_profiles()[0].name)


def _probe_and_plan_cpu() -> int:
    with TemporaryDirectory() as folder:  # in the store, it would become the default for every later plan
        profile = str(Path(folder, "cpu.json"))
        return _run("probe", "--device", "cpu", "--quick", "-o", profile) or _run("plan", CPU_MODEL, "--gpu", profile)


def _plan_from_shipped() -> int:
    return _run("show", SHIPPED_GPU) or _plan(SHIPPED_GPU)


def _plan(gpu: str) -> int:
    return _run("plan", MODEL, "--gpu", gpu, "--concurrency", "16")


def _run(*arguments: str) -> int:
    say(f"\n$ roofcast {' '.join(arguments)}", "bold")
    return main(arguments)


if __name__ == "__main__":
    sys.exit(tour())
