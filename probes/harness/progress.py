"""What a long job reports between its steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    doing: str
    share_done: float  # of the present stage: it starts again from 0 for the next
