"""Reads and loads a running server over HTTP. It needs no torch, and the planner does not import it."""
