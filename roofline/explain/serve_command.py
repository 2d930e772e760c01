"""The command that starts the planned server, and what operators advise."""

import math
from collections.abc import Iterator
from pathlib import Path

from ..engines import Engine
from ..engines.setup import Deployment
from ..forecast.disaggregated import SplitModel
from ..forecast.replica import ReplicaModel
from ..schema.job import Sizing
from ..schema.plan import Instructions
from ..simulation.router import RouterName
from ..workload.workload import Workload
from .bench_commands import benchmarks

_POLICIES = {"round-robin": "round_robin", "random": "random", "prefix": "cache_aware"}


def instructions(
    replica: ReplicaModel, workload: Workload, serving: int, sizing: Sizing, hit_share: float
) -> Instructions:
    deployment, memory, engine = replica.deployment, replica.memory, replica.deployment.engine
    split = replica if isinstance(replica, SplitModel) else None
    workers = [replica, split.prefill] if split else [replica]
    nodes = [math.ceil(each.gpus / sizing.in_a_node(each.deployment.gpu)) for each in workers]
    commands = [engine.command(each.deployment, each.memory, count) for each, count in zip(workers, nodes, strict=True)]
    advice = [
        *_about_the_checkpoint(deployment),
        *_about_the_layout(deployment, max(nodes)),
        *(
            _about_the_split(engine, split.workers + sizing.spare, serving + sizing.spare, replica.trials.router)
            if split
            else _about_the_router(engine, serving + sizing.spare, replica.trials.router)
        ),
        *engine.advice(deployment, memory),
        "If it runs out of memory, look for other processes on the card; then lower the memory fraction, the context"
        " and the precision, in that order.",
    ]
    return Instructions(
        command=commands[0],
        benchmark_tool=engine.benchmark_tool(deployment, memory),
        benchmarks=benchmarks(deployment, memory, workload, 1 if split else serving, hit_share),
        advice=advice,
        prefill_command=commands[1] if split else None,
        files={name: text for each in workers for name, text in engine.files(each.deployment, each.memory).items()},
    )


def _about_the_checkpoint(deployment: Deployment) -> Iterator[str]:
    model, engine = deployment.model, deployment.engine
    made_up = model.estimated and "/" not in model.name and not Path(model.name).is_dir()
    if (made_up or model.name.endswith(".json")) and not engine.sheet.runs_gguf:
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
        yield "With no NVLink, every layer's traffic crosses PCIe: weigh --pp, or replicas of one GPU."


def _about_the_split(engine: Engine, prefill: int, decode: int, router: RouterName) -> Iterator[str]:
    yield f"Start {prefill:,} prefill and {decode:,} decode workers, each on its own GPUs and port."
    yield f"The router, which the benchmarks go through: {engine.split_router}"
    if router == "prefix" and prefill > 1:
        yield "It must send a chat back to the prefill worker that has its history, as the cache_aware policy does."


def _about_the_router(engine: Engine, replicas: int, router: RouterName) -> Iterator[str]:
    if replicas == 1:
        return
    yield f"Start {replicas:,} of these, each on its own GPUs and port, behind a {router} router."
    start = f"{engine.router} --port 9000 --worker-urls URL... --policy"
    if router == "prefix":
        yield "That router sends a request to the replica that has its prefix. Another may need a larger fleet."
    if router in _POLICIES:
        yield f"The router: {start} {_POLICIES[router]}"
    else:
        yield f"The router: nginx, with least_conn in its upstream block. Nearly as good: {start} power_of_two"
