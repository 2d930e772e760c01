"""Compares forecasts with the results of real benchmarks."""
