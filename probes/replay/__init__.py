"""Whole forward passes of a model with random weights, timed to check the planner. They never feed a calibration."""
