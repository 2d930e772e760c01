"""SGLang's server, as of 1.0. Its /server_info holds its resolved arguments, of which only a few are kept."""

from typing import ClassVar

from ...roofline.api import find, find_number, server_facts
from .dialect import Activity, Dialect, Facts


class Sglang(Dialect):
    engine = "sglang"
    metric_names: ClassVar = {
        "running": "sglang:num_running_reqs",
        "waiting": "sglang:num_queue_reqs",
        "requests": "sglang:num_requests_total",
        "output_tokens": "sglang:generation_tokens_total",
        "preemptions": "sglang:num_retracted_requests_total",
        "cached_tokens": "sglang:cached_tokens_total",
    }
    log_patterns: ClassVar = {
        "kv_pool_tokens": r"max_total_num_tokens=(\d+)",
        "max_num_batched_tokens": r"max_total_num_tokens=.*chunked_prefill_size=(\d+)",
        "max_num_seqs": r"max_total_num_tokens=.*max_running_requests=(\d+)",
        "max_model_len": r"max_total_num_tokens=.*context_len=(\d+)",
    }
    untuned_patterns: ClassVar = {
        "MoE": r"Using default MoE kernel config",
        "FP8": r"Using default W8A8 Block FP8 kernel config",
    }

    async def facts(self) -> Facts:
        info = await self.client.json("/server_info") or await self.client.json("/get_server_info")
        facts = server_facts({"server_info": info, "engine": self.engine})
        states = find(info, "internal_states")
        state = states[0] if states and isinstance(states, list) else None
        ranks = facts.get("dp_attention", 1)
        return facts | {
            "checkpoint": facts.get("model") or self.listing["id"],
            "max_model_len": self.listing.get("max_model_len") or facts.get("max_model_len"),
            "max_num_seqs": find(state, "effective_max_running_requests_per_dp") or facts.get("max_num_seqs"),
            "kv_pool_tokens": ranks * round(find_number(info, "max_total_num_tokens") or 0),
            "acceptance_length": find(state, "avg_spec_accept_length") if "speculative" in facts else None,
            "data_parallel_size": None if ranks > 1 else find(info, "dp_size"),
        }

    async def activity(self) -> Activity:
        """Its metrics are off by default, and then only /v1/loads says whether it is busy."""
        if (activity := await super().activity()).running is not None:
            return activity
        if not isinstance(ranks := find(await self.client.json("/v1/loads?include=core"), "loads"), list):
            return activity
        gauges = "num_running_reqs", "num_waiting_reqs"
        return Activity(*(sum(find_number(rank, gauge) or 0 for rank in ranks) for gauge in gauges))
