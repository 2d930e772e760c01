"""TensorRT-LLM."""

from collections.abc import Iterator

from ...catalog.files import GIB
from ..memory.claims import Claims
from .budget import Memory
from .engine import Engine
from .setup import Deployment
from .shell import as_argument, beyond_one, command_line


class Trtllm(Engine):
    across_nodes = "start this on all of them under MPI or Slurm, through trtllm-llmapi-launch"
    converts_at_load = False
    unset_kv_dtypes = ("int8", "fp8")

    def pool_bytes(self, fraction: float, card: int, claims: Claims) -> float:
        """The fraction is of what is still free after warming up."""
        return min(fraction * (card - claims.total), card - claims.total)

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        parallelism = deployment.parallelism
        flags = {
            "--trust_remote_code": deployment.model.remote_code,
            "--tp_size": parallelism.tp,
            "--pp_size": beyond_one(parallelism.pp),
            "--ep_size": parallelism.tp if parallelism.expert_parallel else None,
            "--max_seq_len": deployment.max_model_len,
            "--max_batch_size": memory.max_num_seqs,
            "--max_num_tokens": memory.max_num_batched_tokens,
            "--kv_cache_free_gpu_memory_fraction": memory.memory_fraction,
        }
        return command_line(["trtllm-serve", as_argument(deployment.model.name)], flags)

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        if size := round(deployment.setup.kv_offload * GIB / deployment.parallelism.gpus):
            yield f"The command does not offload KV: set kv_cache_config.host_cache_size to {size} in its options file."


ENGINE = Trtllm
