"""The parts of a Plan that describe the chosen fleet, and do not choose it."""
