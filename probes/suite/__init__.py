"""The probes: each module here is one, under its file's name.

A module gives `cases(bench, scale)`, or `joint_cases(rank, scale)` if the ranks of a torchrun job run it together. It
may also give `awkward_cases(bench)`, for the selftest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ...catalog.errors import InputError, did_you_mean
from ..harness.bench import Bench, Scale
from ..harness.case import Case
from ..harness.joint import JointCase
from ..harness.ranks import Rank

# Plans need all-reduce, and a collective that hangs ends those after it.
_MODULES = sorted((module.name for module in iter_modules(__path__)), key=lambda name: name != "all_reduce")


def _each_modules(function: str) -> dict[str, Any]:
    modules = {name.replace("_", "-"): import_module(f".{name}", __name__) for name in _MODULES}
    return {name: getattr(module, function) for name, module in modules.items() if hasattr(module, function)}


PROBES: dict[str, Callable[[Bench, Scale], Iterator[Case]]] = _each_modules("cases")
JOINT_PROBES: dict[str, Callable[[Rank, Scale], Iterator[JointCase]]] = _each_modules("joint_cases")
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
    return sorted(_one_per_reason(cases), key=lambda case: case.timing == "sustained")


def joint_cases_of(names: Sequence[str], rank: Rank | None, scale: Scale) -> list[JointCase]:
    if rank is None or rank.world < 2:
        return []
    return [case for name in names if name in JOINT_PROBES for case in JOINT_PROBES[name](rank, scale)]


def awkward_cases(bench: Bench) -> list[Case]:
    return list(_one_per_reason(case for cases in _each_modules("awkward_cases").values() for case in cases(bench)))


def _one_per_reason(cases: Iterable[Case]) -> Iterator[Case]:
    """A provider that cannot run is recorded once, not at every shape."""
    recorded = set()
    for case in cases:
        key = case.kernel, case.unsupported
        if not case.unsupported or key not in recorded:
            recorded.add(key)
            yield case
