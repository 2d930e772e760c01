"""Describes a deployment in the terms that the simulated scheduler knows."""

import math
from functools import cache

from ...catalog.files import GIB
from ..calibration import Calibration
from ..engines.memory_budget import Memory
from ..engines.setup import Deployment
from ..engines.step_time import EngineStepModel
from ..operations import HostToDevice
from ..simulation.kv_cache import PoolShape
from ..simulation.scheduler import ApiServer, SchedulerConfig

HOST_TRANSFER = HostToDevice("fp32", GIB)


def scheduler_config(
    deployment: Deployment, memory: Memory, step_model: EngineStepModel, calibration: Calibration
) -> SchedulerConfig:
    block, paging, overheads = memory.block_size, memory.paging, step_model.overheads

    @cache
    def prefix_bytes(blocks: int) -> int:
        # A recurrent layer can only go on from a saved state.
        return paging.prefix_bytes(blocks * block) + (paging.state_bytes if blocks else 0)

    @cache
    def sequence_bytes(blocks: int, found: int) -> int:
        return paging.sequence_bytes(blocks * block, found * block) + prefix_bytes(found)

    @cache
    def transient_bytes(blocks: int) -> int:
        return paging.transient_prefill_bytes(blocks, math.ceil(memory.max_num_batched_tokens / block))

    host_bytes = round(deployment.setup.kv_offload * GIB / deployment.parallelism.gpus * memory.ranks)
    return SchedulerConfig(
        step_time=step_model.seconds,
        pool=PoolShape(
            capacity=memory.ranks * memory.kv_pool_bytes,
            block_size=block,
            sequence_bytes=sequence_bytes,
            prefix_bytes=prefix_bytes,
            transient_prefill_bytes=None if deployment.engine.spec.window_share else transient_bytes,
            caches_prefixes=not deployment.setup.no_prefix_caching,
            host_capacity=host_bytes,
            host_rate=HOST_TRANSFER.bytes / calibration.seconds(HOST_TRANSFER) if host_bytes else math.inf,
        ),
        max_sequences=memory.ranks * memory.max_num_seqs,
        max_tokens=memory.max_num_batched_tokens,
        policy=deployment.policy,
        microbatches=deployment.microbatches,
        ranks=memory.ranks,
        receives_caches=deployment.role == "decode",
        api_server=_api_server(deployment, step_model),
        compile_seconds=overheads.compile_s if deployment.model.is_recurrent else 0,
    )


def _api_server(deployment: Deployment, step_model: EngineStepModel) -> ApiServer:
    overheads, slowdown = step_model.overheads, step_model.slowdown.host
    share = slowdown / deployment.api_servers
    return ApiServer(
        request_seconds=share * overheads.request_ms / 1e3,
        # A disaggregated fleet's prompts are tokenised once, on their way to a prefill worker.
        prompt_token_seconds=0 if deployment.role == "decode" else share * overheads.tokenise_us / 1e6,
        streaming_seconds=step_model.host.streaming_seconds,
        delay_seconds=slowdown * overheads.delay_ms / 1e3,
    )
