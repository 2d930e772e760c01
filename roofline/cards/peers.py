"""Bandwidth and latency between each two cards of a host."""

import msgspec

from ..operations import PeerCopy
from ..profiles.profile import Profile

LATENCY_BYTES = 8  # a message too small for bandwidth to matter

_WEAK = 0.75


class Link(msgspec.Struct, kw_only=True):
    sender: int
    receiver: int
    bandwidth: float | None = None  # bytes a second, on the largest message
    latency: float | None = None  # seconds, one way


def links(profile: Profile) -> list[Link]:
    found: dict[tuple[int, int], Link] = {}
    copies = [row for row in profile.measurements if isinstance(row.op, PeerCopy)]
    for row in sorted(copies, key=lambda row: row.op.traffic):
        if isinstance(op := row.op, PeerCopy):
            link = found.setdefault((op.sender, op.receiver), Link(sender=op.sender, receiver=op.receiver))
            if op.bytes <= LATENCY_BYTES:
                link.latency = row.seconds
            else:
                link.bandwidth = op.bytes / row.seconds
    return [found[pair] for pair in sorted(found)]


def weak_links(profile: Profile) -> list[str]:
    """A remark on links well below the host's usual one. Its topology may explain them, so they fail no check."""
    rates = {(link.sender, link.receiver): link.bandwidth for link in links(profile) if link.bandwidth}
    if not rates or profile.device.kind == "cpu":
        return []
    usual = sorted(rates.values())[len(rates) // 2]
    weak = [f"{pair[0]} to {pair[1]} ({rate / 1e9:,.1f})" for pair, rate in rates.items() if rate < _WEAK * usual]
    remark = f"Slower than the usual {usual / 1e9:,.1f} GB/s between cards: {', '.join(weak)}."
    return [f"{remark} Compare `nvidia-smi topo -m`."] if weak else []
