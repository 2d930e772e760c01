"""The real size of a checkpoint, from the headers of its safetensors files."""

import json
import re
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..dtypes import BYTES_PER_ELEMENT
from ..errors import InputError
from ..files import MIB, read_json
from .description import Model

_AGREES_WITHIN = 0.05
_HEADER_LIMIT = 100 * MIB  # the format's own
_NOT_LOADED = re.compile(r"(^|\.)mtp|inv_freq$|\.(attn|attention)\.(masked_)?bias$")
_LAYER_INDEX = re.compile(r"^(?:model\.|language_model\.)*layers\.(\d+)\.")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    bytes: int


def loaded_bytes(model: Model, tensors: Iterable[Tensor]) -> int:
    """Bytes in an engine's memory: no draft layers, buffers or second copy of a tied head, and FP32 cast down."""
    total = 0
    for name, dtype, shape, size in tensors:
        index = _LAYER_INDEX.match(name)
        is_draft_layer = index and int(index[1]) >= len(model.layers)
        if is_draft_layer or _NOT_LOADED.search(name) or (model.tied and name.endswith("lm_head.weight")):
            continue
        cast = dtype == "F32" and "scale" not in name
        total += int(prod(shape) * BYTES_PER_ELEMENT[model.dtype]) if cast else size
    return total


def with_real_size(model: Model, real: int) -> Model:
    """The model with its tensors' real size. It is marked as estimated if that is far from the config's."""
    if real <= 0:
        return model
    doubt = None
    if abs(real / model.computed_bytes - 1) > _AGREES_WITHIN:
        doubt = f"its tensors hold {real:,} bytes, where its config accounts for {model.computed_bytes:,}"
    return replace(model, checkpoint_bytes=real, estimated=model.estimated or doubt)


def local_tensors(folder: Path) -> list[Tensor]:
    """Every tensor, or none where a file is missing or unreadable, as in a download that has not finished."""
    try:
        return [tensor for name in _shard_names(folder) for tensor in _header(folder / name)]
    except (AttributeError, InputError, LookupError, OSError, RecursionError, TypeError, ValueError):
        return []


def _shard_names(folder: Path) -> set[str]:
    """The names of the safetensors files. The index's `total_size` is not used, as some publishers get it wrong."""
    if (index := folder / "model.safetensors.index.json").exists():
        return set(read_json(index)["weight_map"].values())
    if first := next(folder.glob("model-00001-of-?????.safetensors"), None):
        return {first.name.replace("00001", f"{number + 1:05}", 1) for number in range(int(first.stem[-5:]))}
    return {"model.safetensors"}


def _header(file: Path) -> Iterator[Tensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _HEADER_LIMIT:
            raise ValueError("not a safetensors file")
        entries = json.loads(stream.read(length))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        yield Tensor(name, entry["dtype"], [int(size) for size in entry["shape"]], int(end - start))
