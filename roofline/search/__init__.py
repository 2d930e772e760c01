"""Finds the layout and the number of replicas that serve a Job."""
