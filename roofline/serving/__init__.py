"""From traffic to a fleet: a simulated scheduler over calibrated step times."""
