"""Many cards checked at once: each against its reference, and against the others of its kind."""

from collections.abc import Mapping
from statistics import mode

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ..arguments import checked
from ..calibration.providers import grouped
from ..frames import Rows
from ..profiles.profile import Profile
from .conditions import conditions, same_kind
from .health import Health, case_of, check_health


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    healthy: bool
    outlier: bool  # it falls short of its peers
    against_reference: Health | None  # None where there is nothing to hold it against
    against_peers: Health | None
    not_judged: str | None = None  # why neither could be done

    @property
    def failed(self) -> bool:
        return any(not health.healthy for health in (self.against_reference, self.against_peers) if health)


@checked
def check_many(
    profiles: Mapping[str, Profile], against: Profile | None = None, tolerance: float | None = None
) -> Rows[Verdict]:
    """A verdict on each card. Its peers reveal one slow card, and the reference reveals a batch that is all slow."""
    verdicts: Rows[Verdict] = Rows()
    for name, profile in profiles.items():
        kin = [other for other in profiles.values() if same_kind(profile.device, other.device)]
        by_peers = _judged(profile, typical(kin), tolerance) if len(kin) > 1 else None
        try:
            by_reference, not_judged = check_health(profile, against, tolerance), None
        except InputError as error:
            by_reference, not_judged = None, None if by_peers and not against else str(error)
        verdicts.append(
            Verdict(
                name=name,
                healthy=not not_judged and all(health.healthy for health in (by_reference, by_peers) if health),
                outlier=by_peers is not None and not by_peers.healthy,
                against_reference=by_reference,
                against_peers=by_peers,
                not_judged=not_judged,
            )
        )
    return verdicts


def typical(profiles: list[Profile]) -> Profile:
    """A profile of the median of each shared timing (of two, the faster), under the commonest conditions."""
    alike = grouped((row for profile in profiles for row in profile.measurements), case_of).values()
    medians = [sorted(rows, key=lambda row: row.seconds)[(len(rows) - 1) // 2] for rows in alike if len(rows) > 1]
    fastest = set(medians)
    # Among equally common conditions, those of the card that set most of the medians.
    ranked = sorted(profiles, key=lambda profile: -len(fastest.intersection(profile.measurements)))
    usual = mode(str(conditions(profile.device)) for profile in ranked)
    model = next(profile for profile in ranked if str(conditions(profile.device)) == usual)
    return replace(model, measurements=medians)


def _judged(profile: Profile, peers: Profile, tolerance: float | None) -> Health | None:
    try:
        return check_health(profile, peers, tolerance)
    except InputError:  # they have no figure in common
        return None
