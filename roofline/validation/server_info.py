"""The set-up that a result states: in SGLang's `server_info`, or in the metadata of vLLM's benchmark."""

from typing import Any

from ...catalog.files import read_data
from .documents import find, find_number

_SERVER_INFO = ("server_info.server_args", "server_info")
_SPECULATION = {"EAGLE3": "eagle3", "STANDALONE": "draft", "NGRAM": "ngram", "NEXTN": "mtp"}


def _dp_attention_ranks(info: Any) -> int | None:
    size = find_number(info, "dp_size") if find(info, "enable_dp_attention") else find_number(info, "attn_dp_size")
    return int(size) if size and size > 1 else None


def _speculation(info: Any, result: dict[str, Any]) -> dict[str, Any]:
    """The speculative fields of Setup. SGLang calls a model's own MTP layer EAGLE too."""
    algorithm, drafter = find(info, "speculative_algorithm"), find(info, "speculative_draft_model_path")
    is_own = algorithm == "EAGLE" and drafter and drafter == find(info, "model_path")
    method = "mtp" if is_own else _SPECULATION.get(str(algorithm))
    facts = {
        "speculative": method,
        "draft_model": drafter if method == "draft" else None,
        "draft_tokens": int(find_number(info, "speculative_num_draft_tokens") or 1) - 1 or None,
        "acceptance_length": find_number(result, "accept_length"),
    }
    return facts if method else {}


def unmodelled(result: dict[str, Any]) -> tuple[str, ...]:
    info = find(result, *_SERVER_INFO)
    algorithm = find(info, "speculative_algorithm")
    used = {
        "data parallelism": (find_number(info, "dp_size") or 1) > 1 and not _dp_attention_ranks(info),
        f"speculative decoding by {algorithm}": algorithm and not _speculation(info, result),
        "a tree of drafts": _speculation(info, result) and (find_number(info, "speculative_eagle_topk") or 1) > 1,
    }
    return tuple(feature for feature, on in used.items() if on)


def server_facts(result: dict[str, Any]) -> dict[str, Any]:
    info = find(result, *_SERVER_INFO)
    stated = result | info if isinstance(info, dict) else result
    facts = {fact: find(stated, *keys) for fact, keys in read_data("field_names.toml")["server"].items()}
    if not facts["engine"] and (info or str(result.get("backend")).startswith("sglang")):
        facts["engine"] = "sglang"
    elif not facts["engine"] and "num_prompts" in result:
        facts["engine"] = "vllm"
    if facts["engine"] != "sglang":
        del facts["state_ratio"]
    if stated.get("quantization") == "fp8":
        facts["weights"] = "fp8"
    if (find_number(stated, "ep_size") or 1) > 1:
        facts["expert_parallel"] = True
    if ranks := _dp_attention_ranks(info):  # SGLang counts these for a whole replica
        whole = {name: find_number(facts, name) for name in ("tp", "max_num_seqs")}
        facts |= {name: max(1, int(size) // ranks) for name, size in whole.items() if size} | {"dp_attention": ranks}
    facts |= _speculation(info, result)
    if isinstance(facts["kv_dtype"], str):
        facts["kv_dtype"] = facts["kv_dtype"].partition("_")[0].replace("bfloat16", "bf16")
    return {fact: value for fact, value in facts.items() if value not in (None, "auto", -1)}
