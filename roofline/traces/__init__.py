"""Reads traffic from request logs, Prometheus scrapes and workload files, and writes it as a trace."""
