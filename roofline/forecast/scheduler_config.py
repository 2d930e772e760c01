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
from ..simulation.scheduler import SchedulerConfig

HOST_TRANSFER = HostToDevice("fp32", GIB)


def scheduler_config(
    deployment: Deployment, memory: Memory, step_model: EngineStepModel, calibration: Calibration
) -> SchedulerConfig:
    block, paging, overheads = memory.block_size, memory.paging, step_model.overheads
    receives_caches = deployment.role == "decode"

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
            host_capacity=host_bytes,
            host_rate=HOST_TRANSFER.bytes / calibration.seconds(HOST_TRANSFER) if host_bytes else math.inf,
        ),
        max_sequences=memory.ranks * memory.max_num_seqs,
        max_tokens=memory.max_num_batched_tokens,
        policy=deployment.engine.spec.policy,
        microbatches=deployment.microbatches,
        ranks=memory.ranks,
        receives_caches=receives_caches,
        intake_seconds=0 if receives_caches else overheads.request_ms / 1e3 / memory.ranks,
        compile_seconds=overheads.compile_s if deployment.model.is_recurrent else 0,
        delay_seconds=(overheads.handover_ms if receives_caches else overheads.delay_ms) / 1e3,
    )
