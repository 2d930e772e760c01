"""Predictions held against the results of real benchmarks."""
