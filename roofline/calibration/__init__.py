"""From a card's timings to the time of any operation on it."""

from .calibration import Calibration, Provenance
from .resolve import calibrate, find_profile

__all__ = ["Calibration", "Provenance", "calibrate", "find_profile"]
