"""Which of a model's parallelisms are worth trying for a question."""

from itertools import groupby, islice

from ..parallel.parallelism import GPUS_PER_HOST, Parallelism, data_parallelisms
from .memory_budget import fits
from .oom_advice import require_fit
from .setup import Deployment

# How many pipeline depths to try for each TP. Over PCIe, stages are often a better use of cards than TP.
_NVLINK_DEPTHS, _PCIE_DEPTHS = 2, 4
_RANKED_SIZES = 3
_MOST_STAGES_OF_A_COUNT = 8


def smallest_layout(deployment: Deployment) -> Deployment:
    """The fewest GPUs of one host that holds a request of `max_model_len`. Or else InfeasibleError."""
    allowed = deployment.setup.parallelisms(deployment.model, GPUS_PER_HOST if deployment.gpu.has_peers else 1)
    by_layers = deployment.gpu.has_peers and not deployment.engine.has("tensor_parallel")
    depths = range(1, GPUS_PER_HOST + 1) if by_layers and not deployment.setup.pp else [deployment.parallelism.pp]
    layouts = [deployment.under(way) for way in allowed if way.pp in depths]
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
    return layouts + _with_ranks(deployment, gpus_per_node) or [smallest_layout(deployment)]


def _with_ranks(deployment: Deployment, gpus_per_node: int) -> list[Deployment]:
    """Data-parallel attention on the fewest GPUs that fit, and on more, each at the smallest TP."""
    setup = deployment.setup
    if setup.tp or (setup.pp or 1) > 1 or setup.dp_attention or not deployment.model.is_moe:
        return []
    sizes = groupby(data_parallelisms(deployment.model, gpus_per_node), lambda way: way.gpus)
    smallest = (next(filter(fits, map(deployment.under, ways)), None) for _, ways in sizes)
    layouts = list(islice(filter(None, smallest), _RANKED_SIZES))
    return [each for each in layouts if each.parallelism.gpus <= max(gpus_per_node, 2 * layouts[0].parallelism.gpus)]


def ways_to_use_all(deployment: Deployment, count: int, gpus_per_node: int) -> list[Parallelism]:
    """Those whose replicas take exactly `count` cards between them, the smallest first."""
    deepest = deployment.setup.pp or _MOST_STAGES_OF_A_COUNT
    largest = count if deployment.gpu.has_peers else 1
    allowed = deployment.setup.parallelisms(deployment.model, gpus_per_node)
    if not (deployment.setup.tp or deployment.setup.pp or deployment.setup.dp_attention):
        allowed += [way for way in data_parallelisms(deployment.model, gpus_per_node) if way.tp == 1]
    even = (way for way in allowed if count % way.gpus == 0 and way.gpus <= largest and way.pp <= deepest)
    return sorted(even, key=lambda way: way.gpus)
