"""Chooses which of a model's parallel layouts are worth trying."""

from itertools import groupby, islice

from ...catalog.errors import InputError
from ..parallel.parallelism import GPUS_PER_HOST, Parallelism, data_parallelisms
from .memory_budget import will_start
from .oom_advice import require_fit
from .setup import Deployment

# How many pipeline depths to try for each TP. Over PCIe, stages are often a better use of cards than TP.
_NVLINK_DEPTHS, _PCIE_DEPTHS = 2, 4
_DP_ATTENTION_SIZES = 3


def smallest_layout(deployment: Deployment, node_size: int = GPUS_PER_HOST) -> Deployment:
    """The smallest TP that holds a request of `max_model_len`, or else the smallest pipeline within a node that does.

    A pipeline may also span nodes, if it takes the place of a TP that would. Raises InfeasibleError if nothing fits.
    """
    setup, has_peers = deployment.setup, deployment.gpu.has_peers
    allowed = setup.parallelisms(deployment.model, GPUS_PER_HOST if has_peers else 1)
    plain = [deployment.with_parallelism(way) for way in allowed if way.pp == deployment.parallelism.pp]
    layout = next(filter(will_start, plain), None)
    if layout and layout.parallelism.tp > node_size and not setup.tp:
        return layouts_to_search(deployment, node_size)[0]
    if not layout and has_peers and not (setup.pp or (setup.tp and deployment.engine.has("tensor_parallel"))):
        pipelines = sorted((way for way in allowed if way.gpus <= node_size), key=lambda way: (way.gpus, way.pp))
        layout = next(filter(will_start, map(deployment.with_parallelism, pipelines)), None)
    require_fit(layout := layout or plain[-1])
    return layout


def layouts_to_search(
    deployment: Deployment, node_size: int, gpus: int | None = None, spare: int = 0
) -> list[Deployment]:
    """Candidate layouts: each TP with the fewest pipeline stages that fit and a few more, then some with DP attention.

    With `gpus`, only those whose replicas use exactly so many GPUs, and outnumber the spares.
    """
    setup, model, gpu = deployment.setup, deployment.model, deployment.gpu
    allowed = setup.parallelisms(model, node_size if gpu.has_peers else 1)
    widest = allowed[-1].tp

    def is_possible(way: Parallelism) -> bool:
        divides = not gpus or (gpus % way.gpus == 0 and gpus > spare * way.gpus)
        return divides and (gpu.has_peers or way.gpus == 1)

    allowed = list(filter(is_possible, allowed))
    if gpus and not allowed:
        raise InputError(f"{gpus} × {gpu.name} cannot be split as --tp, --pp and --spare ask.")
    layouts: list[Deployment] = []
    for tp, pipelines in groupby(allowed, lambda way: way.tp):
        may_span_nodes = tp == widest or setup.pp or gpus
        tried = (deployment.with_parallelism(way) for way in pipelines if may_span_nodes or way.gpus <= node_size)
        fitting = list(islice(filter(will_start, tried), _NVLINK_DEPTHS if gpu.has_nvlink else _PCIE_DEPTHS))
        layouts += [layout for layout in fitting if gpus or layout.parallelism.gpus <= node_size] or fitting[:1]
    if not (setup.tp or (setup.pp or 1) > 1 or setup.dp_attention):
        # For each number of GPUs, the ranks have the smallest TP that fits.
        sizes = groupby(filter(is_possible, data_parallelisms(model, node_size)), lambda way: way.gpus)
        smallest = (next(filter(will_start, map(deployment.with_parallelism, ways)), None) for _, ways in sizes)
        ranks = list(islice(filter(None, smallest), _DP_ATTENTION_SIZES))
        layouts += [each for each in ranks if each.parallelism.gpus <= max(node_size, 2 * ranks[0].parallelism.gpus)]
    if gpus and not layouts:
        require_fit(deployment.with_parallelism(max(allowed, key=lambda way: (way.gpus, way.tp))))
    return layouts or [smallest_layout(deployment)]
