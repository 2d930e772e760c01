"""Whether a card is as fast as it should be, by its profile and a reference."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.providers import traits_of
from ..calibration import Provenance
from ..frames import frame
from ..profiles.datasheet import datasheet_of
from ..profiles.profile import FAILURES, Profile, Timing
from .card import Card
from .causes import Resource, Suspect, is_tuned_otherwise, suspects
from .conditions import differences, same_kind
from .peers import weak_links
from .reference import Reference
from .summary import Figure, Unit, summarize

if TYPE_CHECKING:
    import pandas as pd

Match = Literal["same kernel", "other kernel", "datasheet"]

# How far short a figure may fall. Two healthy H100s differ by 3%; the less is known of a reference, the more slack.
_SLACK: dict[Provenance, float] = {"probed": 0.05, "published": 0.08, "borrowed": 0.25}
_OTHER_KERNEL_SLACK = 0.15
_POWER_CAPPED_EXTRA = 0.03  # the clock that a chip holds at its power cap varies from one to the next
_HOST_SLACK = 0.25  # for a CPU, and for links, which depend on the host as much as on the card
_MOST_NOISE = 0.05  # unsteady timings earn slack, but must not hide what unsettles them
_MOST_LOST = 0.1  # of a probe's cases, to crashes and hangs
_PCIE_PAYLOAD = 0.8  # the share of a link's rate that packet headers leave for data
_HOST_COPIES = ("host_to_device", "device_to_host")
# Any good kernel meets the hardware's limit on these, so one may be held against another.
_SATURATING = ("read", "matmul.bf16", "matmul.fp8", "thin_matmul.bf16", "decode_attention.bf16")


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    label: str
    unit: Unit
    provider: str
    timing: Timing | None
    measured: float
    expected: float
    source: Provenance  # of `expected`
    match: Match
    change: float  # -0.1 is 10% slower
    allowed: float
    short: bool

    @property
    def resource(self) -> Resource:
        return _resource(self.key, self.unit)


class Health(msgspec.Struct, frozen=True, kw_only=True):
    healthy: bool
    findings: list[Finding]
    broken: list[str]  # kernels that gave a wrong answer, or that ran on the reference and fail here
    causes: list[Suspect]  # of the shortfall, the likeliest first
    remarks: list[str]
    not_compared: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame(self.findings)


def check_health(profile: Profile, against: Profile | None = None, tolerance: float | None = None) -> Health:
    """A profile's health, judged against another of the same kind of card, or else against what ships for that card.

    `tolerance` replaces every allowance: 0.02 fails whatever is more than 2% slower.
    """
    return judge(profile, Reference.of(against) if against else None, tolerance)


def judge(
    profile: Profile, against: Reference | None, tolerance: float | None, summary: list[Figure] | None = None
) -> Health:
    """The same, where a lab's cards share their references. `summary` is that of `own_timings(profile)`."""
    device = profile.device
    if not (against or datasheet_of(device)) and (broken := _broken(profile, None, False)):
        return Health(healthy=False, findings=[], broken=broken, causes=[], remarks=[], not_compared=[])
    if against and against.profile and not same_kind(device, other := against.profile.device):
        raise InputError(f"{device.name} is not the same card as {other.name}. Use `roofcast compare`.")
    standard, own = against or Reference.shipped_for(device), own_timings(profile)
    reference = standard.profile
    broken = _broken(profile, standard, same_tools=against is not None)
    figures = [each for each in summary or summarize(own) if each.unit != "s"]  # launch time is mostly the host's
    rules = _Judge(profile, tolerance)
    findings = list(rules.by_same_kernel(own, standard))
    matched = {finding.key for finding in findings}
    findings += filter(
        None, (rules.by_other_kernel(each, standard.card) for each in figures if each.key not in matched)
    )
    order = {figure.key: place for place, figure in enumerate(figures)}
    findings.sort(key=lambda finding: order.get(finding.key, len(order)))
    if not findings and not broken:
        raise InputError("The profile and its reference have no figure in common. Probe again without --only.")
    short = any(finding.short for finding in findings)
    found = suspects(profile, reference)
    causes = [suspect for suspect in found if short and _explains(suspect, findings)]
    judged = {finding.key for finding in findings}
    return Health(
        healthy=not short and not broken,
        findings=findings,
        broken=broken,
        causes=causes,
        remarks=[s.evidence for s in found if s.is_fault and s not in causes] + _remarks(profile, reference),
        not_compared=[figure.label for figure in figures if figure.key not in judged],
    )


def own_timings(profile: Profile) -> Profile:
    """The profile without published timings, unless it has no others."""
    probed = [row for row in profile.measurements if row.source == "probed"]
    return replace(profile, measurements=probed or profile.measurements)


