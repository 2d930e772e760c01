"""What there is to tune: the regimes that the probes' cases fall into, and a few cases that stand for each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ...kernels.launch import rehearse
from ...kernels.providers import TRITON
from ...kernels.settings import Regime, kernel_of, using
from ...roofline.operations import L2Read
from ..harness.bench import Bench
from ..harness.case import Case, spread_over

# Larger cases would only spend the budget: by this size a kernel has reached its rate.
_MOST_FLOPS = 2.0 * 8192**3
_MOST_BYTES = 3.3e9


@dataclass(frozen=True)
class Target:
    regime: Regime
    cases: list[Case]  # one of middle size, and the largest


def find_targets(cases: Sequence[Case], bench: Bench) -> list[Target]:
    """The kernels take turns, each with its busiest regime first, so that even a short search reaches them all."""
    stand_in, regimes = bench.stand_in(), {}
    members: dict[str, list[Case]] = defaultdict(list)
    for case in filter(is_tunable, cases):
        with using({}) as asked, rehearse(bench.chip, compiles=False):
            case.prepare(stand_in).calls[0]()
        regimes.update(asked)
        for name in asked:
            members[name].append(case)
    by_kernel: dict[str, list[Target]] = defaultdict(list)
    for name in sorted(members, key=lambda name: -len(members[name])):
        by_kernel[kernel_of(name)].append(Target(regimes[name], _representatives(members[name])))
    return [target for turn in zip_longest(*by_kernel.values()) for target in turn if target]


def is_tunable(case: Case) -> bool:
    return case.impl == TRITON and case.timing == "burst" and not (case.foreseen_skip or isinstance(case.op, L2Read))


def _representatives(cases: list[Case]) -> list[Case]:
    by_size = sorted(cases, key=lambda case: (case.op.flops, case.op.traffic))
    modest = [case for case in by_size if case.op.flops <= _MOST_FLOPS and case.op.traffic <= _MOST_BYTES] or by_size[
        :1
    ]
    return [modest[index] for index in spread_over(len(modest), 3)[-2:]]
