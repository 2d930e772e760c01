"""Range checks for the planner's inputs, so that files and the Python API refuse what the command line refuses."""

import msgspec

from ..catalog.errors import InputError

Bounds = dict[str, tuple[float, float]]

MAX_TOKENS = 20_000_000
MAX_CLIENTS = 100_000
MAX_BURST = 10_000
MAX_REQUESTS = 200_000
MAX_REQUESTS_IN_A_SEARCH = 10_000
MAX_CONVERSATIONS = 10_000_000
MAX_RATE = 1_000_000
MAX_REPLICAS = 100_000
MAX_PRICE = 1_000_000
MAX_MILLISECONDS = 86_400_000


def check_bounds(struct: msgspec.Struct, bounds: Bounds) -> None:
    """Each named field is None, or within its bounds, ends included. NaN is within none."""
    for name, (least, most) in bounds.items():
        value = getattr(struct, name)
        if value is not None and not least <= value <= most:
            raise InputError(f"{name} must be between {least:,} and {most:,}, not {value:,}.")
