"""Refits catalog/overheads.toml to runs.csv, and rewrites the figures in docs/accuracy.md and the README."""

import multiprocessing
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit
from constants import PRIORS, Fitter
from ranges import fit_card_spread, fit_spreads, pairs_of_cards, ratios_held
from runs import Runs

RUNS = Runs("runs.csv")
CHECKOUT = Path(__file__).parents[2]
OVERHEADS = CHECKOUT / "catalog/overheads.toml"
TTFT, TPOT, THROUGHPUT = range(3)
_CAUSES = "decode", "prefill", "host", "borrowed", "experts", "pcie"  # techniques.py fits that of a technique
_ROUNDS = 2
_WORST_AT_DATASHEET = 95  # a percentile


def main():
    document = tomlkit.parse(OVERHEADS.read_text())
    values = stored(document, PRIORS)
    sources = RUNS.column("source")
    with multiprocessing.Pool() as pool:
        parallel_map = partial(pool.imap, chunksize=4)
        fitter = Fitter(RUNS, PRIORS, parallel_map)
        _progress("Taking slopes")
        slopes = fitter.slopes(values, fitter.misses(values))
        values = fitter.rounded(fitter.refine(values, None, slopes, _ROUNDS))
        fitted = fitter.misses(values)
        left_out = np.empty_like(fitted)
        for source in dict.fromkeys(sources):
            _progress(f"Leaving out {source}")
            own = sources == source
            left_out[own] = fitter.misses(fitter.solve(values, without(fitted, own), slopes), own)[own]
        datasheet = fitter.misses(values, spec=True)
        _progress("Leaving out each constant")
        worth = worth_of_each(fitter, values, fitted, slopes, sources)
        for misses in (fitted, left_out, datasheet):
            misses[RUNS.column("kind") == "open", THROUGHPUT] = np.nan  # which is the rate that was sent
        _progress("Fitting the ranges")
        tasks = [(index, fitter.named(values)) for index in range(len(sources))]
        sensitivities = list(parallel_map(RUNS.sensitivity, tasks))
        spreads = fit_spreads(RUNS, left_out, sensitivities, document["spreads"].unwrap(), _CAUSES)
        ranges = np.array(list(parallel_map(RUNS.ranges, [(*task, spreads) for task in tasks])))
    ratios = pairs_of_cards(RUNS, left_out[:, TPOT]), left_out[:, TPOT], [each for each, _ in sensitivities]
    spreads["card"] = fit_card_spread(*ratios, spreads)
    store(document, fitter.named(values), spreads)
    _store_datasheet_error(document, datasheet)
    OVERHEADS.write_text(tomlkit.dumps(document))
    rewrite("docs/accuracy.md", "errors", _errors(fitted, left_out, datasheet))
    rewrite("docs/accuracy.md", "sources", _sources(left_out))
    rewrite("docs/accuracy.md", "constants", worth)
    rewrite("docs/accuracy.md", "ranges", [*coverage(RUNS, left_out, ranges), _ratio_coverage(*ratios, spreads)])
    rewrite("README.md", "errors", [[row[0], row[3], row[4]] for row in _errors(fitted, left_out, datasheet)[:4]])


def worth_of_each(fitter, values, fitted, slopes, folds):
    """A table of the error on the runs left out, with all the constants and without each."""
    rows = [["All of them", f"{fitter.error(fitter.left_out(values, fitted, slopes, folds)):.2%}"]]
    for name in fitter.named(values):
        error = fitter.error(fitter.left_out_without(name, values, fitted, slopes, folds))
        rows.append([f"Without `{name}`", f"{error:.2%}"])
    return [["Constants", "Error, left out"], *rows]


def mean_error(table, misses, runs, signed=False):
    """Over groups, of the mean within each. A run counts as at most 100% wrong."""
    weights = table.group_weights(runs & ~np.isnan(misses))
    errors = np.nan_to_num(np.minimum(np.expm1(misses), 1))
    return (
        f"{np.average(errors if signed else abs(errors), weights=weights):{'+' * signed}.1%}" if weights.any() else ""
    )


