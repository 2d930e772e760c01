"""The published runs that `make accuracy` fits to, and the constants that it leaves."""

from pathlib import Path

import numpy as np
import pytest

from roofcast.catalog.overheads import error_range

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/accuracy")
    import runs

    return runs.Runs("runs.csv").all + runs.Runs("techniques.csv").all


def test_every_source_is_credited(runs):
    notice = (CHECKOUT / "NOTICE").read_text()
    assert [source for source in {run.row["source"] for run in runs} if source not in notice] == []


def test_the_shipped_constants_still_forecast_the_runs(runs):
    """A change to the planner that fails this needs `make accuracy`, or is wrong."""
    sample = [run for run in runs if run.row["measured_tpot_ms"] and run.row["kind"] == "closed"][::12]
    ratios = np.array([run.measured[1] / run.forecast({})[1] for run in sample])
    lows, highs = np.array([error_range(run.error_sources).tpot for run in sample]).T
    assert np.mean(abs(1 / ratios - 1)) < 0.1
    assert np.mean((lows <= ratios) & (ratios <= highs)) >= 0.8
