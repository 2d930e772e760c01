"""A model from the header of a GGUF file."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf import GGUFReader, LlamaFileType, ReaderTensor
from msgspec.structs import replace

from ..errors import InputError
from ..files import read_data
from .description import Model
from .families import build
from .gguf_types import gguf_types, with_bits
from .recipes import load_recipes

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_AGREES_WITHIN = 0.02


def load_gguf(path: Path) -> Model:
    """The model in a GGUF file. For a split file, `path` may be any of its shards."""
    count = int(shard[1]) if (shard := _SHARD.search(path.name)) else 0
    shards = [path.with_name(_SHARD.sub(f"-{n + 1:05}-of-{count:05}", path.name)) for n in range(count)] or [path]
    for missing in (each for each in shards if not each.is_file()):
        raise InputError(f"{missing} is missing. Put every part of a split GGUF file in one folder.")
    return _load(tuple((each, each.stat().st_mtime_ns, each.stat().st_size) for each in shards))


class _Reader(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """Raises at the end of the file, past which the package would read for as long as a damaged count says."""
        if len(values := super()._get(offset, dtype, count, override_order)) < count:
            raise ValueError("it ends early")
        return values


@lru_cache(maxsize=16)
def _load(shards: tuple[tuple[Path, int, int], ...]) -> Model:
    path = shards[0][0]
    try:
        readers = [_Reader(each) for each, _, _ in shards]
        header = {name: field.contents() for name, field in readers[0].fields.items() if "tokenizer" not in name}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a whole GGUF file. Download it again.") from error
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    words = readers[0].fields.get("tokenizer.ggml.tokens")
    try:
        return _with_real_sizes(_described(path, header, tensors, len(words.data) if words else None), header, tensors)
    except (InputError, TypeError) as error:
        raise InputError(f"Cannot use the header of {path}: {error}") from error


def _described(path: Path, header: dict[str, Any], tensors: dict[str, ReaderTensor], words: int | None) -> Model:
    data, architecture = read_data("models/data/gguf.toml"), str(header.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.items()}
    if "block_count" not in own or own.get("attention.causal") is False:
        raise InputError(f"its architecture, {architecture:.40}, is not a model that generates text. Name that file.")
    config = {name: own[key] for key, name in data["keys"].items() if key in own}
    by_layer = [name for name, value in config.items() if isinstance(value, list) and len(set(value)) > 1]
    config = {name: max(value) if isinstance(value, list) else value for name, value in config.items()}
    table = tensors.get("token_embd.weight")
    config |= {
        "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
        "vocab_size": int(table.shape[-1]) if table else config.get("vocab_size", words),
        "tie_word_embeddings": bool(table) and "output.weight" not in tensors,
        **_derived(own),
    }
    family = "mixtral" if architecture == "llama" and own.get("expert_count") else architecture
    family, recipes = data["families"].get(family, family), load_recipes("families")
    model = build(str(path), family, recipes.get(family, recipes["_unknown"]), config)
    if family not in recipes:
        return replace(model, estimated=f"its architecture, {architecture:.40}, is read as a common decoder")
    return (
        replace(model, estimated=f"its layers differ in {by_layer[0]}, and count as the largest") if by_layer else model
    )


def _derived(own: dict[str, Any]) -> dict[str, Any]:
    derived = (
        dict.fromkeys(("num_local_experts", "n_routed_experts"), own["expert_count"]) if "expert_count" in own else {}
    )
    if own.get("attention.kv_lora_rank"):
        keys, values = (
            own.get(f"attention.{each}_length_mla") or own.get(f"attention.{each}_length") for each in ("key", "value")
        )
        derived |= {"qk_nope_head_dim": keys and keys - own.get("rope.dimension_count", 0), "v_head_dim": values}
        derived["q_lora_rank"] = own.get("attention.q_lora_rank", 0)
    if heads := own.get("ssm.time_step_rank"):
        derived["linear_value_head_dim"] = own.get("ssm.inner_size", 0) // heads
    return derived


def _with_real_sizes(model: Model, header: dict[str, Any], tensors: dict[str, ReaderTensor]) -> Model:
    kinds = {kind.value: kind.name.partition("_")[2].lower() for kind in LlamaFileType}
    name = kinds.get(header.get("general.file_type", -1), "gguf")
    layers = [
        tensor for key, tensor in tensors.items() if (index := _layer_of(key)) is not None and index < len(model.layers)
    ]
    if not (layers and (table := tensors.get("token_embd.weight"))):
        whole = gguf_types().get(name, (16,))[0]
        return replace(with_bits(model, name, whole, whole, whole), estimated="it holds no weights to count")
    head = tensors.get("output.weight", table)
    matrices = [tensor for tensor in layers if len(tensor.shape) > 1] or layers
    counted = [*layers, *(tensor for key, tensor in tensors.items() if _layer_of(key) is None)]
    params = sum(tensor.n_elements for tensor in counted)
    agrees = abs(params / model.params_total - 1) < _AGREES_WITHIN
    doubt = None if agrees else f"its header describes {model.params_total:,} weights, and it holds {params:,}"
    model = with_bits(model, name, _bits(matrices), _bits([table]), _bits([head]))
    return replace(
        model, checkpoint_bytes=sum(int(tensor.n_bytes) for tensor in counted), estimated=model.estimated or doubt
    )


def _layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else None


def _bits(tensors: Sequence[ReaderTensor]) -> float:
    return (
        8 * sum(int(tensor.n_bytes) for tensor in tensors) / max(1, sum(int(tensor.n_elements) for tensor in tensors))
    )
