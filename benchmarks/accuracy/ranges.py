"""Fits the ranges: the usual ratio of measured to forecast at each end, and how much each source of error widens it."""

from typing import get_args

import numpy as np
from scipy.optimize import linprog

from roofcast.catalog.overheads import ErrorSource

ERROR_SOURCES = [cause for cause in get_args(ErrorSource) if cause != "technique"]  # which techniques.py fits
FIELDS = "ttft", "tpot", "throughput"
_TAIL = 0.05  # of runs, beyond each end
_LEAST_WIDENING = 0.03  # where the runs are too few to show any


def error_source_table(runs):
    """For each run, a 1 for the usual range and for each source of error that applies."""
    return np.array(
        [[1, *(cause in causes for cause in ERROR_SOURCES)] for causes in (run.error_sources for run in runs.all)]
    )


def fit_ends(runs, misses, table):
    """Logarithms of the low and the high ratio, for each column of `table`."""
    known = ~np.isnan(misses)
    weights = runs.group_weights(known)[known]
    return -_upper_quantile(misses[known], table[known], weights), _upper_quantile(
        -misses[known], table[known], weights
    )


def holds(misses, table, ends):
    return (table @ ends[0] <= -misses) & (-misses <= table @ ends[1])


def _upper_quantile(values, table, weights):
    """Quantile regression, as a linear programme over the terms and each value's excess above and below."""
    count, terms = table.shape
    costs = np.concatenate([np.zeros(terms), (1 - _TAIL) * weights, _TAIL * weights])
    equations = np.hstack([table, np.eye(count), -np.eye(count)])
    bounds = [(_LEAST_WIDENING, None)] * terms + [(0, None)] * 2 * count
    return linprog(costs, A_eq=equations, b_eq=values, bounds=bounds).x[:terms]
