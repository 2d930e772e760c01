"""Which of a model's parallelisms are worth trying for a question."""

from itertools import groupby, islice

from ..engines.budget import fits
from ..engines.setup import Deployment
from ..parallel.parallelism import GPUS_PER_HOST, Parallelism
from .remedies import require_fit

# How many pipeline depths to try for each TP. Over PCIe, stages are often a better use of cards than TP.
_NVLINK_DEPTHS, _PCIE_DEPTHS = 2, 4
_MOST_STAGES_OF_A_COUNT = 8


def smallest_layout(deployment: Deployment) -> Deployment:
    """The smallest TP within one host that holds a request of `max_model_len`. Or else InfeasibleError."""
    allowed = deployment.setup.parallelisms(deployment.model, GPUS_PER_HOST if deployment.gpu.has_peers else 1)
    layouts = [deployment.under(way) for way in allowed if way.pp == deployment.parallelism.pp]
    require_fit(layout := next(filter(fits, layouts), layouts[-1]))
    return layout


def smallest_layout_for_nodes(deployment: Deployment, gpus_per_node: int) -> Deployment:
    """Where the smallest TP would outgrow a node, pipeline stages join the nodes instead."""
    layout = smallest_layout(deployment)
    return layout if layout.parallelism.tp <= gpus_per_node else layouts_to_search(deployment, gpus_per_node)[0]


def layouts_to_search(deployment: Deployment, gpus_per_node: int) -> list[Deployment]:
    """Each TP with the fewest pipeline stages that fit, and a few more. Only the widest TP may outgrow a node."""
    if not deployment.gpu.has_peers:
        return [smallest_layout(deployment)]
    allowed = deployment.setup.parallelisms(deployment.model, gpus_per_node)
    depths = _NVLINK_DEPTHS if deployment.gpu.has_nvlink else _PCIE_DEPTHS
    layouts: list[Deployment] = []
    for tp, pipelines in groupby(allowed, lambda way: way.tp):
        may_outgrow = tp == allowed[-1].tp or deployment.setup.pp
        tried = (deployment.under(way) for way in pipelines if may_outgrow or way.gpus <= gpus_per_node)
        fitting = list(islice(filter(fits, tried), depths))
        layouts += [layout for layout in fitting if layout.parallelism.gpus <= gpus_per_node] or fitting[:1]
    return layouts or [smallest_layout(deployment)]


def ways_to_use_all(deployment: Deployment, count: int, gpus_per_node: int) -> list[Parallelism]:
    """Those whose replicas take exactly `count` cards between them, the smallest first."""
    deepest = deployment.setup.pp or _MOST_STAGES_OF_A_COUNT
    largest = count if deployment.gpu.has_peers else 1
    allowed = deployment.setup.parallelisms(deployment.model, gpus_per_node)
    even = (way for way in allowed if count % way.gpus == 0 and way.gpus <= largest and way.pp <= deepest)
    return sorted(even, key=lambda way: way.gpus)
