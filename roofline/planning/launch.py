"""The command that starts the planned server, and what operators advise."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..engines import Engine
from ..engines.budget import Memory
from ..engines.setup import Deployment
from ..simulation.router import RouterName
from ..workload.workload import Workload
from .benchmarks import benchmarks
from .job import Sizing

_POLICIES = {"round-robin": "round_robin", "random": "random", "prefix": "cache_aware"}


class Instructions(msgspec.Struct, frozen=True):
    command: str  # for one replica
    benchmark_tool: str  # the words with which every benchmark begins
    benchmarks: dict[str, str]  # by what each checks
    advice: list[str]


def instructions(
    deployment: Deployment, memory: Memory, workload: Workload, serving: int, sizing: Sizing, hit_share: float
) -> Instructions:
    engine, nodes = deployment.engine, math.ceil(deployment.parallelism.gpus / sizing.gpus_per_node)
    advice = [
        *_about_the_checkpoint(deployment, memory),
        *_about_the_layout(deployment, nodes),
        *_about_the_router(engine, serving + sizing.spare, sizing.router),
        *engine.advice(deployment, memory),
        "If it runs out of memory, look for other processes on the card; then lower the memory fraction, the context"
        " and the precision, in that order.",
    ]
    command, tool = engine.command(deployment, memory, nodes), engine.benchmark_tool(deployment, memory)
    return Instructions(command, tool, benchmarks(deployment, memory, workload, serving, hit_share), advice)


def _about_the_checkpoint(deployment: Deployment, memory: Memory) -> Iterator[str]:
    model, engine = deployment.model, deployment.engine
    made_up = model.estimated and "/" not in model.name and not Path(model.name).is_dir()
    if made_up or model.name.endswith(".json"):
        yield "Put a real checkpoint's folder or Hub id in place of the model's name."
    if model.converted_from and not engine.makes_weights(deployment):
        yield (
            f"Name a checkpoint with {model.weights} weights in the command: {engine.title} does not make them from"
            f" {model.converted_from} at load."
        )
    if model.remote_code:
        yield "--trust-remote-code runs the publisher's own Python from the checkpoint. Read it first, or try without."
    if memory.kv_dtype in engine.unset_kv_dtypes:
        yield f"The command does not set the {memory.kv_dtype} KV cache: see how {engine.title} enables one."


def _about_the_layout(deployment: Deployment, nodes: int) -> Iterator[str]:
    if nodes > 1:
        yield f"A replica spans {nodes} machines: {deployment.engine.across_nodes}."
    if deployment.parallelism.tp > 1 and not deployment.gpu.joins_by_nvlink(deployment.parallelism.tp):
        yield "With no NVLink, every layer's all-reduce crosses PCIe: weigh --pp, or replicas of one GPU."


def _about_the_router(engine: Engine, replicas: int, router: RouterName) -> Iterator[str]:
    if replicas == 1:
        return
    yield f"Start {replicas:,} of these, each on its own GPUs and port, behind a {router} router."
    start = f"{engine.router} --port 9000 --worker-urls URL... --policy"
    if router in _POLICIES:
        yield f"The router: {start} {_POLICIES[router]}"
    else:
        yield f"The router: nginx, with least_conn in its upstream block. Nearly as good: {start} power_of_two"
