"""Reads a lab's profiles from files and folders, and sums up the cards of each kind."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from ...catalog.errors import InputError
from ...catalog.gpus import lookup_gpu
from ..arguments import FilePath, checked
from ..calibration import Provenance, least_sure
from ..profiles.profile import Profile
from ..profiles.store import load_profile
from ..progress import report_progress
from .conditions import kind_of
from .health import own_timings
from .lookup import own_profile
from .summary import Figure, Unit, summarize

HEADLINES = "read", "matmul.bf16", "matmul.fp8", "decode_attention.bf16", "prefill_attention", "host_to_device"
MOST_FILES = 10_000


class Lab(NamedTuple):
    profiles: dict[str, Profile]  # by name
    unreadable: list[str]  # why each other JSON file in a folder could not be read
    superseded: dict[str, Profile]  # earlier profiles of the same cards


class Spread(msgspec.Struct, frozen=True, kw_only=True):
    """One headline rate over the cards of one kind."""

    kind: str
    key: str
    label: str
    unit: Unit
    source: Provenance
    cards: int
    least: float
    median: float
    most: float


def is_folder(name: FilePath) -> bool:
    """A card's id means the card, even beside a folder of that name. `l40s/` means the folder."""
    text = str(name)
    return os.path.isdir(text) and not (lookup_gpu(text) and text == Path(text).name and text[0] != ".")  # noqa: PTH112


@checked
def read_lab(names: FilePath | Sequence[FilePath]) -> Lab:
    """The profiles that are named, and the newest of each card in any folder or below it."""
    lab = Lab({}, [], {})
    for name in map(str, [names] if isinstance(names, FilePath) else names):
        if not is_folder(name):
            lab.profiles[name] = own_profile(name)
            continue
        found = _in_folder(Path(name), lab.unreadable)
        lab.profiles.update(kept := newest_of_each(found))
        lab.superseded.update({path: profile for path, profile in found.items() if path not in kept})
    return lab


def newest_of_each(profiles: Mapping[str, Profile]) -> dict[str, Profile]:
    """Each card's newest finished profile. Profiles with no UUID all count, since a host may have several cards."""
    by_age = sorted(profiles, key=lambda name: (profiles[name].is_complete, profiles[name].created))
    kept = set({profiles[name].device.uuid or name: name for name in by_age}.values())
    return {name: profile for name, profile in profiles.items() if name in kept}


def by_kind(profiles: Mapping[str, Profile]) -> dict[str, dict[str, Profile]]:
    kinds: dict[str, dict[str, Profile]] = defaultdict(dict)
    for name, profile in profiles.items():
        kinds[kind_of(profile.device)][name] = profile
    return dict(kinds)


def spreads(kind: str, profiles: Iterable[Profile]) -> list[Spread]:
    figures: dict[str, list[Figure]] = {key: [] for key in HEADLINES}
    for figure in (figure for profile in profiles for figure in summarize(own_timings(profile))):
        figures.get(figure.key, []).append(figure)
    return [_spread(kind, alike) for alike in figures.values() if alike]


def _spread(kind: str, figures: Sequence[Figure]) -> Spread:
    first, rates = figures[0], [each.measured for each in figures]
    return Spread(
        kind=kind,
        key=first.key,
        label=first.label,
        unit=first.unit,
        source=least_sure(*(each.source for each in figures)),
        cards=len(rates),
        least=min(rates),
        median=median(rates),
        most=max(rates),
    )


def _in_folder(folder: Path, unreadable: list[str]) -> dict[str, Profile]:
    """Hidden files are passed over, such as the `._` companions that macOS leaves."""
    visible = (
        path
        for path in folder.rglob("*.[jJ][sS][oO][nN]")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if len(paths := sorted(islice(visible, MOST_FILES + 1))) > MOST_FILES:
        raise InputError(f"{folder} holds over {MOST_FILES:,} JSON files. Give a folder of profiles alone.")
    found = {}
    for path in paths:
        report_progress(f"Reading {path}")
        try:
            found[str(path)] = load_profile(path)
        except InputError as error:
            unreadable.append(str(error))
    if not found:
        raise InputError(
            f"{folder} holds no profile. Save one there with `roofcast probe -o`. {' '.join(unreadable[:1])}".rstrip()
        )
    return found
