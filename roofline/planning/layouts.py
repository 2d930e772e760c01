"""The ways of spreading one replica over GPUs that are worth trying."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from ...catalog.errors import InputError
from ..engines.budget import Deployment, budget
from ..parallel.sharding import valid_tps
from .fitting import MOST_STAGES, host_tps, require_fit, smallest_tp
from .setup import Setup


def smallest_layout(deployment: Deployment, setup: Setup) -> Deployment:
    """Raises InfeasibleError, with the remedies, if nothing fits."""
    if not setup.tp:
        deployment = replace(deployment, tp=smallest_tp(deployment) or host_tps(deployment)[-1])
    require_fit(deployment)
    return deployment


def smallest_layout_for_nodes(deployment: Deployment, setup: Setup, gpus_per_node: int) -> Deployment:
    """Where the smallest TP would outgrow a node, pipeline stages join the nodes instead."""
    layout = smallest_layout(deployment, setup)
    return layout if layout.tp <= gpus_per_node else layouts_to_search(deployment, setup, gpus_per_node)[0]


def layouts_to_search(deployment: Deployment, setup: Setup, gpus_per_node: int) -> list[Deployment]:
    """Each TP with the fewest pipeline stages that fit, and a few more. Only the widest TP may outgrow a node."""
    if deployment.gpu.compute_capability is None:  # a CPU has no peers
        return [smallest_layout(deployment, setup)]
    legal = valid_tps(deployment.model, deployment.expert_parallel)
    depths = 2 if deployment.gpu.has_nvlink else 4  # over PCIe, stages are often a better use of cards than TP
    tps = [setup.tp] if setup.tp else [tp for tp in legal if tp <= gpus_per_node]
    layouts: list[Deployment] = []
    for tp in tps:
        fitting = list(islice(_pipelines_that_fit(replace(deployment, tp=tp), setup), depths))
        in_a_node = [layout for layout in fitting if tp * layout.pp <= gpus_per_node]
        layouts += in_a_node or (fitting[:1] if tp == tps[-1] or setup.pp else [])
    return layouts or [smallest_layout(deployment, setup)]


def _pipelines_that_fit(deployment: Deployment, setup: Setup) -> Iterator[Deployment]:
    for pp in [setup.pp] if setup.pp else range(1, MOST_STAGES + 1):
        # An illegal layout is passed over here. If none is left, `smallest_layout` says what is wrong.
        with suppress(InputError):
            if budget(layout := replace(deployment, pp=pp)).fits:
                yield layout
