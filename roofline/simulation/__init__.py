"""Continuous batching, simulated. A step is known here only as a function that returns its time."""
