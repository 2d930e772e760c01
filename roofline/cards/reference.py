"""What a card is held against: another profile of its kind, or what ships for that kind."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from ...catalog.errors import InputError
from ..calibration import Calibration
from ..calibration.providers import Rows, grouped, probed_first
from ..profiles.datasheet import datasheet_of, hardware_of
from ..profiles.profile import Device, Measurement, Profile, Timing
from .card import Card
from .summary import Figure, Recipe, recipes

_SHIPPED: dict[str, "Reference"] = {}


class Pair(NamedTuple):
    """One figure of one kernel in two profiles, over the same shapes."""

    own: Figure
    expected: Figure
    timing: Timing | None
    spread: float  # of the less steady side's timings


class Reference:
    """A standard for many cards. What it works out for one card's set of cases serves every other with that set."""

    def __init__(self, card: Card) -> None:
        self.card, self.profile = card, card.profile
        self._rows = {case_of(row): row for row in probed_first(card.profile.measurements if card.profile else [])}
        self._figures: dict[tuple[int, ...], tuple[list[tuple[Recipe, Figure, list[int]]], float]] = {}

    @classmethod
    def of(cls, profile: Profile) -> "Reference":
        return cls(Card(profile.device.name, hardware_of(profile), profile, None))

    @classmethod
    def shipped_for(cls, device: Device) -> "Reference":
        if (datasheet := datasheet_of(device)) is None:
            raise InputError(f"No reference ships for {device.name}. Give an earlier profile of it with --against.")
        if (key := repr(datasheet)) not in _SHIPPED:
            _SHIPPED[key] = cls(Card.calibrated(Calibration(datasheet)))
        return _SHIPPED[key]

    @cached_property
    def ran(self) -> set[Hashable]:
        return {(row.op, row.impl) for row in self._rows.values()}

    def pairs(self, rows: Rows) -> Iterator[Pair]:
        """Each headline figure of each kernel, over just the shapes that both `rows` and the reference timed."""
        for own in grouped(rows, lambda row: (type(row.op), row.op.dtype, row.impl, row.timing)).values():
            if not (shared := [(row, peer) for row in own if (peer := self._rows.get(case_of(row)))]):
                continue
            ours, theirs = zip(*shared, strict=True)
            figures, their_spread = self._expected(theirs)
            spread = max(_spread(ours), their_spread) if figures else 0
            for recipe, expected, places in figures:
                if figure := recipe.as_timed([ours[place] for place in places]):
                    yield Pair(figure, expected, ours[0].timing, spread)

    def _expected(self, rows: Rows) -> tuple[list[tuple[Recipe, Figure, list[int]]], float]:
        """Each figure of these rows of its own, with the places of those that make it up, and their spread."""
        assert self.profile
        if (key := tuple(map(id, rows))) not in self._figures:
            found = []
            for recipe in recipes(replace(self.profile, measurements=list(rows))):
                if (figure := recipe.as_timed(recipe.rows)) and figure.unit != "s":  # launches are mostly the host's
                    used = {row.op for row in recipe.rows}
                    found.append((recipe, figure, [place for place, row in enumerate(rows) if row.op in used]))
            self._figures[key] = [each for each in found if each[2]], _spread(rows)
        return self._figures[key]


def case_of(row: Measurement) -> Hashable:
    """The key that two timings must share to be comparable."""
    return row.op, row.impl, row.timing, row.method


def _spread(rows: Rows) -> float:
    return median([row.spread or 0.0 for row in rows])
