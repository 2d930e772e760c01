"""TensorRT-LLM."""

from ...catalog.files import GIB
from ..memory.footprint import MemoryFootprint
from .engine import Engine
from .memory_budget import Memory
from .setup import Deployment
from .shell import as_json, beyond_one, command_line

_DECODING_TYPES = {"ngram": "NGram", "draft": "DraftTarget", "eagle3": "Eagle", "mtp": "MTP"}
_SHORT_REQUEST = 256  # tokens
_LONGEST_NGRAM = 2


class Trtllm(Engine):
    across_nodes = "start this on all of them under MPI or Slurm, through trtllm-llmapi-launch"
    disaggregated_router = (
        "trtllm-serve disaggregated -c FILE, with their URLs under context_servers and generation_servers"
    )
    converts_at_load = False

    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """The pool, where the fraction is of what is still free after warming up."""
        return min(fraction * (card - footprint.total), card - footprint.total)

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        parallelism = deployment.parallelism
        flags = {
            "--trust_remote_code": deployment.model.remote_code,
            "--tp_size": parallelism.width,
            "--pp_size": beyond_one(parallelism.pp),
            "--ep_size": parallelism.width if parallelism.expert_parallel else None,
            "--max_seq_len": deployment.max_model_len,
            "--max_batch_size": memory.max_num_seqs,
            "--max_num_tokens": memory.max_num_batched_tokens,
            "--kv_cache_free_gpu_memory_fraction": memory.memory_fraction,
            "--extra_llm_api_options": next(iter(self.files(deployment, memory)), None),
        }
        return command_line(["trtllm-serve", self.checkpoint(deployment)], flags)

    def files(self, deployment: Deployment, memory: Memory) -> dict[str, str]:
        """A file of the settings that have no flag. It is written as JSON, which is also YAML."""
        options = self._options(deployment, memory)
        return {f"{deployment.role or 'trtllm'}-options.yaml": options} if options else {}

    def _options(self, deployment: Deployment, memory: Memory) -> str | None:
        host_bytes = round(deployment.setup.kv_offload * GIB / deployment.parallelism.gpus)
        cache: dict[str, object] = {"dtype": "fp8"} if memory.kv_dtype == "fp8" else {}
        if host_bytes:
            cache["host_cache_size"] = host_bytes
        if (setup := deployment.setup).no_prefix_caching:
            cache["enable_block_reuse"] = False
        is_unoverlapped = deployment.role == "prefill" or setup.speculative in ("ngram", "draft")
        balance = {"enable_balance": True, "batching_wait_iters": 0, "timeout_iters": self.spec.policy.holds_steps}
        return as_json(
            kv_cache_config=cache | {"free_gpu_memory_fraction": memory.memory_fraction} if cache else None,
            cuda_graph_config=self._graphs(deployment, memory),
            enable_attention_dp=deployment.parallelism.dp_attention > 1 or None,
            attention_dp_config=balance if deployment.parallelism.dp_attention > 1 and not deployment.role else None,
            speculative_config=self._speculative_config(deployment),
            cache_transceiver_config=deployment.role and {"backend": "DEFAULT"},
            disable_overlap_scheduler=is_unoverlapped or setup.no_async_scheduling or None,
            stream_interval=setup.stream_interval,
        )

    def _graphs(self, deployment: Deployment, memory: Memory) -> dict[str, object] | None:
        """The CUDA graph settings, since by default only a few batch sizes, up to 128, run from a graph."""
        if not self.has("cuda_graph_config") or deployment.role == "prefill":
            return None
        fitting = memory.requests_that_fit(_SHORT_REQUEST) // memory.ranks
        return {"enable_padding": True, "max_batch_size": max(1, min(memory.max_num_seqs, fitting))}

    def _speculative_config(self, deployment: Deployment) -> dict[str, object] | None:
        if not (speculation := deployment.speculation):
            return None
        length = "num_nextn_predict_layers" if speculation.method == "mtp" else "max_draft_len"
        drafter = {"speculative_model_dir": name} if (name := self.draft_name(deployment)) else {}
        lookup = {"max_matching_ngram_size": _LONGEST_NGRAM} if speculation.method == "ngram" else {}
        return {"decoding_type": _DECODING_TYPES[speculation.method], length: speculation.tokens, **drafter, **lookup}


ENGINE = Trtllm
