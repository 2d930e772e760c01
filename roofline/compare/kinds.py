"""Turns folders, and more profiles than a comparison can show, into one card of each kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...catalog.files import is_file
from ..cards.lab import Spread, by_kind, is_folder, newest_of_each, read_lab, spreads
from ..cards.typical import of_median_speed
from ..profiles.store import store_folder


class Named(NamedTuple):
    """The cards to compare, by names that `calibrate` takes."""

    names: list[str]
    sizes: dict[str, int]  # of the kind that a name stands for, if it does
    spreads: list[Spread]
    warnings: list[str]


def one_of_each_kind(given: Sequence[str], most: int) -> Named:
    """The names with their folders opened. If there are more than `most`, each kind's median card stands for it."""
    if len(given) <= most and not any(map(is_folder, given)):
        return Named(list(given), {}, [], [])
    labs = [(name, read_lab(name) if _is_profiles(name) else None) for name in given]
    names = [each for name, lab in labs for each in (lab.profiles if lab else [name])]
    warnings = [f"Left out: {problem}" for _, lab in labs if lab for problem in lab.unreadable]
    if len(names) <= most:
        return Named(names, {}, [], warnings)
    profiles = {name: profile for _, lab in labs if lab for name, profile in lab.profiles.items()}
    sizes, stands_for, found = {}, {}, []
    for kind, kin in by_kind(newest_of_each(profiles)).items():
        complete = [{name: profile} for name, profile in kin.items() if profile.is_complete]
        [middle] = of_median_speed(complete or [{name: profile} for name, profile in kin.items()])
        sizes[middle], stands_for[next(iter(kin))] = len(kin), middle
        found += spreads(kind, kin.values())
    return Named(
        [stands_for.get(name, name) for name in names if name in stands_for or name not in profiles],
        sizes,
        found,
        warnings,
    )


def _is_profiles(name: str) -> bool:
    is_stored = is_file(store_folder() / f"{name.removesuffix('.json')}.json")
    return is_folder(name) or is_stored or (name.casefold().endswith(".json") and is_file(Path(name)))
