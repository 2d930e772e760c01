"""The published runs that `make accuracy` fits to, and their forecasts."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def golden(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/accuracy")
    return import_module("golden")


def test_every_source_is_credited(golden):
    notice, sources = (
        (CHECKOUT / "NOTICE").read_text(),
        {s for table in golden.TABLES for s in golden.Runs(table).column("source")},
    )
    assert [source for source in sources if source not in notice] == []


def test_every_forecast_is_the_stored_one(golden):
    """If the change is meant, run `make accuracy` and read the diff of forecasts.csv."""

    def figures(line):
        return pytest.approx([float(cell) for cell in line.split(",")[-3:]], rel=0.005)

    stored = golden.GOLDEN.read_text().splitlines()[1:]
    assert [
        (old, new) for old, new in zip(stored, golden.lines(), strict=True) if figures(old) != figures(new).expected
    ] == []


def test_the_stored_forecasts_are_near_the_measurements(golden):
    runs = golden.Runs("runs.csv").all
    forecasts = np.loadtxt(golden.GOLDEN, delimiter=",", skiprows=1, usecols=4, max_rows=len(runs))
    closed = [
        abs(tpot / run.measured[1] - 1)
        for run, tpot in zip(runs, forecasts, strict=True)
        if run.row["kind"] == "closed"
    ]
    assert np.nanmean(closed) < 0.1
