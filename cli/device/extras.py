"""Commands that run kernels need the `probe` extra."""

from importlib.util import find_spec

from ...catalog.errors import InputError

_PROBE_MODULES = ("torch", "triton", "pynvml", "psutil")


def require_probe_extra() -> None:
    if missing := [name for name in _PROBE_MODULES if find_spec(name) is None]:
        raise InputError(f"Measuring needs {', '.join(missing)}. On Linux, run: pip install 'roofcast[probe]'")
