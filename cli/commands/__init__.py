"""One module a command, imported only when it runs. Each parses, calls the planner or the probes, and prints."""
