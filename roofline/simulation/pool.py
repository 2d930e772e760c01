"""The KV pool of one replica, in bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from ..workload.request import Request


@dataclass(slots=True)
class KvPool:
    """Decoding requests all grow at each step, so their growth is kept as one sum."""

    capacity: int
    footprint: Callable[[int], int]  # what a sequence of so many tokens holds, in whole blocks
    reserves_replies: bool  # at admission, so that nothing is ever preempted
    used: int = 0
    growth: int = 0  # at the next step

    def admit(self, request: Request) -> bool:
        """Takes the request's blocks, if that leaves room for the next step."""
        final = self.footprint(request.prompt + request.reply)
        held = final if self.reserves_replies else self.footprint(request.prompt + request.generated)
        if self.used + self.growth + held > self.capacity or final > self.capacity:
            return False
        self.used += held
        request.held, request.growth = held, (final - held) // (request.reply - request.generated)
        return True

    def start_growing(self, request: Request) -> None:
        self.growth += request.growth

    def grow(self, steps: int) -> int:
        """Gives the bytes that were taken."""
        grown = steps * self.growth
        self.used += grown
        return grown

    def steps_that_fit(self, steps: int) -> int:
        """Of the next `steps`."""
        room = self.capacity - self.used
        return steps if steps * self.growth <= room else room // self.growth

    def release(self, request: Request, steps_grown: int | None) -> None:
        """None for a request that never began to decode."""
        self.used -= request.held
        if steps_grown is not None:
            self.used -= steps_grown * request.growth
            self.growth -= request.growth