def _explains(suspect: Suspect, findings: list[Finding]) -> bool:
    """Whether the suspect fits the pattern. A fault of the hardware slows most of what uses the same resource."""
    for resource in suspect.slows:
        own = [each for each in findings if each.resource == resource]
        if not (short := [each for each in own if each.short]):
            continue
        if suspect.name == "tuning" and not any(traits_of(each.provider).ours for each in short):
            continue
        slowed = {each.key for each in own if each.change < -each.allowed / 2}
        if suspect.is_selective or resource == "link" or 2 * len(slowed) > len({each.key for each in own}):
            return True
    return False


class _Judge:
    def __init__(self, profile: Profile, tolerance: float | None) -> None:
        self.device = profile.device
        self.tolerance = tolerance

    def by_same_kernel(self, profile: Profile, reference: Reference) -> Iterator[Finding]:
        is_retuned = reference.profile and is_tuned_otherwise(profile, reference.profile)
        for figure, peer, timing, spread in reference.pairs(profile.measurements):
            if is_retuned and traits_of(figure.provider).ours:
                yield self._finding(figure, peer, "other kernel", _OTHER_KERNEL_SLACK, timing)
            else:
                yield self._finding(figure, peer, "same kernel", _SLACK[peer.source] + min(_MOST_NOISE, spread), timing)

    def by_other_kernel(self, figure: Figure, standard: Card) -> Finding | None:
        """A looser finding, for a figure that the two profiles did not time with the same kernel."""
        if figure.key in _HOST_COPIES and figure.datasheet:
            link = replace(figure, measured=_PCIE_PAYLOAD * figure.datasheet, source="spec")
            return self._finding(figure, link, "datasheet", _HOST_SLACK, None)
        peer = standard.figures.get("bandwidth" if figure.key == "read" else figure.key)
        if peer is None or figure.key not in _SATURATING:
            return None
        timing: Timing | None = "sustained" if figure.unit == "FLOP/s" else None
        return self._finding(figure, peer, "other kernel", max(_OTHER_KERNEL_SLACK, _SLACK[peer.source]), timing)

    def _finding(self, figure: Figure, peer: Figure, match: Match, slack: float, timing: Timing | None) -> Finding:
        resource = _resource(figure.key, figure.unit)
        if self.device.kind == "cpu" or resource == "link":
            slack = max(slack, _HOST_SLACK)
        elif resource == "compute" and timing == "sustained":
            slack += _POWER_CAPPED_EXTRA
        allowed, change = self.tolerance or slack, figure.measured / peer.measured - 1
        return Finding(
            key=figure.key,
            label=figure.label,
            unit=figure.unit,
            provider=figure.provider,
            timing=timing,
            measured=figure.measured,
            expected=peer.measured,
            source=peer.source,
            match=match,
            change=change,
            allowed=allowed,
            short=change < -allowed,
        )


def _resource(key: str, unit: Unit) -> Resource:
    if key.startswith((*_HOST_COPIES, "peer_copy", "all_")):
        return "link"
    return "compute" if unit == "FLOP/s" or key == "l2_read" else "memory"  # the cache runs on the cores' clock


def _broken(profile: Profile, reference: Reference | None, same_tools: bool) -> list[str]:
    """The broken kernels: any that gave a wrong answer, and crashes or hangs that are new or many.

    A plain failure may be for want of a tool that only the reference's host had.
    """
    ran = reference.ran if reference else set()
    lost = [skip for skip in profile.skips if skip.cause in ("crashed", "hung")]
    many_lost = len(lost) > _MOST_LOST * (len(lost) + sum(row.source == "probed" for row in profile.measurements))
    skips = [skip for skip in profile.skips if skip.cause == "wrong result"]
    skips += [skip for skip in lost if many_lost or (skip.op, skip.impl) in ran]
    skips += [skip for skip in profile.skips if skip.cause == "failed" and same_tools and (skip.op, skip.impl) in ran]
    reasons = {f"{skip.op.dtype} {skip.op.name} by {skip.impl}": f"{skip.cause}: {skip.reason}" for skip in skips}
    return [f"{kernel} ({reason})" for kernel, reason in reasons.items()]


def _remarks(profile: Profile, reference: Profile | None) -> list[str]:
    remarks = differences({"this card": profile.device, "the reference": reference.device}) if reference else []
    if reference and profile.measurements == reference.measurements:
        remarks.append("The profile is its own reference, so this check shows nothing.")
    if profile.run and not profile.run.finished:
        remarks.append("The probe did not finish. Run `roofcast probe --resume` to check the rest.")
    failures = Counter(skip.cause for skip in profile.skips if skip.cause in (*FAILURES, "interrupted"))
    remarks += weak_links(profile)
    return remarks + [
        f"Timings skipped as {cause!r}: {n:,}. `roofcast show` lists them." for cause, n in failures.items()
    ]
