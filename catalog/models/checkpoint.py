"""A checkpoint on disk: its config, its quantisation sidecar, and the headers of its safetensors files."""

import json
import re
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..dtypes import BYTES_PER_ELEMENT
from ..errors import InputError
from ..files import MIB, read_json
from .description import Model
from .families import describe, text_config
from .quantization import quantize
from .recipes import Config
from .schemes import read_scheme

# Each sidecar with the method that it implies.
SIDECARS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIG_LIMIT = 16 * MIB
_HEADER_LIMIT = 100 * MIB  # the format's own
_NOT_LOADED = re.compile(r"(^|\.)mtp|inv_freq$|\.(attn|attention)\.(masked_)?bias$")
_LAYER_INDEX = re.compile(r"^(?:model\.|language_model\.)*layers\.(\d+)\.")


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    bytes: int


def load_checkpoint(path: Path) -> Model:
    """From a folder, or from a config file. A config under another name stands alone, whatever lies beside it."""
    file = path / "config.json" if path.is_dir() else path
    if file.suffix.lower() == ".safetensors":
        file = file.with_name("config.json")
    if file.suffix.lower() == ".gguf" or (not file.exists() and any(path.glob("*.gguf"))):
        raise other_runtime(str(path), "GGUF")
    if not file.exists():
        raise InputError(f"{file.parent} has no config.json. Name the folder that holds it, or the file itself.")
    if file.name != "config.json":
        return read_config(str(file), file)
    model = read_config(str(file.parent), file)
    return with_real_size(model, loaded_bytes(model, _local_tensors(file.parent)))


def read_config(name: str, file: Path) -> Model:
    config = _read_object(file)
    settings = _quantization_settings(config, file)
    if "quantization" in config and "quant_method" not in (settings or {}):
        raise other_runtime(name, "MLX")
    if str((settings or {}).get("quant_method")).lower() in ("exl2", "exl3"):
        raise other_runtime(name, "EXL")
    try:
        model = describe(name, config)
        return (
            quantize(model, read_scheme({"expert_dtype": config.get("expert_dtype"), **settings}))
            if settings
            else model
        )
    except InputError as error:
        raise InputError(f"Cannot use the config of {name}: {error}") from error


def other_runtime(name: str, kind: str) -> InputError:
    runtime = {"GGUF": "llama.cpp or Ollama", "MLX": "mlx-lm on Apple silicon", "EXL": "ExLlama"}[kind]
    return InputError(
        f"{name} is in the {kind} format, for {runtime}. Plans are for vLLM, SGLang and TensorRT-LLM: "
        "name the original safetensors model, with --weights int4 for a similar size."
    )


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
    """Real sizes win. Where they are far from the config's, the architecture cannot have been read quite right."""
    if not real:
        return model
    doubt = None
    if abs(real / model.computed_bytes - 1) > 0.05:
        doubt = f"its tensors hold {real:,} bytes, where its config accounts for {model.computed_bytes:,}"
    return replace(model, checkpoint_bytes=real, estimated=model.estimated or doubt)


def _read_object(file: Path) -> dict[str, Any]:
    content = read_json(file, _CONFIG_LIMIT)
    if not isinstance(content, dict):
        raise InputError(f"{file} is not a model config: it should hold a JSON object.")
    try:
        return dict(_tidy(content))
    except RecursionError:
        raise InputError(f"{file} is not a model config: it nests too deeply.") from None


def _tidy(value: Any) -> Any:
    """Undo what editing by hand does: keys in capitals, quoted numbers and booleans, 4096.0 for 4096."""
    match value:
        case dict():
            return {key.lower() if key.isidentifier() else key: _tidy(item) for key, item in value.items()}
        case str() if re.fullmatch(r"-?\d{1,18}|true|false", value.strip().lower(), re.ASCII):
            return json.loads(value.lower()) if value.strip().isalpha() else int(value)
        case float() if value.is_integer():
            return int(value)
    return value


def _quantization_settings(config: Config, file: Path) -> Config | None:
    for source in (config, text_config(config) or {}):
        for key in ("quantization_config", "compression_config"):
            if settings := source.get(key):
                if not isinstance(settings, dict):
                    raise InputError(f"In {file}, {key} should be a JSON object.")
                return settings
    for name, method in SIDECARS.items():
        if file.name == "config.json" and (sidecar := file.with_name(name)).is_file():
            content = _read_object(sidecar)
            inner = content.get("quantization")
            return {"quant_method": method, **(inner if isinstance(inner, dict) else content)}
    return None


def _local_tensors(folder: Path) -> list[Tensor]:
    """Every tensor, or none where a file is missing or cut short, as in a download that has not finished."""
    index = folder / "model.safetensors.index.json"
    try:
        names = set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return [tensor for name in names for tensor in _header(folder / name)]
    except (AttributeError, InputError, LookupError, OSError, TypeError, ValueError):
        return []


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
