"""The published runs, and their forecasts under any set of engine constants."""

import csv
import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from roofcast.catalog.models import load_model
from roofcast.roofline.cards.lookup import calibrate
from roofcast.roofline.engines import find_engine
from roofcast.roofline.engines.step_time import Slowdown
from roofcast.roofline.forecast.disaggregated import DisaggregatedReplica
from roofcast.roofline.forecast.replica import ReplicaModel
from roofcast.roofline.forecast.uncertainty import FAST, SLOW
from roofcast.roofline.schema.job import OPTIONS, Job
from roofcast.roofline.search.candidates import candidates

METRICS = "ttft_ms", "tpot_ms", "output_tok_s"
_TRIED = {"decode": (0.8, 1.25), "prefill": (0.7, 1.4), "host": (0.6, 2.0)}
_USUAL_GROUPS = 9  # of a source
_card = cache(calibrate)


@dataclass(frozen=True)
class Run:
    row: dict
    job: Job

    @property
    def measured(self):
        return [float(self.row[f"measured_{metric}"] or math.nan) for metric in METRICS]

    @property
    def replicas(self):
        return self.job.sizing.replicas or 1

    def replica(self, constants, spec=False):
        """`constants` are by name, or by `engine.name` for one engine's own."""
        setup = self.job.setup
        own = {key.rpartition(".")[2]: value for key, value in constants.items() if key.startswith(f"{setup.engine}.")}
        common = {key: value for key, value in constants.items() if "." not in key}
        overheads = replace(find_engine(setup.engine).spec.overheads, **common | own)
        job = replace(self.job, spec=spec, sizing=replace(self.job.sizing, replicas=self.replicas))
        replica = candidates(job, [load_model(job.model, setup.weights)], [_card(self.row["gpu"])])[0][0].replica
        return replica if spec else _with_overheads(replica, overheads)

    @property
    def load(self):
        return self.job.scenarios[0], self.replicas

    def forecast(self, constants, spec=False):
        return self.means(self.replica(constants, spec))

    def means(self, replica):
        served = replica.simulator.run(*self.load)
        ttft, tpot = (served.statistic(metric, "mean") for metric in METRICS[:2])
        return [ttft, tpot, served.requests_per_s * served.mean_reply * self.replicas / served.replicas]


@dataclass(frozen=True)
class Runs:
    file: str

    @property
    def all(self):
        return _load(self.file)

    def column(self, name):
        return np.array([run.row[name] for run in self.all])

    def miss(self, task):
        """log(forecast / measured) of each metric, for a run's index and some constants."""
        index, constants, spec = task
        return np.log(np.divide(self.all[index].forecast(constants, spec), self.all[index].measured))

    def sensitivity(self, task):
        """A run's exposure, and the slope of each metric's logarithm by end of the range and by part of a step."""
        run = self.all[task[0]]
        replica = run.replica(task[1])
        usual = np.array([mean or math.nan for mean in run.means(replica)])  # a one-token reply has no TPOT

        def slope(part, factor):
            return np.log(run.means(replica.slowed(Slowdown(**{part: factor}))) / usual) / math.log(factor)

        slopes = [[slope(part, factors[end]) for part, factors in _TRIED.items()] for end in (FAST, SLOW)]
        return replica.exposure(*run.load), np.nan_to_num(slopes)

    def ranges(self, task):
        """Each metric's range as a plan would give it, as logarithms of ratios."""
        run = self.all[task[0]]
        replica = run.replica(task[1])
        ends = [run.means(replica.slowed(replica.exposure(*run.load).slowdown(end, task[2]))) for end in (FAST, SLOW)]
        ratios = np.log(np.divide([*ends, usual := run.means(replica)], usual))
        return ratios.min(axis=0), ratios.max(axis=0)

    def group_weights(self, counted):
        """Each group weighs 1, shared among those of its runs that are `counted`."""
        groups = self.column("group")
        sizes = Counter(groups[counted])
        return np.array([1 / sizes[group] if counts else 0 for group, counts in zip(groups, counted, strict=True)])

    def fit_weights(self, counted):
        """A source weighs the square root of its number of groups, since its groups share their hosts and habits."""
        sources, weights = self.column("source"), self.group_weights(counted)
        groups = {source: weights[sources == source].sum() for source in set(sources)}
        return weights * np.array([math.sqrt(_USUAL_GROUPS / max(groups[source], 1)) for source in sources])


def _with_overheads(replica, overheads):
    if not replica.upstream:
        return ReplicaModel(replica.deployment, replica.calibration, overheads, replica.simulator.router)
    prefill = replica.prefill._replace(replica=_with_overheads(replica.prefill.replica, overheads))
    return DisaggregatedReplica(replica.deployment, replica.calibration, prefill, overheads)


@cache
def _load(name):
    with Path(__file__).with_name(name).open(newline="", encoding="utf-8") as file:
        return [Run(row, Job.of(row["model"], **_options(row))) for row in csv.DictReader(file)]


def _options(row):
    given = {name: text for name, text in row.items() if text and name in OPTIONS}
    return {name: OPTIONS[name].parse(text) if OPTIONS[name].metavar else True for name, text in given.items()}
