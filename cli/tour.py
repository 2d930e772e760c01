"""What `make run` shows: a quick probe of the local GPU if there is one, and a plan with and without calibration."""

import sys

from ..catalog.errors import InputError
from .app import main
from .extras import require_probe_extra
from .terminal import say

MODEL = "Qwen/Qwen3-4B"  # fits a 16 GB card
SHIPPED_GPU = "h100-sxm"


def tour() -> int:
    try:
        require_probe_extra()
        from ..probes.harness.devices import find_device

        find_device(None)
    except InputError:
        say(f"There is no GPU here to probe, so this plan comes from the shipped profile of {SHIPPED_GPU}.")
        return _run("show", SHIPPED_GPU) or _run("plan", MODEL, "--gpu", SHIPPED_GPU, "--concurrency", "16")
    return _run("probe", "--quick") or _run("plan", MODEL, "--concurrency", "16")


def _run(*arguments: str) -> int:
    say(f"\n$ roofcast {' '.join(arguments)}", "bold")
    return main(arguments)


if __name__ == "__main__":
    sys.exit(tour())
