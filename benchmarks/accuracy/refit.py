"""Refits catalog/overheads.toml to runs.csv, and rewrites the figures in docs/accuracy.md and the README."""

import multiprocessing
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit
from constants import PRIORS, Fitter
from ranges import ERROR_SOURCES, FIELDS, error_source_table, fit_ends, holds
from runs import Runs

RUNS = Runs("runs.csv")
CHECKOUT = Path(__file__).parents[2]
OVERHEADS = CHECKOUT / "catalog/overheads.toml"
TTFT, TPOT, THROUGHPUT = range(3)
_ROUNDS = 2
_WORST_AT_DATASHEET = 95  # a percentile


def main():
    document = tomlkit.parse(OVERHEADS.read_text())
    values = stored(document, PRIORS)
    sources = RUNS.column("source")
    with multiprocessing.Pool() as pool:
        fitter = Fitter(RUNS, PRIORS, partial(pool.imap, chunksize=4))
        _progress("Taking slopes")
        slopes = fitter.slopes(values, fitter.misses(values))
        values = fitter.rounded(fitter.refine(values, None, slopes, _ROUNDS))
        fitted = fitter.misses(values)
        left_out = np.empty_like(fitted)
        for source in dict.fromkeys(sources):
            _progress(f"Leaving out {source}")
            own = sources == source
            others = fitter.refine(fitter.solve(values, without(fitted, own), slopes), ~own, slopes, _ROUNDS)
            left_out[own] = fitter.misses(others, own)[own]
        datasheet = fitter.misses(values, spec=True)
    for misses in (fitted, left_out, datasheet):
        misses[RUNS.column("kind") == "open", THROUGHPUT] = np.nan  # which is the rate that was sent
    table = error_source_table(RUNS)
    ends = [fit_ends(RUNS, left_out[:, metric], table) for metric in (TTFT, TPOT, THROUGHPUT)]
    _store(document, fitter.named(values), ends, datasheet)
    rewrite("docs/accuracy.md", "errors", _errors(fitted, left_out, datasheet))
    rewrite("docs/accuracy.md", "sources", _sources(left_out))
    rewrite("docs/accuracy.md", "ranges", _ranges(ends, left_out, table))
    rewrite("README.md", "errors", [[row[0], row[3], row[4]] for row in _errors(fitted, left_out, datasheet)[:4]])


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


def _ranges(ends, left_out, table):
    """Coverage is of ranges fitted without the run's source, too."""
    misses, sources = left_out[:, TPOT], RUNS.column("source")
    held = np.zeros(len(misses), bool)
    for own in (sources == source for source in set(sources)):
        held[own] = holds(misses, table, fit_ends(RUNS, without(misses, own), table))[own]
    rows = []
    for term, name in enumerate(("Any run", *(f"× {cause}" for cause in ERROR_SOURCES))):
        runs = (table[:, term] > 0) & ~np.isnan(misses)
        ratios = (f"{np.exp(low[term]):.2f} – {np.exp(high[term]):.2f}" for low, high in ends)
        rows.append([name, *ratios, runs.sum(), f"{held[runs].mean():.0%}"])
    return [["Range", "TTFT", "TPOT", "Tokens/s", "Runs", "Runs with TPOT in range"], *rows]


def _store(document, values, ends, datasheet):
    for name, value in values.items():
        table_of(document, name)[name.rpartition(".")[2]] = value
    for term, name in enumerate(("usual", *ERROR_SOURCES)):
        for field, pair in zip(FIELDS, ends, strict=True):
            document["error"][name][field] = [round(float(np.exp(end[term])), 2) for end in pair]
    slowest = np.exp(np.nanpercentile(abs(datasheet), _WORST_AT_DATASHEET, axis=0)).round(2).tolist()
    document["error"]["datasheet"].update(ttft=[1.0, slowest[TTFT]], tpot=[1.0, slowest[TPOT]])
    document["error"]["datasheet"]["throughput"] = [round(1 / slowest[THROUGHPUT], 2), 1.0]
    OVERHEADS.write_text(tomlkit.dumps(document))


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
