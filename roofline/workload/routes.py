"""Routes, which send some requests to another model or to an API, by the length of their prompts."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...catalog.errors import InputError
from ..options import Amount, Count, Flag, Options, Text
from .lengths import GOLDEN_RATIO
from .limits import MAX_TOKENS, MIN_RATE
from .trace import Trace
from .workload import LENGTH_FIELDS, Workload

_SAMPLE = 10_000


class Route(Options, frozen=True, kw_only=True):
    """A rule that diverts requests. Each takes the first route that matches; the plan's own model serves the rest."""

    name: str
    up_to: Annotated[int | None, Count("up_to", help="Prompts of at most so many tokens.", most=MAX_TOKENS)] = None
    above: Annotated[int | None, Count("above", help="Prompts of more tokens than this.", most=MAX_TOKENS)] = None
    share: Annotated[float, Amount("share", help="The share of those prompts to divert.", least=1e-6, most=1)] = 1.0
    model: Annotated[str | None, Text("model", metavar="MODEL", help="Their model, on the same kind of GPU.")] = None
    weights: Annotated[str | None, Text("weights", metavar="DTYPE", help="Its precision, if not as stored.")] = None
    api: Annotated[bool, Flag("api", help="They go to the API.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.model) == self.api or (self.api and self.weights):
            raise InputError('it needs either model = "NAME", with any weights, or api = true.')
        if not (self.up_to or self.above or self.share < 1):
            raise InputError("it would take every request. Give up_to or above, in prompt tokens, or a share.")
        if (self.above or 0) >= (self.up_to or math.inf):
            raise InputError("no prompt is both above and up to those lengths. Swap them, or make two routes.")


def divide(workload: Workload, routes: Sequence[Route]) -> list[Workload | None]:
    """The workload of each route, and then that of the remaining requests. None stands for an empty one."""
    if not workload.usual_rate:
        raise InputError("Routes divide a rate of requests. Give a rate or a log with times, and no concurrency.")
    if workload.turns > 1 or workload.follows_ids:
        raise InputError("Routes go by length, and would split chats between models. Give their reuse as cache_hit.")
    trace = workload.trace or _sampled(workload)
    left, parts = np.ones(len(trace.prompts), dtype=bool), []
    for route in routes:
        matches = left & (trace.prompts > (route.above or 0)) & (trace.prompts <= (route.up_to or math.inf))
        taken = matches & (np.cumsum(matches) * GOLDEN_RATIO % 1 < route.share)
        parts.append(_part(workload, trace, taken))
        left &= ~taken
    return [*parts, _part(workload, trace, left)]


def _sampled(workload: Workload) -> Trace:
    quantiles = (np.arange(_SAMPLE) + 0.5) / _SAMPLE
    prompts = workload.prompts.at(quantiles) + workload.shared_prefix
    replies = workload.replies.at(np.random.default_rng(0).permutation(quantiles))
    return Trace("the stated lengths", prompts, replies, np.zeros_like(prompts), arrivals=None)


def _part(workload: Workload, trace: Trace, rows: NDArray[np.bool_]) -> Workload | None:
    if not rows.any():
        return None
    scaled, part = workload.scaled(max(float(rows.mean()), MIN_RATE)), trace.only(rows)
    no_lengths = dict.fromkeys(LENGTH_FIELDS) | {"length_spread": 0.0}
    prefix = min(workload.shared_prefix, math.ceil(part.mean_prompt) - 1)
    return replace(scaled, **no_lengths, trace=part, shared_prefix=prefix, origin=())
