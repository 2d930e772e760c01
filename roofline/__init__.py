"""From measurements to forecasts: operations, profiles, calibration, memory, scheduling and fleets."""
