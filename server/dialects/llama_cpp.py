"""llama.cpp's llama-server, as of build 9222."""

from typing import ClassVar

from ...roofline.api import find, find_number
from .dialect import Activity, Dialect, Facts

_DEFAULT_SLOTS = 4


class LlamaCpp(Dialect):
    engine = "llama.cpp"
    metric_names: ClassVar = {
        "running": "llamacpp:requests_processing",
        "waiting": "llamacpp:requests_deferred",
        "output_tokens": "llamacpp:tokens_predicted_total",
    }
    log_patterns: ClassVar = {"max_num_batched_tokens": r"\bn_batch += (\d+)", "kv_unified": r"kv_unified *= *(\w+)"}

    async def facts(self) -> Facts:
        props = await self.client.json("/props")
        slots = round(find_number(props, "total_slots") or 1)
        context = round(find_number(props, "default_generation_settings.n_ctx") or 0)
        # Without -np it has four slots that share one pool, and each reports all of it. No field tells that from -np 4.
        may_share = slots == _DEFAULT_SLOTS
        is_shared = may_share and context == find_number(self.listing, "meta.n_ctx_train")
        return {
            "checkpoint": find(props, "model_path") or self.listing["id"],
            "max_model_len": context,
            "max_num_seqs": slots,
            "kv_pool_tokens": None if may_share and not is_shared else context * (1 if is_shared else slots),
        }

    def pool_bounds(self, known: Facts) -> tuple[int, int] | None:
        if not (context := known.get("max_model_len")):
            return None
        shared, own = context, context * known.get("max_num_seqs", 1)
        return {"true": (shared, shared), "false": (own, own)}.get(known.get("kv_unified", ""), (shared, own))

    async def activity(self) -> Activity:
        """Its metrics are off by default, and then only /slots says whether it is busy."""
        if (activity := await super().activity()).running is not None:
            return activity
        slots = await self.client.json("/slots")
        return Activity(sum(bool(find(slot, "is_processing")) for slot in slots) if isinstance(slots, list) else None)
