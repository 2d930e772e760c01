"""The command that starts the planned server, and what operators advise."""

from collections.abc import Iterator
from pathlib import Path

from ..engines import Engine
from ..engines.setup import Deployment
from ..schema.plan import Instructions
from ..search.fleet_search import Candidate
from ..simulation.router import RouterName
from ..workload.workload import Workload
from .bench_commands import benchmarks

_POLICIES = {"round-robin": "round_robin", "random": "random", "prefix": "cache_aware"}


def instructions(fleet: Candidate, workload: Workload, gpus_per_node: int, hit_share: float) -> Instructions:
    replica, workers = fleet.replica, [(pool.replica.deployment, pool.replica.memory) for pool in fleet.pools]
    deployment, memory, engine = replica.deployment, replica.memory, replica.deployment.engine
    nodes = [each.nodes(1, gpus_per_node) for each, _ in workers]
    commands = [engine.command(*worker, count) for worker, count in zip(workers, nodes, strict=True)]
    advice = [
        *_about_the_checkpoint(deployment),
        *_about_the_layout(deployment, max(nodes)),
        *_about_the_router(engine, replica.simulator.router, *(pool.workers + fleet.spare for pool in fleet.pools)),
        *engine.advice(deployment, memory),
        "If it runs out of memory, look for other processes on the card. Then plan again with a lower"
        " --memory-fraction, --max-model-len or --weights, in that order.",
    ]
    return Instructions(
        command=commands[0],
        benchmark_tool=engine.benchmark_tool(deployment, memory),
        benchmarks=benchmarks(deployment, memory, workload, 1 if replica.upstream else fleet.replicas, hit_share),
        advice=advice,
        prefill_command=next(iter(commands[1:]), None),
        files={name: text for worker in workers for name, text in engine.files(*worker).items()},
    )


def _about_the_checkpoint(deployment: Deployment) -> Iterator[str]:
    model, engine = deployment.model, deployment.engine
    made_up = model.estimated and "/" not in model.name and not Path(model.name).is_dir()
    if (made_up or model.name.endswith(".json")) and not model.gguf_type:
        yield "Put a real checkpoint's folder or Hub id in place of the model's name."
    if engine.needs_another_checkpoint(deployment):
        linears = (linear for layer, _ in model.kinds for linear in layer.linears if linear.dtype == "int4")
        group = max((linear.format.group or 0 for linear in linears), default=0)
        yield (
            f"Put a checkpoint with {model.weights} weights{f' in groups of {group}' if group else ''} in place of"
            f" {engine.checkpoint(deployment)}: {engine.title} does not make them from {model.converted_from} at load."
        )
    if deployment.setup.speculative == "eagle3" and not deployment.setup.draft_model:
        yield "Put a head that was trained for this model in place of EAGLE3_HEAD."
    if model.remote_code:
        yield "--trust-remote-code runs the publisher's own Python from the checkpoint. Read it first, or try without."


def _about_the_layout(deployment: Deployment, nodes: int) -> Iterator[str]:
    way = deployment.parallelism
    if way.expert_parallel and way.dp_attention == 1 and not deployment.setup.expert_parallel:
        yield f"Each GPU holds whole experts, because this checkpoint does not load with them sliced {way.tp} ways."
    if nodes > 1:
        yield f"A replica spans {nodes} machines: {deployment.engine.across_nodes}."
    if (width := deployment.parallelism.width) > 1 and not deployment.gpu.joins_by_nvlink(width):
        yield "With no NVLink, every layer's all-reduce crosses PCIe. Consider --pp, or replicas of one GPU each."


def _about_the_router(engine: Engine, router: RouterName, replicas: int, prefill_workers: int = 0) -> Iterator[str]:
    start = f"{engine.router} --port 9000 --worker-urls URL... --policy"
    if prefill_workers:
        yield f"Start {prefill_workers:,} prefill and {replicas:,} decode workers, each on its own GPUs and port."
        yield f"The benchmarks go through this router: {engine.disaggregated_router}"
        if router == "prefix" and prefill_workers > 1:
            yield "It must send a chat back to the prefill worker that has its history, as the cache_aware policy does."
    elif replicas > 1:
        yield f"Start {replicas:,} of these, each on its own GPUs and port, behind a {router} router."
        if router == "prefix":
            yield "That router sends a request to the replica that has its prefix. Another may need a larger fleet."
        if router in _POLICIES:
            yield f"Start the router with: {start} {_POLICIES[router]}"
        else:
            yield f"For that, use nginx with least_conn in its upstream block, or run: {start} power_of_two"
