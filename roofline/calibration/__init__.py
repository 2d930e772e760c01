"""Estimates the time of any operation on a card from the card's timings."""

from .calibration import Calibration, Provenance, can_plan, least_sure

__all__ = ["Calibration", "Provenance", "can_plan", "least_sure"]
