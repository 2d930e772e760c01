"""The program's entry point."""

import gc

# A command makes many objects and few cycles. At the default of 700, collecting takes a tenth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def run() -> int:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from .app import main

    exit_code = main()
    gc.freeze()  # spares a last collection on the way out
    return exit_code


if __name__ == "__main__":
    raise SystemExit(run())
