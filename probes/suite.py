"""Every probe by name, and the order in which their cases run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ..catalog.errors import InputError, did_you_mean
from ..roofline.operations import AllGather, AllToAll
from . import all_reduce, bandwidth, decode, elementwise, exchange, launch, matmul, mla, moe, peer, prefill, transfer
from .harness.bench import Bench, Scale
from .harness.case import Case
from .harness.joint import JointCase
from .harness.ranks import Rank

PROBES: dict[str, Callable[[Bench, Scale], Iterator[Case]]] = {
    "bandwidth": bandwidth.cases,
    "launch": launch.cases,
    "matmul": matmul.cases,
    "decode": decode.cases,
    "prefill": prefill.cases,
    "elementwise": elementwise.cases,
    "mla": mla.cases,
    "moe": moe.cases,
    "transfer": transfer.cases,
}
# Those that the ranks of a torchrun job run together.
JOINT_PROBES: dict[str, Callable[[Rank, Scale], Iterator[JointCase]]] = {
    "all-reduce": all_reduce.cases,
    "all-gather": partial(exchange.cases, AllGather),
    "all-to-all": partial(exchange.cases, AllToAll),
    "peer": peer.cases,
}
NAMES = (*PROBES, *JOINT_PROBES)


def select(only: str | None) -> list[str]:
    """The probes in a comma-separated list, or all of them."""
    if only is None:
        return list(NAMES)
    asked = [name.strip().lower().replace("_", "-") for name in only.split(",") if name.strip()]
    for name in asked or [""]:
        if name not in NAMES:
            raise InputError(f"There is no probe {name!r}.{did_you_mean(name, NAMES)} Choose from {', '.join(NAMES)}.")
    return [name for name in NAMES if name in asked]


def cases_of(names: Sequence[str], bench: Bench, scale: Scale) -> list[Case]:
    """Bursts come first, while the card is cool. The sustained runs then follow one another without a rest."""
    cases = (case for name in names if name in PROBES for case in PROBES[name](bench, scale))
    return sorted(one_per_reason(cases), key=lambda case: case.timing == "sustained")


def joint_cases_of(names: Sequence[str], rank: Rank | None, scale: Scale) -> list[JointCase]:
    if rank is None or rank.world < 2:
        return []
    return [case for name in names if name in JOINT_PROBES for case in JOINT_PROBES[name](rank, scale)]


def one_per_reason(cases: Iterable[Case]) -> Iterator[Case]:
    """A provider that cannot run is recorded once, not at every shape."""
    recorded = set()
    for case in cases:
        key = case.kernel, case.unsupported
        if not case.unsupported or key not in recorded:
            recorded.add(key)
            yield case
