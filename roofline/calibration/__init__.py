"""From a card's timings to the time of any operation on it."""

from .calibration import Calibration, Provenance, can_plan

__all__ = ["Calibration", "Provenance", "can_plan"]
