"""One module for each engine's way of describing itself."""

from ...roofline.api import find
from ..client import Client, ServerError
from .dialect import Dialect
from .llama_cpp import LlamaCpp
from .sglang import Sglang
from .trtllm import Trtllm
from .vllm import Vllm

_BY_OWNER: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "tensorrt_llm": Trtllm, "llamacpp": LlamaCpp}


async def recognise(client: Client) -> Dialect:
    """The dialect of the engine that owns the server's model. Entries with a parent are LoRA adapters."""
    entries = find(await client.json("/v1/models"), "data")
    models = (
        [each for each in entries if find(each, "id") and not each.get("parent")] if isinstance(entries, list) else []
    )
    if not models:
        raise ServerError(f"{client.url} lists no model at /v1/models. Give the URL of an engine that has started.")
    if not (dialect := _BY_OWNER.get(str(owner := models[0].get("owned_by")))):
        raise ServerError(
            f"{client.url} is not vLLM, SGLang, TensorRT-LLM or llama-server: its model is owned by"
            f" {client.quote(owner)!r}. If it is a gateway, give the URL of one server behind it."
        )
    return dialect(client, models[0])
