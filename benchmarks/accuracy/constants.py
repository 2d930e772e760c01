"""Fits the engine constants: robust least squares on log ratios, pulled towards values that need no fit."""

import numpy as np
from runs import METRICS, column, group_weights, load_runs, miss
from scipy.optimize import least_squares

# Each constant's value before any run is seen, and how far from that it may believably lie.
PRIORS = {
    "step_ms": (0.3, 0.5),
    "sequence_us": (10, 10),
    "peer_us": (0, 1.5),
    "pcie_us": (0, 60),
    "routing_us": (0, 40),
    "routing_launch_us": (0, 800),
    "launch_us": (500, 250),
    "launch_overlap_share": (1, 0.4),
    "request_ms": (2, 3),
    "delay_ms": (0, 4),
    "pipeline_bubble": (0, 0.5),
    "routing_skew": (0.7, 0.2),
    "vllm.prefill_factor": (1, 0.15),
    "vllm.attention_prefill_factor": (1, 0.3),
    "vllm.moe_prefill_factor": (1, 0.4),
    "vllm.compile_s": (0, 8),
    "sglang.int4_experts_factor": (1, 2),
    "trtllm.fp8_factor": (1, 0.15),
    "trtllm.experts_factor": (1, 0.15),
    "trtllm.pipeline_bubble": (0, 0.5),
    "trtllm.request_ms": (2, 3),
}
_USUAL, _SPREAD = np.array(list(PRIORS.values()), dtype=float).T
_LEAST = np.array([0.3 if name.endswith(("_factor", "_share")) else 0 for name in PRIORS])
_METRIC_WEIGHTS = {"ttft_ms": 0.5, "tpot_ms": 1.0, "output_tok_s": 0.4}
_NOISE = 0.04  # errors beyond it count by their size, and not by its square
_PRIOR_WEIGHT = 0.02  # of a constant that is one spread from its usual value, against a group that is 100% wrong
_STEP = 0.4  # of a spread, over which slopes are taken: a simulation is rough at small scales


class Fitter:
    def __init__(self, parallel_map):
        self._map = parallel_map
        self._everything = np.ones(len(load_runs()), bool)

    def misses(self, values, runs=None, spec=False):
        """By run and metric; NaN where a run is not among `runs`, or has no such measurement."""
        indices = np.flatnonzero(self._everything if runs is None else runs)
        misses = np.full((len(self._everything), len(METRICS)), np.nan)
        misses[indices] = list(self._map(miss, [(index, named(values), spec) for index in indices]))
        return misses

    def slopes(self, values, misses):
        """Of each miss, for each constant in units of its spread."""
        engines, slopes = column("engine"), []
        for name, step in zip(PRIORS, np.diag(_STEP * _SPREAD), strict=True):
            runs = engines == name.partition(".")[0] if "." in name else None
            slopes.append(np.nan_to_num(self.misses(values + step, runs) - misses) / _STEP)
        return np.stack(slopes, axis=-1)

    def refine(self, values, runs, slopes, rounds):
        for _ in range(rounds):
            values = solve(values, self.misses(values, runs), slopes)
        return values


def solve(values, misses, slopes):
    """The best constants, if misses were linear in them."""
    known = ~np.isnan(misses)
    known[:, 2] &= column("kind") != "open"  # whose throughput is the rate that was sent
    weights = np.stack([_METRIC_WEIGHTS[name] * group_weights(known[:, n]) for n, name in enumerate(METRICS)], axis=1)

    def residuals(moves):
        errors = (misses + slopes @ moves)[known]
        robust = errors * np.sqrt(2 * weights[known] / (np.hypot(errors, _NOISE) + _NOISE))
        return np.concatenate([robust, np.sqrt(2 * _PRIOR_WEIGHT) * ((values - _USUAL) / _SPREAD + moves)])

    least = (_LEAST - values) / _SPREAD - 1e-9
    return np.maximum(
        values + _SPREAD * least_squares(residuals, np.zeros(len(values)), bounds=(least, np.inf)).x, _LEAST
    )


def named(values):
    return dict(zip(PRIORS, map(float, values), strict=True))
