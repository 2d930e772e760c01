"""Takes values out of other programs' JSON, in which any field may be missing or of another type."""

import math
from typing import Any


def find(document: Any, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one."""
    for path in paths:
        value = document
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def find_number(document: Any, *paths: str) -> float | None:
    """A positive, finite number. The tools write `inf` for no limit, and 0 or NaN for what they did not measure."""
    try:
        value = float(find(document, *paths))
    except (TypeError, ValueError, OverflowError):
        return None
    return value if 0 < value < math.inf else None
