"""Whether a card is as fast as it should be, by its profile and a reference."""

from collections import Counter
from collections.abc import Hashable, Iterator
from statistics import median
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.providers import traits_of
from ..calibration import Calibration, Provenance
from ..calibration.providers import Rows, grouped, probed_first
from ..frames import frame
from ..profiles.datasheet import datasheet_of, hardware_of
from ..profiles.profile import FAILURES, Measurement, Profile, Timing
from .card import Card
from .causes import Resource, Suspect, is_tuned_otherwise, suspects
from .conditions import differences, same_kind
from .peers import weak_links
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
    if not (against or datasheet_of(profile.device)) and (broken := _broken(profile, None, False)):
        return Health(healthy=False, findings=[], broken=broken, causes=[], remarks=[], not_compared=[])
    standard = _reference_card(profile, against)
    reference = standard.profile
    broken = _broken(profile, reference, same_tools=against is not None)
    probed = [row for row in profile.measurements if row.source == "probed"]
    own = replace(profile, measurements=probed or profile.measurements)
    figures = [figure for figure in summarize(own) if figure.unit != "s"]  # launch time is mostly the host's
    judge = _Judge(profile, tolerance)
    findings = list(judge.by_same_kernel(own, reference)) if reference else []
    matched = {finding.key for finding in findings}
    findings += filter(None, (judge.by_other_kernel(each, standard) for each in figures if each.key not in matched))
    order = {figure.key: place for place, figure in enumerate(figures)}
    findings.sort(key=lambda finding: order.get(finding.key, len(order)))
    if not findings and not broken:
        raise InputError("The profile and its reference have no figure in common. Probe again without --only.")
    short = {finding.resource for finding in findings if finding.short}
    found = suspects(profile, reference)
    causes = [suspect for suspect in found if short.intersection(suspect.slows)]
    judged = {finding.key for finding in findings}
    return Health(
        healthy=not short and not broken,
        findings=findings,
        broken=broken,
        causes=causes,
        remarks=[s.evidence for s in found if s.is_fault and s not in causes] + _remarks(profile, reference),
        not_compared=[figure.label for figure in figures if figure.key not in judged],
    )


def case_of(row: Measurement) -> Hashable:
    """The key that two timings must share to be comparable."""
    return row.op, row.impl, row.timing, row.method


def _reference_card(profile: Profile, against: Profile | None) -> Card:
    device = profile.device
    if against:
        if not same_kind(device, against.device):
            raise InputError(f"{device.name} is not the same card as {against.device.name}. Use `roofcast compare`.")
        return Card(device.name, hardware_of(against), against, None)
    if (datasheet := datasheet_of(device)) is None:
        raise InputError(f"No reference ships for {device.name}. Give an earlier profile of it with --against.")
    return Card.calibrated(Calibration(datasheet))


class _Judge:
    def __init__(self, profile: Profile, tolerance: float | None) -> None:
        self.device = profile.device
        self.tolerance = tolerance

    def by_same_kernel(self, profile: Profile, reference: Profile) -> Iterator[Finding]:
        """A finding for each headline figure of each kernel, over just the shapes that both profiles timed."""
        theirs = {case_of(row): row for row in probed_first(reference.measurements)}
        shared = [row for row in profile.measurements if case_of(row) in theirs]
        for rows in grouped(shared, lambda row: (row.op.name, row.op.dtype, row.impl, row.timing)).values():
            peers = [theirs[case_of(row)] for row in rows]
            # With the same sources on both sides, the same shapes make up each figure.
            rows = [replace(row, source=peer.source) for row, peer in zip(rows, peers, strict=True)]
            expected = {figure.key: figure for figure in _as_timed(reference, peers)}
            retuned = traits_of(rows[0].impl).ours and is_tuned_otherwise(profile, reference)
            timing = rows[0].timing
            noise = min(_MOST_NOISE, max(_spread(rows), _spread(peers)))
            for figure in _as_timed(profile, rows):
                if (peer := expected.get(figure.key)) and figure.unit != "s":
                    slack = _OTHER_KERNEL_SLACK if retuned else _SLACK[peer.source] + noise
                    yield self._finding(figure, peer, "other kernel" if retuned else "same kernel", slack, timing)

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


def _as_timed(profile: Profile, rows: list[Measurement]) -> list[Figure]:
    """The figures of `rows`, with bursts left as they were rather than turned into sustained rates."""
    figures = summarize(replace(profile, measurements=rows))
    return [replace(figure, measured=figure.burst or figure.measured) for figure in figures]


def _spread(rows: Rows) -> float:
    return median(row.spread or 0.0 for row in rows)


def _resource(key: str, unit: Unit) -> Resource:
    if key.startswith((*_HOST_COPIES, "peer_copy", "all_")):
        return "link"
    return "compute" if unit == "FLOP/s" or key == "l2_read" else "memory"  # the cache runs on the cores' clock


def _broken(profile: Profile, reference: Profile | None, same_tools: bool) -> list[str]:
    """The broken kernels: any that gave a wrong answer, and crashes or hangs that are new or many.

    A plain failure may be for want of a tool that only the reference's host had.
    """
    ran = {(row.op, row.impl) for row in reference.measurements} if reference else set()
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
