"""A checkpoint on disk: its config, and the quantisation settings in it or beside it."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import MIB, read_json
from .description import Model
from .families import describe, text_config
from .quantization import quantize
from .recipes import Config
from .schemes import read_scheme
from .tensors import loaded_bytes, local_tensors, with_real_size

# Each sidecar with the method that it implies.
SIDECARS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIG_LIMIT = 16 * MIB


def load_checkpoint(path: Path) -> Model:
    """The model in a folder or a config file. Files beside a config are read only if it is named config.json."""
    file = path / "config.json" if path.is_dir() else path
    if file.suffix.lower() == ".safetensors":
        file = file.with_name("config.json")
    if file.suffix.lower() == ".gguf":
        from .gguf_file import load_gguf

        return load_gguf(file)
    if not file.exists() and any(path.glob("*.gguf")):
        raise other_runtime(str(path), "GGUF")
    if not file.exists():
        raise InputError(f"{file.parent} has no config.json. Name the folder that holds it, or the file itself.")
    if file.name != "config.json":
        return read_config(str(file), file)
    model = read_config(str(file.parent), file)
    return with_real_size(model, loaded_bytes(model, local_tensors(file.parent)))


def read_config(name: str, file: Path) -> Model:
    config = _read_object(file)
    settings = _quantization_settings(config, file)
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise other_runtime(name, "MLX")
    if str((settings or {}).get("quant_method")).lower() in ("exl2", "exl3"):
        raise other_runtime(name, "EXL")
    try:
        return _interpret(name, json.dumps([config, settings]))
    except InputError as error:
        raise InputError(f"Cannot use the config of {name}: {error}") from error


@lru_cache(maxsize=128)
def _interpret(name: str, content: str) -> Model:
    """The model that a config describes. It is cached by content, so an edited file is never stale."""
    config, settings = json.loads(content)
    model = describe(name, config)
    return quantize(model, read_scheme({"expert_dtype": config.get("expert_dtype"), **settings})) if settings else model


def other_runtime(name: str, kind: str) -> InputError:
    if kind == "GGUF":
        return InputError(
            f"{name} is in the GGUF format, for llama.cpp. Name one .gguf file on this machine, or the original model"
            " with a type such as --weights q4_k_m."
        )
    runtime = {"MLX": "mlx-lm on Apple silicon", "EXL": "ExLlama"}[kind]
    return InputError(
        f"{name} is in the {kind} format, for {runtime}. roofcast cannot plan for that: "
        "name the original safetensors model, with --weights int4 for a similar size."
    )


def _read_object(file: Path) -> dict[str, Any]:
    content = read_json(file, _CONFIG_LIMIT)
    if not isinstance(content, dict):
        raise InputError(f"{file} is not a model config: it should hold a JSON object.")
    try:
        return dict(_tidy(content))
    except RecursionError:
        raise InputError(f"{file} is not a model config: it nests too deeply.") from None


def _tidy(value: Any) -> Any:
    """Undo what editing by hand does: keys in capitals, stray spaces, quoted numbers and booleans, 4096.0 for 4096."""
    match value:
        case dict():
            return {key.lower() if key.isidentifier() else key: _tidy(item) for key, item in value.items()}
        case str() if re.fullmatch(r"\s*-?\d{1,18}\s*", value, re.ASCII):
            return int(value)
        case str():
            text = value.strip().encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
            return {"true": True, "false": False}.get(text.lower(), text)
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
