"""Fits the engine constants: robust least squares on log ratios, pulled towards values that need no fit."""

import numpy as np
from runs import METRICS
from scipy.optimize import least_squares

# Each constant's value before any run is seen, and how far from that it may believably lie.
PRIORS = {
    "launch_us": (500, 250),
    "unfused_launch_us": (0, 800),
    "launch_overlap_share": (1, 0.4),
    "routing_us": (0, 40),
    "logit_passes": (5, 40),
    "pipeline_bubble": (0, 0.5),
    "vllm.attention_prefill_factor": (1, 0.3),
    "vllm.fp8_prefill_factor": (1, 0.2),
    "vllm.marlin_prefill_factor": (1, 0.6),
    "trtllm.fp8_factor": (1, 0.15),
}
METRIC_WEIGHTS = {"ttft_ms": 0.5, "tpot_ms": 1.0, "output_tok_s": 0.4}
_NOISE = 0.04  # errors beyond it count by their size, and not by its square
_PRIOR_WEIGHT = 0.02  # of a constant that is one spread from its usual value, against a group that is 100% wrong
_STEP = 0.4  # of a spread, over which slopes are taken: a simulation is rough at small scales


def neutral(name):
    """The value at which a constant has no effect."""
    return int(name.endswith(("_factor", "_share")))


class Fitter:
    def __init__(self, runs, priors, parallel_map):
        self._runs, self._names, self._map = runs, list(priors), parallel_map
        self._usual, self._spread = np.array([prior[:2] for prior in priors.values()], dtype=float).T
        self._least = np.array([0.3 * neutral(name) for name in priors])

    def named(self, values):
        return dict(zip(self._names, map(float, values), strict=True))

    def rounded(self, values):
        return np.array([float(f"{value:.3g}") for value in values.round(3)])

    def bears_on(self, name):
        return self._runs.column("engine") == name.rpartition(".")[0] if "." in name else None

    def misses(self, values, runs=None, spec=False):
        """By run and metric; NaN where a run is not among `runs`, or has no such measurement."""
        misses = np.full((len(self._runs.all), len(METRICS)), np.nan)
        indices = range(len(misses)) if runs is None else np.flatnonzero(runs)
        misses[indices] = list(self._map(self._runs.miss, [(index, self.named(values), spec) for index in indices]))
        return misses

    def slopes(self, values, misses):
        """Of each miss, for each constant in units of its spread."""
        steps = zip(self._names, np.diag(_STEP * self._spread), strict=True)
        moved = (self.misses(values + step, self.bears_on(name)) for name, step in steps)
        return np.stack([np.nan_to_num(each - misses) / _STEP for each in moved], axis=-1)

    def left_out(self, values, misses, slopes, folds):
        """The misses of each fold's runs, had the constants been fitted without them, along the slopes."""
        moved = misses.copy()
        for own in (folds == fold for fold in set(folds)):
            moved[own] += slopes[own] @ self.moves(values, np.where(own[:, None], np.nan, misses), slopes)
        return moved

    def left_out_without(self, name, values, misses, slopes, folds):
        """The same if one constant did not exist, and the others made up for it as best they could."""
        place = self._names.index(name)
        values, slopes = values.copy(), slopes.copy()
        values[place], slopes[..., place] = neutral(name), 0
        changed = self.misses(values, self.bears_on(name))
        return self.left_out(values, np.where(np.isnan(changed), misses, changed), slopes, folds)

    def weights(self, misses):
        known = ~np.isnan(misses)
        known[:, 2] &= self._runs.column("kind") != "open"  # whose throughput is the rate that was sent
        by_metric = zip(METRICS, known.T, strict=True)
        return np.stack([METRIC_WEIGHTS[name] * self._runs.fit_weights(each) for name, each in by_metric], axis=1)

    def error(self, misses):
        """One figure for all three metrics, weighed as in the fit. A run counts as at most 100% wrong."""
        return np.average(np.nan_to_num(abs(np.minimum(np.expm1(misses), 1))), weights=self.weights(misses))

    def refine(self, values, runs, slopes, rounds):
        for _ in range(rounds):
            values = self.solve(values, self.misses(values, runs), slopes)
        return values

    def solve(self, values, misses, slopes):
        return np.maximum(values + self._spread * self.moves(values, misses, slopes), self._least)

    def moves(self, values, misses, slopes):
        """To the best constants, in units of their spreads, if misses were linear in them."""
        known = (weights := self.weights(misses)) > 0
        misses, slopes = misses[known], slopes[known]

        def residuals(moves):
            errors = misses + slopes @ moves
            robust = errors * np.sqrt(2 * weights[known] / (np.hypot(errors, _NOISE) + _NOISE))
            return np.concatenate(
                [robust, np.sqrt(2 * _PRIOR_WEIGHT) * ((values - self._usual) / self._spread + moves)]
            )

        least = (self._least - values) / self._spread - 1e-9
        return least_squares(residuals, np.zeros(len(values)), bounds=(least, np.inf)).x
