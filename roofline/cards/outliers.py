"""Many cards checked at once: each against its reference or its own past, and against the others of its kind."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from statistics import median
from typing import Literal

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ..arguments import checked
from ..calibration import Provenance
from ..calibration.providers import grouped
from ..frames import Rows
from ..profiles.profile import Profile
from ..progress import report_progress
from .conditions import conditions, kind_of
from .health import Health, judge, own_timings
from .history import Change, changes, paired, what_differs
from .lab import HEADLINES, by_kind
from .reference import Reference, case_of
from .summary import Figure, Unit, summarize

Status = Literal["ok", "outlier", "fails", "not judged"]


class Rate(msgspec.Struct, frozen=True, kw_only=True):
    label: str
    unit: Unit
    measured: float
    source: Provenance
    provider: str
    derated: bool
    against_kind: float | None  # -0.1 is 10% slower than its peers or, if it has none, than its reference


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    healthy: bool
    outlier: bool  # it falls short of its peers
    status: Status
    host: str | None
    uuid: str | None
    kind: str
    driver: str | None
    date: datetime
    rates: dict[str, Rate]  # the headline ones that it has
    against_reference: Health | None  # None where there is nothing to hold it against
    against_peers: Health | None
    not_judged: str | None = None  # why neither could be done
    previous: str | None = None  # the name of its earlier profile, which is then its reference
    changes: list[Change] = []  # since then
    differences: list[str] = []  # between the two probes

    @property
    def failed(self) -> bool:
        return self.status in ("outlier", "fails")


@checked
def check_many(
    profiles: Mapping[str, Profile],
    against: Profile | Mapping[str, Profile] | None = None,
    tolerance: float | None = None,
) -> Rows[Verdict]:
    """A verdict on each card. Its peers reveal one slow card, and the reference reveals a batch that is all slow.

    `against` is one reference for all, or earlier profiles by name, among which each card finds its own.
    """
    peers = {kind: Reference.of(typical(list(kin.values()))) for kind, kin in by_kind(profiles).items() if len(kin) > 1}
    earlier = against if isinstance(against, Mapping) else {}
    common = Reference.of(against) if isinstance(against, Profile) else None
    pairs = paired(profiles, earlier)
    verdicts: Rows[Verdict] = Rows()
    for name, profile in profiles.items():
        report_progress(f"Checking {name}")
        before = earlier[pairs[name]] if name in pairs else None
        verdict = _verdict(
            name, profile, Reference.of(before) if before else common, peers.get(kind_of(profile.device)), tolerance
        )
        if before:
            moved = changes(verdict.against_reference) if verdict.against_reference else []
            verdict = replace(verdict, previous=pairs[name], changes=moved, differences=what_differs(profile, before))
        verdicts.append(verdict)
    return verdicts


def typical(profiles: list[Profile]) -> Profile:
    """A profile of the median of each shared timing (of two, the faster), under the commonest conditions."""
    alike = grouped((row for profile in profiles for row in profile.measurements), case_of).values()
    medians = [sorted(rows, key=lambda row: row.seconds)[(len(rows) - 1) // 2] for rows in alike if len(rows) > 1]
    chosen, usual = set(map(id, medians)), Counter(str(conditions(profile.device)) for profile in profiles)

    def how_typical(profile: Profile) -> tuple[int, int]:
        return usual[str(conditions(profile.device))], len(chosen.intersection(map(id, profile.measurements)))

    return replace(max(profiles, key=how_typical), measurements=medians)


def _verdict(
    name: str, profile: Profile, against: Reference | None, peers: Reference | None, tolerance: float | None
) -> Verdict:
    device, figures, by_peers = profile.device, summarize(own_timings(profile)), None
    with suppress(InputError):  # if they have no figure in common
        by_peers = judge(profile, peers, tolerance, figures) if peers else None
    try:
        by_reference, not_judged = judge(profile, against, tolerance, figures), None
    except InputError as error:
        by_reference, not_judged = None, None if by_peers and not against else str(error)
    is_outlier, fails = (health is not None and not health.healthy for health in (by_peers, by_reference))
    return Verdict(
        name=name,
        healthy=not (not_judged or is_outlier or fails),
        outlier=is_outlier,
        status="outlier" if is_outlier else "fails" if fails else "not judged" if not_judged else "ok",
        host=device.host,
        uuid=device.uuid,
        kind=kind_of(device),
        driver=device.versions.get("driver"),
        date=profile.created,
        rates={each.key: _rate(each, by_peers or by_reference) for each in figures if each.key in HEADLINES},
        against_reference=by_reference,
        against_peers=by_peers,
        not_judged=not_judged,
    )


def _rate(figure: Figure, health: Health | None) -> Rate:
    """Against its kind, it is the figure's own kernel that counts, if that was compared."""
    alike = [each for each in health.findings if each.key == figure.key] if health else []
    alike = [each for each in alike if each.provider == figure.provider] or alike
    fields = {name: getattr(figure, name) for name in Rate.__struct_fields__ if name != "against_kind"}
    return Rate(**fields, against_kind=median(each.change for each in alike) if alike else None)
