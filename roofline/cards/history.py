"""Pairs a lab's cards with their earlier profiles, and says what has changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import msgspec

from ...catalog.files import is_file
from ..profiles.profile import Device, Profile
from .conditions import conditions, kind_of
from .health import Health


class Change(msgspec.Struct, frozen=True):
    key: str
    label: str
    provider: str  # the kernel that changed most
    change: float  # -0.1 is 10% slower


def paired(new: Mapping[str, Profile], old: Mapping[str, Profile]) -> dict[str, str]:
    """The name of each card's earlier profile: by UUID, or else by host, if that leaves no doubt.

    Of a card's several profiles it is the newest one from before. No file is paired with itself.
    """
    pairs: dict[str, str] = {}
    keys: list[Callable[[Device], Hashable]] = [
        lambda device: device.uuid and (device.uuid, kind_of(device)),
        lambda device: device.host and (device.host.casefold(), kind_of(device)),
    ]
    for key in keys:
        taken = {old[name].device.uuid or name for name in pairs.values()}
        left = {name: each for name, each in old.items() if (each.device.uuid or name) not in taken}
        now, before = _by(key, {name: each for name, each in new.items() if name not in pairs}), _by(key, left)
        for card, names in now.items():
            cards = {old[name].device.uuid or name for name in before.get(card, ())}
            for name in names if key is keys[0] or len(names) == len(cards) == 1 else ():
                others = [each for each in before.get(card, ()) if not _is_one_file(name, each)]
                if others:
                    pairs[name] = max(
                        others, key=lambda each: (old[each].created <= new[name].created, old[each].created)
                    )
    return pairs


def _is_one_file(name: str, other: str) -> bool:
    return is_file(Path(name)) and Path(name).resolve() == Path(other).resolve()


def changes(health: Health) -> list[Change]:
    """Each figure that has moved either way by more than its allowance."""
    moved = sorted(
        (each for each in health.findings if abs(each.change) > each.allowed), key=lambda each: abs(each.change)
    )
    largest = {each.key: Change(each.key, each.label, each.provider, each.change) for each in moved}
    return sorted(largest.values(), key=lambda each: each.change)


def what_differs(now: Profile, before: Profile) -> list[str]:
    """A phrase for each condition that was not the same in the two probes."""
    new, old = conditions(now.device), conditions(before.device)
    phrases = [
        f"{name.removeprefix('Version of ')} {old[name]} → {value}"
        for name, value in new.items()
        if old.get(name, value) != value
    ]
    if now.device.uuid and before.device.uuid and now.device.uuid != before.device.uuid:
        phrases.append("another card in the same host")
    if now.created < before.created:
        phrases.append("the other probe is the newer of the two")
    if now.tuned_settings != before.tuned_settings:
        phrases.append("the kernels' tuned settings")
    return phrases


def _by(key: Callable[[Device], Hashable], profiles: Mapping[str, Profile]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name, profile in profiles.items():
        if card := key(profile.device):
            groups[card].append(name)
    return groups
