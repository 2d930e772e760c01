"""SGLang."""

import math
from collections.abc import Iterator

from ...catalog.files import GIB, MIB
from ..memory.footprint import MemoryFootprint
from .engine import Engine
from .memory_budget import Memory, memory_budget
from .setup import Deployment
from .shell import Flags, beyond_one, command_line

_REFUSE_FLASHINFER = ("gpt_oss", "llama4", "gemma4", "olmo", "exaone")  # families, by how their names begin
_USUAL_TOWER_PARAMS = 12 * 24 * 1024**2  # in the layers of the encoder that it measures others by
_LATENT_GRAPH_TOKENS = 2048
_ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "eagle3": "EAGLE3", "mtp": "EAGLE"}
_SPECULATING_REQUESTS = 48
_LARGER_GRAPHS_FROM_TP = 4
_LEAST_FRACTION = 0.001
_LEFT_FREE = 2 * GIB  # when the default reserve is cut into, beyond the activations and the runtime
_SPARE_ROOM = 1.05
_FEWEST_RUNNING = 32  # that a server is given room for, however light the planned load
_FOR_CHATS = 1 / 3  # the least share of the pools that is left for KV, which also keeps the chats between their turns
# The reserve that it leaves by default, in MiB: a base, and so much for each of these.
_BASE, _A_STEP_TOKEN, _A_GPU, _A_GRAPH_SEQUENCE, _A_PREFILL_GRAPH = 512, 1.5, 128, 2, 8
_LATENT_PREFILL_GRAPHS = 1536


