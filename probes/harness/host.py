"""What the harness takes from the host. It is the seam at which the rehearsal in tests/ puts a stand-in card's."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass


@dataclass
class Host:
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep
    measuring: Callable[[], AbstractContextManager[None]] = nullcontext  # surrounds each case that is timed


HOST = Host()
