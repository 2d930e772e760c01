"""TensorRT-LLM's server, which says little of itself."""

from typing import ClassVar

from ...roofline.api import find
from .dialect import Dialect, Facts


class Trtllm(Dialect):
    """Its /metrics hands over a queue of iterations, which its owner may be collecting, so that is never read."""

    engine = "trtllm"
    metrics_path = "/prometheus/metrics"
    metric_names: ClassVar = {"requests": "trtllm_request_success_total"}
    log_patterns: ClassVar = {"kv_pool_tokens": r"for max tokens in paged KV cache \((\d+)\)"}

    async def facts(self) -> Facts:
        return {
            "checkpoint": self.listing["id"],
            "engine_version": find(await self.client.json("/version"), "version"),
            "max_num_seqs": find(await self.client.json("/server_info"), "max_batch_size"),
        }
