"""A Job and its answer: layouts, fleets, cost, and cards compared for a model."""
