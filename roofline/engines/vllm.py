"""vLLM."""

from collections.abc import Iterator

from ...catalog.files import GIB
from ..memory.claims import Claims
from .budget import Memory
from .engine import PLAIN_DTYPES, Engine
from .setup import Deployment
from .shell import as_argument, beyond_one, command_line

_COUNTS_GRAPHS_SINCE = (0, 20)  # unverified for 0.20 to 0.23
_TAKES_ALL_MEMORY_SINCE = (0, 34)
_LEAST_MARGIN_BYTES = GIB
_MARGIN_OVER_ACTIVATIONS = 0.75


class Vllm(Engine):
    across_nodes = "join them in a Ray cluster, then run this on one"

    def pool_bytes(self, fraction: float, card: int, claims: Claims) -> float:
        """The fraction is of the whole card, and covers all but the CUDA context."""
        pool = fraction * card - claims.weights - claims.activations - claims.buffers
        if self.since(*_COUNTS_GRAPHS_SINCE):
            pool -= claims.graphs
        if self.since(*_TAKES_ALL_MEMORY_SINCE):
            margin = max(_LEAST_MARGIN_BYTES, _MARGIN_OVER_ACTIVATIONS * claims.activations)
            pool = min(pool, card - claims.total - margin)
        return pool

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        parallelism, takes_all = deployment.parallelism, self.since(*_TAKES_ALL_MEMORY_SINCE)
        flags = {
            "--tensor-parallel-size": parallelism.tp,
            "--pipeline-parallel-size": beyond_one(parallelism.pp),
            "--enable-expert-parallel": parallelism.expert_parallel,
            **self._precision_flags(deployment, memory, {"fp8": "fp8", **PLAIN_DTYPES}),
            "--gpu-memory-utilization": None if takes_all and memory.memory_fraction == 1 else memory.memory_fraction,
            "--max-model-len": deployment.max_model_len,
            "--max-num-seqs": memory.max_num_seqs,
            "--max-num-batched-tokens": memory.max_num_batched_tokens,
            "--kv-offloading-size": deployment.setup.kv_offload or None,
            "--distributed-executor-backend": "ray" if nodes > 1 else None,
        }
        return command_line(["vllm", "serve", as_argument(deployment.model.name)], flags)

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        if self.since(*_TAKES_ALL_MEMORY_SINCE) and memory.memory_fraction < (deployment.gpu.memory_fraction or 1):
            yield "This vLLM sizes its pool safely by itself: a memory fraction below 1 only wastes KV space."


ENGINE = Vllm
