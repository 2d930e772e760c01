"""Measuring a device: the timer, telemetry, one module per probe, and whole-model replay."""
