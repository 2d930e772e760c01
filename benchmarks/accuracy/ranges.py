"""Fits the spread of each cause of error, so that one run in fourteen falls beyond each end of its range."""

import itertools
from collections import defaultdict

import numpy as np
from scipy.optimize import minimize

from roofcast.roofline.forecast.uncertainty import FAST, SLOW

_TAIL = 1 / 14
_BOUNDS = 0.07, 1.0  # of a spread's logarithm. The least is for a cause whose runs are too few to show any
_USUAL, _PULL = 0.25, 0.01  # each is pulled towards this, which settles what the runs leave open
_SAME_LOAD = "source", "model", "tp", "pp", "engine", "weights", "input_len", "output_len", "concurrency", "rate"


def fit_spreads(runs, misses, sensitivities, spreads, causes):
    """The spreads, with those of `causes` fitted by quantile regression on the misses of runs that were left out."""
    exposures, slopes = zip(*sensitivities, strict=True)
    weights = np.stack([runs.group_weights(~np.isnan(column)) for column in misses.T], axis=1)

    def with_logs(logs):
        return spreads | {cause: (np.exp(-log), np.exp(log)) for cause, log in zip(causes, logs, strict=True)}

    def fitted(end):
        slope = np.array(slopes)[:, end]
        # Near saturation a latency moves many times as far as its causes, and such runs must not decide alone.
        weight = weights / np.maximum(abs(slope).sum(axis=1), 1) / weights.sum(axis=0).clip(1)
        # Measured over forecast, signed so that more is further towards this end. A slow server's throughput is low.
        towards = np.array([1, 1, -1]) * (1 if end == SLOW else -1)
        beyond = np.nan_to_num(-misses) * towards

        def loss(logs):
            slowdowns = np.log([each.slowdown(end, with_logs(logs)) for each in exposures])
            excess = beyond - np.einsum("rp,rpm->rm", slowdowns, slope) * towards
            return (weight * excess * np.where(excess > 0, 1 - _TAIL, -_TAIL)).sum() + _PULL * sum((logs - _USUAL) ** 2)

        start = np.full(len(causes), _USUAL)
        return with_logs(minimize(loss, start, bounds=[_BOUNDS] * len(causes), options={"eps": 0.01}).x)

    fast, slow = fitted(FAST), fitted(SLOW)
    return {cause: [round(float(fast[cause][FAST]), 2), round(float(slow[cause][SLOW]), 2)] for cause in spreads}


def pairs_of_cards(runs, misses):
    """The indices of each two runs in which one source put the same load on different cards."""
    alike = defaultdict(list)
    for index in np.flatnonzero(~np.isnan(misses)):
        alike[tuple(runs.all[index].row[column] for column in _SAME_LOAD)].append(index)
    cards = runs.column("gpu")
    return [(a, b) for same in alike.values() for a, b in itertools.combinations(same, 2) if cards[a] != cards[b]]


def ratios_held(pairs, misses, exposures, spreads):
    own = np.log([each.own_error(spreads) for each in exposures])
    return np.mean([abs(misses[a] - misses[b]) <= np.hypot(own[a], own[b]) for a, b in pairs])


def fit_card_spread(pairs, misses, exposures, spreads):
    """The least spread of a card's own error with which the ratios of two cards are in range as often as runs are."""
    tried = ([round(float(np.exp(-log)), 2), round(float(np.exp(log)), 2)] for log in np.arange(*_BOUNDS, 0.01))
    return next(
        each for each in tried if ratios_held(pairs, misses, exposures, spreads | {"card": each}) >= 1 - 2 * _TAIL
    )
