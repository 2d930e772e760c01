"""The program's entry point."""

import gc
import sys

# A command makes many objects and few cycles. At the default of 700, collecting takes a tenth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 400_000


def run() -> int:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from .app import main

    exit_code = main()
    if "triton" not in sys.modules:  # whose bindings report every object that is left as a leak
        gc.freeze()  # spares a last collection on the way out
    return exit_code


if __name__ == "__main__":
    raise SystemExit(run())
