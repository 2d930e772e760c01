"""Refits the constants of the serving techniques to techniques.csv, and rewrites their table in docs/accuracy.md."""

import multiprocessing
from functools import partial

import numpy as np
import tomlkit
from constants import METRIC_WEIGHTS, Fitter
from ranges import fit_spreads
from refit import OVERHEADS, TPOT, mean_error, rewrite, store, stored, without, worth_of_each
from runs import Runs

RUNS = Runs("techniques.csv")
# As in constants.py, with the kinds of run that each bears on.
_SPECULATING, _RANKED = ("speed-up", "speculation"), ("data-parallel attention", "disaggregation")
PRIORS = {
    "verify_ms": (0.5, 1.0, _SPECULATING),
    "lockstep_us": (0, 10, _RANKED),
    "llama.cpp.unpack_clocks": (25, 20, ("llama.cpp",)),
    "llama.cpp.multiply_clocks": (3, 2, ("llama.cpp",)),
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

    def weights(self, misses):
        """A gain in tokens/s at a fixed number of users is a gain in TPOT, and weighs as that does."""
        as_tpot = METRIC_WEIGHTS["tpot_ms"] / METRIC_WEIGHTS["output_tok_s"]
        return super().weights(misses) * np.where(RUNS.column("kind") == "speed-up", as_tpot, 1)[:, None]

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
        left_out = fitter.left_out(values, fitted, slopes, groups)
        worth = worth_of_each(fitter, values, fitted, slopes, groups)
        sensitivities = pool.map(RUNS.sensitivity, [(index, fitter.named(values)) for index in range(len(groups))], 1)
    spreads = fit_spreads(
        RUNS, without(left_out, kinds == "speed-up"), sensitivities, document["spreads"].unwrap(), ["technique"]
    )
    store(document, fitter.named(values), spreads)
    OVERHEADS.write_text(tomlkit.dumps(document))
    rewrite("docs/accuracy.md", "technique constants", worth)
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


if __name__ == "__main__":
    main()
