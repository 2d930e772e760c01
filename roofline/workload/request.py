"""One request, and what a simulation notes on it."""

import math
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Request:
    prompt: int
    reply: int
    sent: float = 0.0
    cached: int = 0  # leading prompt tokens that the prefix cache supplies
    # The simulation fills in the rest.
    queued: float = math.nan
    started: float = math.nan
    first_token: float = math.nan
    finished: float = math.nan
    generated: int = 0  # like `held`, as of the step at which it `joined` the decoding batch
    computed: int = 0
    held: int = 0
    growth: int = 0  # bytes a step: the blocks that its reply will take, spread evenly
    joined: int = 0
