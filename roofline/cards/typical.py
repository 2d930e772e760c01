"""Which of a lab's stored profiles speaks for a kind of card."""

from collections.abc import Iterable
from statistics import geometric_mean

import msgspec

from ...catalog.errors import InputError
from ..profiles.profile import Device, Profile
from ..profiles.store import Stored

_ENOUGH_CARDS = 15  # healthy cards differ by 3%, so the median of more would be no better
_MOST_PROFILES = 4  # earlier probes of a card fill in what its newest left out

History = dict[str, Profile]  # one card's profiles by name, the newest first


class Choice(msgspec.Struct):
    profiles: History = msgspec.field(default_factory=dict)
    warnings: list[str] = msgspec.field(default_factory=list)
    healthy_cards: int = 1  # that it was chosen among


def typical_card(newest_first: Iterable[Stored], in_catalog: bool) -> Choice:
    """The profiles of the card whose speed is the median of those that pass `check`, each judged by its newest probe.

    Unfinished profiles stand in only for a device outside the catalog, of which nothing else is known.
    """
    choice = Choice()
    healthy: dict[str | None, History] = {}
    failing: dict[str | None, str] = {}
    unfinished: History = {}
    for stored in newest_first:
        if (profile := stored.profile) is None:
            choice.warnings.append(f"Ignoring a damaged profile: {stored.problem}")
        elif not profile.is_complete:
            if not (healthy or failing or unfinished):
                unfinished = {stored.name: profile}
        elif (card := identity(profile.device)) in healthy:
            if len(healthy[card]) < _MOST_PROFILES:
                healthy[card][stored.name] = profile
        elif len(healthy) == _ENOUGH_CARDS:
            break
        elif card not in failing:
            if _fails_check(profile):
                failing[card] = stored.name
            else:
                healthy[card] = {stored.name: profile}
    if healthy:
        history = of_median_speed(list(healthy.values()))
        (name, newest), *earlier = history.items()
        choice.profiles = {name: newest} | {name: each for name, each in earlier if not _fails_check(each)}
        choice.healthy_cards = len(healthy)
    elif not in_catalog:
        choice.profiles = unfinished
        return choice
    choice.warnings += [f"Passing over the unfinished {name}. Run `roofcast probe --resume`." for name in unfinished]
    if failing:
        first, *others = failing.values()
        more = f" So do the profiles of {len(others):,} more." if others else ""
        choice.warnings.append(
            f"Passing over {first}, which fails `roofcast check`.{more} To plan on it, give that name as --gpu."
        )
    return choice


def identity(device: Device) -> str | None:
    """The UUID or host that tells a card from others of its kind. Imported timings have none, and count as one card."""
    return device.uuid or device.host


def _fails_check(profile: Profile) -> bool:
    device = profile.device
    if not (device.gpu_id and (identity(device) or device.power_limit_w)):
        return False  # there is no reference, or the timings were imported, and are what the user asked for
    from .health import check_health  # which a plan from shipped profiles need not wait for

    try:
        health = check_health(profile)
    except InputError:  # it has no figure in common with its reference
        return False
    # A measurement outranks a borrowed guess, unless something explains the shortfall.
    return bool(health.broken) or any(f.short and (f.source != "borrowed" or health.causes) for f in health.findings)


def of_median_speed(cards: list[History]) -> History:
    """The profiles of the card of median speed. Of the middle two it is the slower, since a fleet is sized on it."""
    from .outliers import typical
    from .reference import case_of

    newest = [next(iter(history.values())) for history in cards]
    usual = {case_of(row): row.seconds for row in typical(newest).measurements} if cards[1:] else {}

    def slowness(profile: Profile) -> float:
        ratios = [row.seconds / usual[case_of(row)] for row in profile.measurements if case_of(row) in usual]
        return geometric_mean(ratios or [1])

    return cards[sorted(range(len(cards)), key=lambda index: slowness(newest[index]))[len(cards) // 2]]
