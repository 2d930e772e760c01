"""The fastest and the slowest server that a forecast could be of. Its ranges come from simulating those two."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...catalog.overheads import Cause, Ratios, spreads
from ..engines.fit_store import Means
from ..engines.setup import Deployment
from ..engines.step_time import Slowdown
from ..operations import Collective, Moe
from ..step.stepper import OperationTime

FAST, SLOW = 0, 1  # the ends of a range

_OVER_THE_MEAN_ERROR = 2.0  # nine normal errors in ten are within twice their mean size
_LEAST_DECODE_ERROR, _LEAST_PREFILL_ERROR = 0.03, 0.08  # since a few runs can agree by chance

Shares = Mapping[Cause, float]


class Exposure(NamedTuple):
    """The share of a run's usual decode step, and of its usual prefill step, that each cause of error bears on."""

    decode: Shares
    prefill: Shares
    acceptance: Ratios = 1.0, 1.0  # on a decode step's time, where a drafter's acceptance length was only assumed
    fitted: Slowdown | None = None  # the slow end by a fit's own error, which takes the place of all the causes

    def slowdown(self, end: int, spread: Mapping[Cause, Ratios] | None = None) -> Slowdown:
        """The server at one end of the range. The causes within a step are independent, so they add in quadrature."""
        if self.fitted:
            return self.fitted if end == SLOW else Slowdown(*(1 / factor for factor in self.fitted))
        ratios = {cause: ends[end] for cause, ends in (spread or spreads()).items()}
        decode = math.hypot(_log_spread(self.decode, ratios), math.log(self.acceptance[end]))
        sign = 1 if end == SLOW else -1
        return Slowdown(math.exp(sign * decode), math.exp(sign * _log_spread(self.prefill, ratios)), ratios["host"])

    def own_error(self, spread: Mapping[Cause, Ratios] | None = None) -> float:
        """The ratio by which this card may be off while another, with the same model, engine and host, is not."""
        if self.fitted:
            return self.fitted.decode
        ratios = {cause: math.sqrt(high / low) for cause, (low, high) in (spread or spreads()).items()}
        own: Shares = {"card": 1.0, "borrowed": self.decode["borrowed"], "pcie": self.decode["pcie"]}
        return math.exp(_log_spread(own, ratios))


def exposure_of_fit(error: Means) -> Exposure | None:
    """The exposure of a server that was measured. None unless its runs gave both latencies."""
    if error.tpot_ms is None or error.ttft_ms is None:
        return None
    decode = 1 + min(max(_OVER_THE_MEAN_ERROR * error.tpot_ms, _LEAST_DECODE_ERROR), 1)
    prefill = 1 + min(max(_OVER_THE_MEAN_ERROR * error.ttft_ms, _LEAST_PREFILL_ERROR), 1)
    return Exposure({}, {}, fitted=Slowdown(decode, prefill, prefill))


def exposure(deployment: Deployment, decode: Sequence[OperationTime], prefill: Sequence[OperationTime]) -> Exposure:
    acceptance = 1.0, 1.0
    if deployment.speculation:
        low, usual, high = deployment.speculation.likely_lengths
        acceptance = usual / high, usual / low
    return Exposure(
        {"decode": 1, **_shares(deployment, decode)}, {"prefill": 1, **_shares(deployment, prefill)}, acceptance
    )


def _shares(deployment: Deployment, step: Sequence[OperationTime]) -> Shares:
    shares: dict[Cause, float] = {"borrowed": 0, "experts": 0, "pcie": 0, "technique": _is_unusual(deployment)}
    whole = sum(cost.seconds for cost in step)
    for cost in step:
        if not isinstance(cost.op, Collective):
            shares["borrowed"] += cost.seconds / whole if cost.source == "borrowed" else 0
            shares["experts"] += cost.seconds / whole if isinstance(cost.op, Moe) else 0
        elif cost.source != "probed" and not deployment.gpu.joins_by_nvlink(cost.op.gpus):
            shares["pcie"] += cost.seconds / whole
    return shares


def _is_unusual(deployment: Deployment) -> bool:
    layout, model = deployment.parallelism, deployment.model
    by_layout = layout.pp > 1 or layout.expert_parallel or layout.dp_attention > 1
    return bool(by_layout or model.estimated or model.gguf_type or deployment.speculation or deployment.role)


def _log_spread(shares: Shares, ratios: Mapping[Cause, float]) -> float:
    return math.hypot(*(math.log1p(share * (ratios[cause] - 1)) for cause, share in shares.items()))
