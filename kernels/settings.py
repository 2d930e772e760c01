"""Launch settings that were tuned on the local card, and that take the place of a launcher's table.

A *regime* is a class of problems that share one setting. Its name ends with the table's entry, so what was tuned from
an entry that has since changed is no longer asked for.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")
Setting = Mapping[str, int]  # the fields of a launcher's Config
Settings = Mapping[str, Setting]  # by regime
Ladders = Mapping[str, Sequence[int]]  # for each field that may be tuned, its values in rising order


@dataclass(frozen=True)
class Regime:
    name: str
    default: Setting
    ladders: Ladders

    def allows(self, setting: Setting) -> bool:
        """A kernel is right for every shape only with the values on its ladders."""
        return setting.keys() == self.default.keys() and all(
            value == self.default[field] or value in self.ladders.get(field, ()) for field, value in setting.items()
        )

    def step(self, setting: Setting, field: str, up: bool) -> Setting | None:
        """`setting` with one field a rung higher or lower, if there is such a rung."""
        beyond = [
            rung for rung in self.ladders.get(field, ()) if rung != setting[field] and (rung > setting[field]) == up
        ]
        return {**setting, field: beyond[0 if up else -1]} if beyond else None

    def neighbours(self, setting: Setting) -> list[Setting]:
        return [near for field in self.ladders for up in (True, False) if (near := self.step(setting, field, up))]


_in_force: ContextVar[tuple[Settings, dict[str, Regime]] | None] = ContextVar("settings", default=None)


@contextmanager
def using(settings: Settings) -> Iterator[dict[str, Regime]]:
    """Inside, launchers use `settings`. The dictionary fills with the regimes that they ask for."""
    asked: dict[str, Regime] = {}
    token = _in_force.set((settings, asked))
    try:
        yield asked
    finally:
        _in_force.reset(token)


def tuned(problems: str, default: Config, ladders: Ladders) -> Config:
    """The setting in force for such problems, or else the table's `default`."""
    if (in_force := _in_force.get()) is None:
        return default
    settings, asked = in_force
    fields = {field: int(value) for field, value in asdict(default).items()}
    name = f"{problems} ({'/'.join(map(str, fields.values()))})"
    regime = asked[name] = Regime(name, fields, ladders)
    return replace(default, **settings[name]) if name in settings and regime.allows(settings[name]) else default


def kernel_of(regime: str) -> str:
    return regime.partition(" (")[0].partition(",")[0]


def band(value: float, edges: Sequence[int]) -> str:
    """The range between `edges` that holds `value`, for the name of a regime."""
    return next((f"to {edge:,}" for edge in edges if value <= edge), f"over {edges[-1]:,}")
