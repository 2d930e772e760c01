"""Engines' own flags whose meaning depends on the model or on other flags."""

from typing import Annotated, Any

from ...catalog.errors import InputError
from ...catalog.models import load_model
from ..engines.setup import MAX_GPUS
from ..options import Count, Options, Text

_WHOLE_REPLICA_LIMITS = "max_num_seqs", "max_num_batched_tokens"


class EngineFlags(Options, frozen=True, kw_only=True):
    serve_command: Annotated[
        str | None,
        Text("--serve-command", metavar="COMMAND", help="Your own vLLM or SGLang command. It is parsed, never run."),
    ] = None
    data_parallel_size: Annotated[
        int | None,
        Count("--data-parallel-size", help="As in vLLM: --dp-attention for MoE, else --replicas.", most=100_000),
    ] = None
    attn_dp_size: Annotated[
        int | None,
        Count("--attn-dp-size", help="As in SGLang: ranks that divide --tp-size and the limits.", most=MAX_GPUS),
    ] = None
    ep_size: Annotated[
        int | None, Count("--ep-size", "--ep_size", help="As in SGLang: above 1, --expert-parallel.", most=MAX_GPUS)
    ] = None

    def applied(self, model: str, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with these flags translated into roofcast's own."""
        if (self.ep_size or 1) > 1:
            if self.ep_size != options.get("tp"):
                raise InputError("Experts are spread over all of a replica's GPUs or none. Give the same --tp-size.")
            options = options | {"expert_parallel": True}
        if self.data_parallel_size:
            options = self._as_vllm(model, options)
        return self._as_sglang(self.attn_dp_size, options) if self.attn_dp_size else options

    def _as_vllm(self, model: str, options: dict[str, Any]) -> dict[str, Any]:
        shares_experts = (options.get("engine") or "vllm") == "vllm" and load_model(model).is_moe
        name = "dp_attention" if shares_experts else "replicas"
        if options.get(name) not in (None, self.data_parallel_size):
            raise InputError(f"Here --data-parallel-size means --{name.replace('_', '-')}. Give only one of them.")
        return options | {"replicas": options.get("replicas") or 1, name: self.data_parallel_size}

    def _as_sglang(self, ranks: int, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("dp_attention"):
            raise InputError("Give --attn-dp-size or --dp-attention, not both.")
        if (gpus := options.get("tp") or ranks) % ranks:
            raise InputError(f"--attn-dp-size {ranks} must divide --tp-size {gpus}, which counts the whole replica.")
        limits = {name: max(1, options[name] // ranks) for name in _WHOLE_REPLICA_LIMITS if options.get(name)}
        return options | limits | {"dp_attention": ranks, "tp": options.get("tp") and gpus // ranks}
