"""Pairs a lab's cards with their earlier profiles, and says what has changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import msgspec

from ..profiles.profile import Device, Profile
from .conditions import conditions, kind_of
from .health import Health


class Change(msgspec.Struct, frozen=True):
    key: str
    label: str
    provider: str  # the kernel that changed most
    change: float  # -0.1 is 10% slower


def paired(new: Mapping[str, Profile], old: Mapping[str, Profile]) -> dict[str, str]:
    """The name of each card's earlier profile: by UUID, or else by host, if that leaves no doubt."""
    pairs: dict[str, str] = {}
    keys: list[Callable[[Device], Hashable]] = [
        lambda device: device.uuid and (device.uuid, kind_of(device)),
        lambda device: device.host and (device.host.casefold(), kind_of(device)),
    ]
    for key in keys:
        now, before = _by(key, new, taken=set(pairs)), _by(key, old, taken=set(pairs.values()))
        for card, names in now.items():
            if (earlier := before.get(card)) and (key is keys[0] or len(names) == len(earlier) == 1):
                pairs |= dict.fromkeys(names, max(earlier, key=lambda name: old[name].created))
    return pairs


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
    if now.tuned_settings != before.tuned_settings:
        phrases.append("the kernels' tuned settings")
    return phrases


def _by(
    key: Callable[[Device], Hashable], profiles: Mapping[str, Profile], taken: set[str]
) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name, profile in profiles.items():
        if name not in taken and (card := key(profile.device)):
            groups[card].append(name)
    return groups
