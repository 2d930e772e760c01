"""The one order among ways of doing a job, whether layouts of one card or different cards."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from ..schema.job import Objective

Item = TypeVar("Item")


class Standing(NamedTuple):
    """Less is better in each, and an earlier field outweighs a later one."""

    problems: int
    bill: float
    gpus: int
    complexity: tuple[int, ...]
    wait_ms: float


def best_first(items: Iterable[Item], standing: Callable[[Item], Standing], objective: Objective | None) -> list[Item]:
    def merit(item: Item) -> tuple[object, ...]:
        problems, bill, gpus, *ties = standing(item)
        return (problems, gpus, bill, *ties) if objective == "gpus" else (problems, bill, gpus, *ties)

    return sorted(items, key=merit)
