"""From a card's timings to the time of any operation on it."""

from .calibration import Calibration, Provenance, can_plan
from .resolve import calibrate, find_profile

__all__ = ["Calibration", "Provenance", "calibrate", "can_plan", "find_profile"]