def _errors(fitted, left_out, datasheet):
    kinds = RUNS.column("kind")
    measures = {
        "TPOT, closed loop": (TPOT, kinds == "closed"),
        "TPOT, open loop": (TPOT, kinds == "open"),
        "TTFT": (TTFT, kinds != ""),
        "Tokens/s at saturation or from fixed clients": (THROUGHPUT, kinds != "open"),
    }
    rows = [
        [
            name,
            (runs & ~np.isnan(fitted[:, metric])).sum(),
            *(mean_error(RUNS, each[:, metric], runs) for each in (fitted, left_out, datasheet)),
        ]
        for name, (metric, runs) in measures.items()
    ]
    return [["Mean error", "Runs", "Fitted", "Source left out", "Datasheet peaks"], *rows]


def _sources(left_out):
    sources, kinds, rows = RUNS.column("source"), RUNS.column("kind"), []
    for source, kind in sorted(set(zip(sources, kinds, strict=True))):
        runs = (sources == source) & (kinds == kind)
        tpot, ttft, tokens = (mean_error(RUNS, left_out[:, metric], runs) for metric in (TPOT, TTFT, THROUGHPUT))
        rows.append(
            [
                f"{source}, {kind}",
                runs.sum(),
                tpot,
                mean_error(RUNS, left_out[:, TPOT], runs, signed=True),
                ttft,
                tokens,
            ]
        )
    return [["Source left out", "Runs", "TPOT", "TPOT bias", "TTFT", "Tokens/s"], *rows]


def coverage(runs, misses, ranges):
    rows = [["Range of", "Runs", "Measurement in range", "Median of high / low"]]
    for metric, name in enumerate(("TTFT", "TPOT", "Tokens/s")):
        known = ~np.isnan(misses[:, metric])
        (low, high), measured = ranges[known, :, metric].T, -misses[known, metric]
        held = np.average((low <= measured) & (measured <= high), weights=runs.group_weights(known)[known])
        rows.append([name, known.sum(), f"{held:.0%}", f"{np.exp(np.median(high - low)):.2f}"])
    return rows


def _ratio_coverage(pairs, misses, exposures, spreads):
    own = np.log([each.own_error(spreads) for each in exposures])
    width = np.exp(2 * np.median([np.hypot(own[a], own[b]) for a, b in pairs]))
    held = ratios_held(pairs, misses, exposures, spreads)
    return ["One card's TPOT over another's", f"{len(pairs)} pairs", f"{held:.0%}", f"{width:.2f}"]


def store(document, values, spreads):
    for name, value in values.items():
        table_of(document, name)[name.rpartition(".")[2]] = value
    document["spreads"].update(spreads)


def _store_datasheet_error(document, misses):
    slowest = np.exp(np.nanpercentile(abs(misses), _WORST_AT_DATASHEET, axis=0)).round(2).tolist()
    throughput = [round(1 / slowest[THROUGHPUT], 2), 1.0]
    document["datasheet"].update(ttft=[1.0, slowest[TTFT]], tpot=[1.0, slowest[TPOT]], throughput=throughput)


def stored(document, names):
    return np.array([float(table_of(document, name)[name.rpartition(".")[2]]) for name in names])


def table_of(document, name):
    return document["engines"][name.rpartition(".")[0]] if "." in name else document["overheads"]


def without(misses, runs):
    misses = misses.copy()
    misses[runs] = np.nan
    return misses


def rewrite(page, name, rows):
    """The table that follows the comment `<!-- make accuracy: NAME -->`."""
    header, *body = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    table = "".join([header, "|---|" + "--:|" * (len(rows[0]) - 1) + "\n", *body])
    path = CHECKOUT / page
    text, found = re.subn(
        rf"(<!-- make accuracy: {name} -->\n)(\|.*\n)*", lambda match: match[1] + table, path.read_text()
    )
    assert found == 1, f"{page} has no place for {name}"
    path.write_text(text)


def _progress(text):
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
