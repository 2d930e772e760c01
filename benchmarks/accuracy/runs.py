"""The published runs, and their forecasts under any set of engine constants."""

import csv
import math
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from roofcast.catalog.models import load_model
from roofcast.roofline.calibration import calibrate
from roofcast.roofline.planning.job import OPTIONS, Job
from roofcast.roofline.planning.layouts import smallest_layout
from roofcast.roofline.planning.replica_model import ReplicaModel

METRICS = "ttft_ms", "tpot_ms", "output_tok_s"
FILE = Path(__file__).with_name("runs.csv")


class Run(NamedTuple):
    row: dict
    job: Job

    @property
    def measured(self):
        return [float(self.row[f"measured_{metric}"] or math.nan) for metric in METRICS]

    def replica(self, constants, spec=False):
        """`constants` are by name, or by `engine.name` for one engine's own."""
        setup, card = self.job.setup, calibrate(self.row["gpu"], spec)
        model = load_model(self.job.model, setup.weights)
        deployment = smallest_layout(setup.deploy(model, card.gpu, self.job.scenarios[0].longest))
        own = {key.rpartition(".")[2]: value for key, value in constants.items() if key.startswith(f"{setup.engine}.")}
        common = {key: value for key, value in constants.items() if "." not in key}
        return ReplicaModel(deployment, card, replace(deployment.engine.sheet.overheads, **common | own))

    @property
    def doubts(self):
        return self.replica({}).doubts(self.job.scenarios[0], 1)

    def forecast(self, constants, spec=False):
        served = self.replica(constants, spec).trials.serve(self.job.scenarios[0], 1)
        ttft, tpot = (served.statistic(metric, "mean") for metric in METRICS[:2])
        return [ttft, tpot, served.requests_per_s * served.mean_reply]


@cache
def load_runs():
    with FILE.open(newline="", encoding="utf-8") as file:
        return [Run(row, Job.of(row["model"], **_options(row))) for row in csv.DictReader(file)]


def column(name):
    return np.array([run.row[name] for run in load_runs()])


def miss(task):
    """log(forecast / measured) of each metric, for a run's index and some constants."""
    index, constants, spec = task
    run = load_runs()[index]
    return np.log(np.divide(run.forecast(constants, spec), run.measured))


def group_weights(counted):
    """Each group weighs 1, shared among those of its runs that are `counted`."""
    groups = column("group")
    sizes = Counter(groups[counted])
    return np.array([1 / sizes[group] if counts else 0 for group, counts in zip(groups, counted, strict=True)])


def _options(row):
    given = {name: text for name, text in row.items() if text and name in OPTIONS}
    return {name: OPTIONS[name].parse(text) if OPTIONS[name].metavar else True for name, text in given.items()}
