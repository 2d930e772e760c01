"""The `step` and `simulate` commands, which each show one part of a forecast."""
