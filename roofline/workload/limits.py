"""The most that a workload may ask for, which keeps every simulation short."""

MAX_TOKENS = 20_000_000
MAX_CLIENTS = 100_000
MAX_BURST = 10_000
MAX_REQUESTS = 200_000
MAX_CONVERSATIONS = 10_000_000
MAX_TURNS = 200
MIN_RATE, MAX_RATE = 0.000001, 1_000_000
