"""vLLM's server, as of 0.36. Earlier versions lack some of these fields."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ...roofline.api import find, vllm_pool_tokens
from .dialect import Dialect, Facts

_DEGREES = {"tp": "tp", "pp": "pp", "data_parallel_size": "dp"}
_IN_DEV_MODE = {
    "max_num_seqs": "scheduler_config.max_num_seqs",
    "max_num_batched_tokens": "scheduler_config.max_num_batched_tokens",
    "stream_interval": "scheduler_config.stream_interval",
    "enforce_eager": "model_config.enforce_eager",
    "tp": "parallel_config.tensor_parallel_size",
    "pp": "parallel_config.pipeline_parallel_size",
}


class Vllm(Dialect):
    engine = "vllm"
    metric_names: ClassVar = {
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "requests": "vllm:request_success_total",
        "output_tokens": "vllm:generation_tokens_total",
        "preemptions": "vllm:num_preemptions_total",
        "cached_tokens": "vllm:prefix_cache_hits_total",
        "drafts": "vllm:spec_decode_num_drafts_total",
        "accepted_tokens": "vllm:spec_decode_num_accepted_tokens_total",
    }
    log_patterns: ClassVar = {
        "engine_version": r"LLM engine \(v([^)]+)\) with config",
        "tp": r"\btensor_parallel_size=(\d+)",
        "pp": r"\bpipeline_parallel_size=(\d+)",
        "weights": r"\bquantization=(fp8),",
        "kv_dtype": r"\bkv_cache_dtype=(\w+)",
        "enforce_eager": r"\benforce_eager=(\w+)",
        "max_num_seqs": r"'max_num_seqs': (\d+)",
        "max_num_batched_tokens": r"max_num_batched_tokens(?:': |=)(\d+)",
        "api_server_count": r"'api_server_count': (\d+)",
        "stream_interval": r"'stream_interval': (\d+)",
        "no_async_scheduling": r"('async_scheduling': False)",
        "kv_pool_tokens": r"KV cache size: ([\d,]+) tokens",
    }
    untuned_patterns: ClassVar = {"MoE": r"Using default MoE config", "FP8": r"Using default W8A8 Block FP8 kernel"}

    async def facts(self) -> Facts:
        caches = [sample.labels for sample in await self.samples() if sample.name == "vllm:cache_config_info"]
        config = find(await self.client.json("/server_info?config_format=json"), "vllm_config")  # in dev mode only
        return {
            "checkpoint": self.listing.get("root") or self.listing["id"],
            "max_model_len": self.listing.get("max_model_len"),
            "engine_version": find(await self.client.json("/version"), "version"),
            **(_about_the_cache(caches) if caches else {}),
            **{fact: find(config, path) for fact, path in _IN_DEV_MODE.items()},
            "no_async_scheduling": find(config, "scheduler_config.async_scheduling") is False or None,
            "weights": "fp8" if find(config, "model_config.quantization") == "fp8" else None,
        }

    def facts_in_reply(self, fingerprint: str) -> Facts:
        """The layout in a fingerprint such as `vllm-0.36.0-tp2-ep-7aee913b`, which leaves out degrees of 1."""
        if not re.fullmatch(r"vllm-.+-[0-9a-f]{8}", fingerprint):
            return {}
        degrees = {fact: re.search(rf"-{mark}(\d+)-", fingerprint) for fact, mark in _DEGREES.items()}
        return {fact: found[1] if found else 1 for fact, found in degrees.items()} | {
            "expert_parallel": "-ep-" in fingerprint
        }


def _about_the_cache(engines: list[dict[str, str]]) -> Facts:
    """The facts in the cache's labels, of which each data-parallel engine has a set."""
    first: Mapping[str, Any] = engines[0]
    return {
        "kv_pool_tokens": vllm_pool_tokens(engines),
        "kv_dtype": first.get("cache_dtype"),
        "memory_fraction": first.get("gpu_memory_utilization"),
        "no_prefix_caching": first.get("enable_prefix_caching") == "False",
        "data_parallel_size": len(engines),
    }
