"""What every probe shares: operands, the check, the timer and telemetry."""
