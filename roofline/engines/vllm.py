"""vLLM."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...catalog.files import GIB
from ...catalog.models import Model
from ..memory.footprint import MemoryFootprint
from .engine import PLAIN_DTYPES, Engine
from .memory_budget import Memory
from .setup import Deployment, Setup
from .shell import Flags, as_json, beyond_one, command_line

_NO_MEDIA = '{"image":0,"video":0,"audio":0}'
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_LONGEST_NGRAM = 4
_LEAST_MARGIN_BYTES = GIB
_MARGIN_OVER_ACTIVATIONS = 0.75


class Vllm(Engine):
    counts_only_free_memory = False

    @property
    def across_nodes(self) -> str:
        if self.has("nnodes"):
            return (
                "run this on each, with its own --node-rank, the first's address for HEAD, and --headless on the rest"
            )
        return "join them in a Ray cluster, then run this on one"

    def as_loaded(self, model: Model, setup: Setup) -> Model:
        if not (model.towers and setup.language_model_only and self.has("language_model_only")):
            return model
        text = replace(model, towers=())
        on_disk = model.checkpoint_bytes and model.checkpoint_bytes - (model.computed_bytes - text.computed_bytes)
        return replace(text, checkpoint_bytes=on_disk)

    def graph_tokens(self, deployment: Deployment, memory: Memory) -> int:
        return min(self.spec.graph_tokens, 2 * memory.max_num_seqs)

    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """The pool, where the fraction is of the whole card, and covers all but the CUDA context."""
        pool = fraction * card - footprint.weights - footprint.activations - footprint.buffers
        if self.has("counts_graphs"):
            pool -= footprint.graphs
        if self.has("takes_all_memory"):
            margin = max(_LEAST_MARGIN_BYTES, _MARGIN_OVER_ACTIVATIONS * footprint.activations)
            pool = min(pool, card - footprint.total - margin)
        return pool

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        parallelism, takes_all = deployment.parallelism, self.has("takes_all_memory")
        role, setup, text_only = deployment.role, deployment.setup, deployment.setup.language_model_only
        flags = {
            "--tensor-parallel-size": parallelism.tp,
            "--pipeline-parallel-size": beyond_one(parallelism.pp),
            "--data-parallel-size": beyond_one(parallelism.dp_attention),
            "--enable-expert-parallel": parallelism.expert_parallel,
            **self._precision_flags(deployment, memory, {"fp8": "fp8", "int8": "int8_per_token_head", **PLAIN_DTYPES}),
            "--gpu-memory-utilization": None if takes_all and memory.memory_fraction == 1 else memory.memory_fraction,
            "--max-model-len": deployment.max_model_len,
            "--max-num-seqs": memory.max_num_seqs,
            "--max-num-batched-tokens": memory.max_num_batched_tokens,
            "--enforce-eager": setup.enforce_eager,
            "--no-async-scheduling": setup.no_async_scheduling and self.spec.policy.async_scheduling,
            "--no-enable-prefix-caching": setup.no_prefix_caching,
            "--api-server-count": setup.api_server_count,
            "--stream-interval": setup.stream_interval,
            "--kv-offloading-size": setup.kv_offload or None,
            "--speculative-config": self._speculative_config(deployment),
            "--kv-transfer-config": role and as_json(kv_connector="NixlConnector", kv_role=_ROLES[role]),
            "--language-model-only": text_only and self.has("language_model_only"),
            "--limit-mm-per-prompt": _NO_MEDIA if text_only and not self.has("language_model_only") else None,
            **(self._node_flags(deployment, nodes) if nodes > 1 else {}),
        }
        return command_line(["vllm", "serve", self.checkpoint(deployment)], flags)

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        if self.has("takes_all_memory") and memory.memory_fraction < (deployment.gpu.memory_fraction or 1):
            yield "This vLLM sizes its pool safely by itself: a memory fraction below 1 only wastes KV space."
        if deployment.role:
            yield "Install nixl. Workers on one machine each need their own VLLM_NIXL_SIDE_CHANNEL_PORT."
        if deployment.reads_media:
            yield (
                "The vision or audio encoder is on, and its memory is counted. The speeds are for text alone. To serve"
                " only text, with a larger KV pool, plan with --language-model-only."
            )

    def _speculative_config(self, deployment: Deployment) -> str | None:
        if not (speculation := deployment.speculation):
            return None
        names = {"draft": "draft_model", "mtp": "mtp" if self.has("mtp_by_name") else "deepseek_mtp"}
        return as_json(
            method=names.get(speculation.method, speculation.method),
            model=self.draft_name(deployment),
            num_speculative_tokens=speculation.tokens,
            prompt_lookup_max=_LONGEST_NGRAM if speculation.method == "ngram" else None,
        )

    def _node_flags(self, deployment: Deployment, nodes: int) -> Flags:
        if self.has("nnodes"):
            return {"--nnodes": nodes, "--node-rank": 0, "--master-addr": "HEAD"}
        if (ranks := deployment.parallelism.dp_attention) > 1:
            return {"--data-parallel-size-local": max(1, ranks // nodes), "--data-parallel-backend": "ray"}
        return {"--distributed-executor-backend": "ray"}


ENGINE = Vllm