class Sglang(Engine):
    across_nodes = "run this on each, with its own --node-rank and the first one's address for HEAD"
    port = 30000
    router = "sglang-router launch"
    disaggregated_router = "sglang-router launch --pd-disaggregation --prefill URL 8998 --decode URL"

    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """The pool, where the fraction is of what is free before loading, and covers only weights and pool."""
        return fraction * (card - footprint.context - footprint.buffers) - footprint.weights

    def default_limits(self, deployment: Deployment) -> tuple[int, int]:
        """A rank's share of SGLang's limits, which are for a whole replica."""
        tokens, sequences = super().default_limits(deployment)
        ranks = deployment.parallelism.dp_attention
        return tokens // ranks, max(1, _SPECULATING_REQUESTS // ranks) if deployment.speculation else sequences

    def default_fraction(self, deployment: Deployment, step_tokens: int) -> float:
        """The share of the card that is left after a reserve for activations and graphs."""
        tier, parallelism = self.spec.tier(deployment.gpu), deployment.parallelism
        graphs = _A_GRAPH_SEQUENCE * tier.graph_batches[parallelism.width >= _LARGER_GRAPHS_FROM_TP]
        is_latent = deployment.model.has_latent_attention
        graphs += _LATENT_PREFILL_GRAPHS if is_latent else _A_PREFILL_GRAPH * tier.prefill_graphs
        reserve = _BASE + _A_STEP_TOKEN * step_tokens * parallelism.dp_attention + _A_GPU * parallelism.gpus + graphs
        fraction = 1 - max(reserve, tier.least_reserve_mib) * MIB / deployment.gpu.memory_bytes
        if towers := deployment.model.towers:
            fraction *= 0.95 * min(max(1.1 - 0.1 * towers[0].split_params / _USUAL_TOWER_PARAMS, 0.8), 1.05)
        return max(_LEAST_FRACTION, round(fraction, 3))

    def sized_for(self, deployment: Deployment, request_tokens: int) -> Deployment:
        """The deployment with a hybrid model's two pools split to fill up together, if the default limits the load.

        Where that is still too little, the pools also get what the default fraction would leave unused.
        """
        memory = memory_budget(deployment)
        most = memory.ranks * (deployment.setup.max_num_seqs or self.default_limits(deployment)[1])
        wanted = min(max(deployment.clients or most, _FEWEST_RUNNING), most)
        if not (memory.fits and memory.state_pool_bytes) or memory.requests_that_fit(request_tokens) >= wanted:
            return deployment
        state = self.spec.state_slots * memory.request_state_bytes
        cache, room = memory.sequence_bytes(request_tokens), memory.kv_pool_bytes + memory.state_pool_bytes
        if not deployment.setup.memory_fraction:
            lacking = _SPARE_ROOM * (state + cache) * math.ceil(wanted / memory.ranks) - room
            added = max(0, min(lacking, memory.unused_bytes - _LEFT_FREE))
            fraction = math.floor(1000 * (memory.memory_fraction + added / memory.total_bytes)) / 1000
            deployment = deployment.with_settings(memory_fraction=max(fraction, memory.memory_fraction))
            room += int(added)
        if deployment.setup.state_ratio:
            return deployment
        for_states = min(room * state / (state + cache), _SPARE_ROOM * state * math.ceil(wanted / memory.ranks))
        for_chats = room * _FOR_CHATS if deployment.serves_chats else 0
        kv_pool = max(room - for_states, _SPARE_ROOM * memory.longest_bytes, for_chats)
        tuned = deployment.with_settings(state_ratio=min(max(float(f"{room / kv_pool - 1:.3g}"), 0.001), 1000))
        before, after = memory_budget(deployment), memory_budget(tuned)
        running = before.requests_that_fit(request_tokens) if before.fits else 0
        return tuned if after.fits and after.requests_that_fit(request_tokens) > running else deployment

    def graph_tokens(self, deployment: Deployment, memory: Memory) -> int:
        if deployment.speculation and deployment.model.is_moe:  # as in every run that has been published
            return 0
        if deployment.model.has_latent_attention:
            return min(self.spec.graph_tokens, _LATENT_GRAPH_TOKENS)
        return self.spec.graph_tokens

    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        parallelism, ranks = deployment.parallelism, deployment.parallelism.dp_attention
        host_gb = math.ceil(deployment.setup.kv_offload * GIB / 1e9 / parallelism.gpus)  # each GPU has its own
        flags = {
            "--model-path": self.checkpoint(deployment),
            "--tp-size": parallelism.width,
            **(self._rank_flags(ranks) if ranks > 1 else {}),
            "--pp-size": beyond_one(parallelism.pp),
            "--ep-size": parallelism.width if parallelism.expert_parallel else None,
            "--enable-ep-moe": parallelism.expert_parallel and not self.has("ep_size_alone"),
            **self._precision_flags(deployment, memory, {"fp8": "fp8_e4m3", "bf16": "bf16"}),
            "--mem-fraction-static": memory.memory_fraction,
            "--mamba-full-memory-ratio": deployment.setup.state_ratio,
            "--context-length": deployment.max_model_len,
            "--max-running-requests": deployment.setup.max_num_seqs and ranks * deployment.setup.max_num_seqs,
            "--chunked-prefill-size": ranks * memory.max_num_batched_tokens,
            "--disable-cuda-graph": deployment.setup.enforce_eager,
            "--disable-overlap-schedule": deployment.setup.no_async_scheduling,
            "--disable-radix-cache": deployment.setup.no_prefix_caching,
            "--stream-interval": deployment.setup.stream_interval,
            **self._speculative_flags(deployment),
            "--disaggregation-mode": deployment.role,
            **({"--enable-hierarchical-cache": True, "--hicache-size": host_gb} if host_gb else {}),
            "--attention-backend": "flashinfer" if self._needs_flashinfer(deployment) else None,
            **({"--nnodes": nodes, "--node-rank": 0, "--dist-init-addr": "HEAD:20000"} if nodes > 1 else {}),
        }
        return command_line(["python", "-m", "sglang.launch_server"], flags)

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        yield "SGLang's memory fraction covers weights and KV pool only. Do not copy vLLM's into it."
        if self._needs_flashinfer(deployment):
            yield "Keep FlashInfer: in this version, on this card, Triton attention is reported to garble MoE models."
        yield "SGLang's benchmark downloads ShareGPT even for random prompts, so it must reach the Hugging Face Hub."
        if deployment.speculation and not deployment.setup.max_num_seqs:
            yield f"When it speculates, SGLang runs {_SPECULATING_REQUESTS} requests at most unless told otherwise."

    def benchmark_tool(self, deployment: Deployment, memory: Memory) -> str:
        flags = {
            "--model": self.checkpoint(deployment),
            "--dataset-name": "random",
            "--random-range-ratio": 1,
            "--output-file": "results.jsonl",
        }
        return command_line(["python", "-m", self.spec.benchmark_module, "--backend", "sglang"], flags)

    def _rank_flags(self, ranks: int) -> Flags:
        if self.has("attn_dp_size"):
            return {"--attn-dp-size": ranks}
        return {"--dp-size": ranks, "--enable-dp-attention": True}

    def _speculative_flags(self, deployment: Deployment) -> Flags:
        """The flags that draft a chain of tokens, since the default may be a tree."""
        if not (speculation := deployment.speculation):
            return {}
        chain = {"--speculative-num-steps": speculation.tokens, "--speculative-eagle-topk": 1}
        return {
            "--speculative-algorithm": _ALGORITHMS[speculation.method],
            "--speculative-draft-model-path": self.draft_name(deployment),
            **({"--speculative-ngram-max-bfs-breadth": 1} if speculation.method == "ngram" else chain),
            "--speculative-num-draft-tokens": speculation.tokens + 1,
        }

    def _needs_flashinfer(self, deployment: Deployment) -> bool:
        model, on_card = deployment.model, deployment.gpu.compute_capability == self.spec.flashinfer_for_experts_on
        return on_card and model.is_moe and not model.family.startswith(_REFUSE_FLASHINFER)


ENGINE = Sglang
