"""Refits the constants of the serving techniques to techniques.csv, and rewrites their table in docs/accuracy.md."""

import multiprocessing
from functools import partial

import numpy as np
import tomlkit
from constants import Fitter
from ranges import FIELDS, fit_ends
from refit import OVERHEADS, TPOT, mean_error, rewrite, stored, table_of, without
from runs import Runs

from roofcast.catalog.overheads import error_range

RUNS = Runs("techniques.csv")
# As in constants.py, with the kinds of run that each bears on.
_SPECULATING, _RANKED = ("speed-up", "speculation"), ("data-parallel attention", "disaggregation")
PRIORS = {
    "draft_us": (100, 150, _SPECULATING),
    "verify_ms": (0.3, 0.7, _SPECULATING),
    "sglang.speculating_launch_us": (0, 2000, _SPECULATING),
    "lockstep_us": (0, 10, _RANKED),
    "ranks_prefill_factor": (1, 0.3, _RANKED),
    "handover_ms": (20, 150, _RANKED[1:]),
    "llama.cpp.unpack_clocks": (25, 20, ("llama.cpp",)),
    "llama.cpp.multiply_clocks": (3, 2, ("llama.cpp",)),
    "llama.cpp.small_kernel_factor": (2, 1.5, ("llama.cpp",)),
    "llama.cpp.attention_prefill_factor": (1.5, 1.5, ("llama.cpp",)),
}
_ROUNDS = 2


class GainFitter(Fitter):
    """Where a source gives no lengths, only a run's gain over the first of its group counts."""

    def misses(self, values, runs=None, spec=False):
        misses, groups = super().misses(values, runs, spec), RUNS.column("group")
        for group in set(groups[RUNS.column("kind") == "speed-up"]):
            plain, *others = np.flatnonzero(groups == group)
            misses[others] -= misses[plain]
            misses[plain] = np.nan
        return misses

    def bears_on(self, name):
        return np.isin(RUNS.column("kind"), PRIORS[name][2])


def main():
    document = tomlkit.parse(OVERHEADS.read_text())
    groups, kinds = RUNS.column("group"), RUNS.column("kind")
    with multiprocessing.Pool() as pool:
        fitter = GainFitter(RUNS, PRIORS, pool.imap)
        values = stored(document, PRIORS)
        slopes = fitter.slopes(values, fitter.misses(values))
        values = fitter.rounded(fitter.refine(values, None, slopes, _ROUNDS))
        fitted = fitter.misses(values)
    left_out = fitted.copy()
    for own in (groups == group for group in set(groups)):  # along the slopes, since a simulation of each is slow
        left_out[own] += (slopes @ fitter.moves(values, without(fitted, own), slopes))[own]
    for name, value in fitter.named(values).items():
        table_of(document, name)[name.rpartition(".")[2]] = value
    document["error"]["technique"].update(_widening(left_out))
    OVERHEADS.write_text(tomlkit.dumps(document))
    error = partial(mean_error, RUNS)
    rows = [
        [
            kind.capitalize().replace("Llama", "llama"),
            own.sum(),
            error(fitted[:, TPOT], own),
            *(error(each, own) for each in left_out.T[[1, 0, 2]]),
        ]
        for kind, own in ((kind, kinds == kind) for kind in dict.fromkeys(kinds))
    ]
    rewrite(
        "docs/accuracy.md",
        "techniques",
        [["Technique", "Runs", "TPOT, fitted", "Group left out", "TTFT", "Tokens/s"], *rows],
    )


def _widening(left_out):
    """What the range of a run's other sources of error must be multiplied by."""
    ranges = [error_range(cause for cause in run.error_sources if cause != "technique") for run in RUNS.all]
    counted, ones = np.array(["technique" in run.error_sources for run in RUNS.all]), np.ones((len(ranges), 1))
    for metric, field in enumerate(FIELDS):
        lows, highs = np.log([getattr(each, field) for each in ranges]).T
        misses = without(left_out, ~counted)[:, metric]
        ends = fit_ends(RUNS, misses + lows, ones)[0], fit_ends(RUNS, misses + highs, ones)[1]
        yield field, [round(float(np.exp(end[0])), 2) for end in ends]


if __name__ == "__main__":
    main()
