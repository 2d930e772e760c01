"""What a long job reports between its steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    doing: str
    share_done: float  # of the present stage: it starts again from 0 for the next
    notice: str | None = None  # a line that stays on the screen, such as a warning of a long wait
