"""Answers questions about a card that is given by any of the names that `calibrate` takes."""

from typing import Any

from ...catalog.errors import InputError
from ..arguments import FilePath, checked
from ..calibration import can_plan
from ..profiles.datasheet import hardware_of
from ..profiles.profile import Profile
from .card import Card
from .health import Health, check_health
from .lookup import GpuName, calibrate, find_profile, own_profile, reference_profile
from .outliers import Status
from .summary import Figure, card_figures, efficiency_curves


def card_named(gpu: str) -> Card:
    """The card that `calibrate` would find, even if its profile has too few timings to plan from."""
    profile = find_profile(gpu)
    if profile and not can_plan(hardware := hardware_of(profile)):
        return Card(hardware.name, hardware, profile, None)
    return Card.calibrated(calibrate(gpu))


@checked
def check(
    profile: Profile | FilePath, against: Profile | FilePath | None = None, tolerance: float | None = None
) -> Health:
    """Whether the card is as fast as what ships for its kind, or as `against`. `tolerance` replaces every allowance."""
    own = profile if isinstance(profile, Profile) else own_profile(profile)
    return check_health(own, reference_profile(against) if isinstance(against, FilePath) else against, tolerance)


def status_of(profile: Profile) -> Status:
    """What `check` makes of the profile alone."""
    try:
        return "ok" if check_health(profile).healthy else "fails"
    except InputError:
        return "not judged"


@checked
def summarize_card(gpu: GpuName) -> list[Figure]:
    """The card's headline figures, with the essential ones borrowed if none of its profiles has them."""
    return card_figures(calibrate(gpu))


@checked
def matmul_efficiency(gpu: GpuName) -> list[dict[str, Any]]:
    """The efficiency that plans use for square weights of each dtype, by the number of rows."""
    return efficiency_curves(calibrate(gpu))
