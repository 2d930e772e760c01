"""Requests: their lengths, their arrivals, logs of them, and the latency that they saw."""
