"""Every probe by name, and the order in which their cases run."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..catalog.errors import InputError, did_you_mean
from . import bandwidth, decode, elementwise, launch, matmul, mla, moe, prefill, transfer
from .harness.bench import Bench, Scale
from .harness.case import Case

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
ALL_REDUCE = "all-reduce"  # apart from the rest, because ranks must run it together
NAMES = (*PROBES, ALL_REDUCE)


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
    return sorted(_one_per_reason(cases), key=lambda case: case.timing == "sustained")


def _one_per_reason(cases: Iterable[Case]) -> Iterator[Case]:
    """A provider that cannot run is recorded once, not at every shape."""
    recorded = set()
    for case in cases:
        key = case.op.name, case.op.dtype, case.impl, case.unsupported
        if not case.unsupported or key not in recorded:
            recorded.add(key)
            yield case
