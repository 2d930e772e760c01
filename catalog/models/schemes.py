"""Reading what each quantisation tool writes into a config, or beside it, as one `Scheme`."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from ..errors import InputError
from .description import KvDtype
from .formats import FORMATS, WeightFormat
from .patterns import Patterns
from .quantization import Rule, Scheme
from .recipes import Config

SKIP_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_MXFP8 = WeightFormat("fp8-block", 8, scale_bits=8, group=32)
_MODELOPT_FORMATS = {  # by a word in the algorithm's name; the first match counts
    "NVFP4": FORMATS["nvfp4"],
    "MXFP4": FORMATS["mxfp4"],
    "MXFP8": _MXFP8,
    "FP8_PB": FORMATS["fp8-block"],
    "W4A": FORMATS["int4"],
    "INT4": FORMATS["int4"],
    "FP8": FORMATS["fp8"],
    "W8A": FORMATS["int8"],
    "INT8": FORMATS["int8"],
}


def read_scheme(settings: Config) -> Scheme:
    """The scheme in a config's `quantization_config`, or in the same settings from a sidecar file."""
    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "unnamed")).lower()
    try:
        scheme = _READERS.get(method, _unknown)(settings)
        skip = _names(name for key in SKIP_KEYS for name in _listed(settings.get(key)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"its {method:.40} quantisation settings cannot be read: {cause}.") from None
    return replace(scheme, name=scheme.name or method, skip=scheme.skip + skip)


def _scheme(*rules: Rule, **more: Any) -> Scheme:
    return Scheme("", rules, **more)


def _listed(value: Any) -> Iterable[Any]:
    return [value] if isinstance(value, str) else value or ()


def _names(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(map(str, values))


def _integers(bits: Any, group: Any, *, zeros: bool, indexed: bool = False) -> WeightFormat:
    if type(bits) is not int or not 1 <= bits <= 8:
        raise ValueError(f"{bits!r:.20} bits a weight is not from 1 to 8")
    return WeightFormat("int4" if bits <= 4 else "int8", bits, 16, bits * zeros, _group(group), indexed=indexed)


def _group(size: Any) -> int | None:
    if size not in (None, -1) and (type(size) is not int or size < 1):
        raise ValueError(f"{size!r:.20} is not a group size")
    return None if size == -1 else size


def _fp8_blocks(shape: Any) -> WeightFormat:
    rows, group = shape
    return replace(FORMATS["fp8-block"], rows=_group(rows), group=_group(group))


def _kv_dtype(declared: Any) -> KvDtype | None:
    if isinstance(declared, dict) and declared.get("num_bits") == 8:
        return "int8" if declared.get("type") == "int" else "fp8"
    word = str(declared).lower()
    return "fp8" if "fp8" in word or word == "static" else "int8" if word == "int8" else None


def _awq(settings: Config) -> Scheme:
    bits, group = settings.get("bits", settings.get("w_bit", 4)), settings.get("group_size", 128)
    zeros = bool(settings.get("zero_point", True))
    return _scheme(Rule(_integers(bits, settings.get("q_group_size", group), zeros=zeros)))


def _gptq(settings: Config) -> Scheme:
    """The scheme of GPTQ or AutoRound. Exceptions are listed by pattern in `dynamic`, or by name in `extra_config`."""

    def stored(own: Config) -> WeightFormat:
        merged = {"group_size": 128, **settings, **own}
        if merged["bits"] == 16:
            return FORMATS["bf16"]
        return _integers(merged["bits"], merged["group_size"], zeros=True, indexed=True)

    dynamic = settings.get("dynamic") or {}
    skip = tuple(f"re:{key[2:]}" for key in dynamic if key.startswith("-:"))
    exceptions = {f"re:{key.removeprefix('+:')}": own for key, own in dynamic.items() if not key.startswith("-:")}
    exceptions |= settings.get("extra_config") or {}
    only = _names(name for group in settings.get("modules_in_block_to_quantize") or () for name in _listed(group))
    rules = _by_format((name, stored(own)) for name, own in exceptions.items())
    return _scheme(
        *rules, Rule(stored({}), only or None), skip=skip, head=stored({}) if settings.get("lm_head") else None
    )


def _fp8(settings: Config) -> Scheme:
    blocks = settings.get("weight_block_size")
    format = _fp8_blocks(blocks) if blocks else FORMATS["fp8"]
    fp4_experts = [Rule(FORMATS["mxfp4"], ("experts",))] if settings.get("expert_dtype") == "fp4" else []
    return _scheme(*fp4_experts, Rule(format), kv_dtype=_kv_dtype(settings.get("kv_cache_scheme")))


def _compressed_tensors(settings: Config) -> Scheme:
    rules, head = [], None
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            targets, format = _names(group.get("targets") or ["Linear"]), _compressed_format(group["weights"])
            rules.append(Rule(format, None if "Linear" in targets else targets))
            head = format if Patterns(targets).cover(["lm_head"]) else head
    rules.sort(key=lambda rule: rule.only is None)
    return _scheme(*rules, head=head, kv_dtype=_kv_dtype(settings.get("kv_cache_scheme")))


def _compressed_format(weights: Config) -> WeightFormat:
    bits, group = weights["num_bits"], weights.get("group_size")
    if weights.get("type", "int") == "int":
        zeros, indexed = not weights.get("symmetric", True), weights.get("actorder") in ("group", True)
        return _integers(bits, group, zeros=zeros, indexed=indexed)
    if bits == 4:
        return FORMATS["mxfp4" if group == 32 else "nvfp4"]
    if weights.get("block_structure"):
        return _fp8_blocks(weights["block_structure"])
    if group == 32:
        return _MXFP8
    return WeightFormat("fp8", 8, scale_bits=16) if weights.get("strategy") == "channel" else FORMATS["fp8"]


def _modelopt(settings: Config) -> Scheme:
    def stored(algorithm: str) -> WeightFormat:
        if format := next((format for word, format in _MODELOPT_FORMATS.items() if word in algorithm.upper()), None):
            return format
        raise ValueError(f"the algorithm {algorithm!r:.40} is unknown")

    if by_module := settings.get("quantized_layers"):
        rules = _by_format((name, stored(own["quant_algo"])) for name, own in by_module.items())
    elif algorithm := settings.get("quant_algo"):
        rules = [Rule(stored(algorithm))]
    else:
        rules = list(_compressed_tensors(settings).rules)
    return _scheme(*rules, kv_dtype=_kv_dtype(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")))


def _bitsandbytes(settings: Config) -> Scheme:
    if not settings.get("load_in_4bit"):
        return _scheme(Rule(WeightFormat("int8", 8, scale_bits=32)))
    scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
    return _scheme(Rule(WeightFormat("int4", 4, scale_bits, group=64)))


def _quark(settings: Config) -> Scheme:
    weight = settings["global_quant_config"]["weight"]
    kind, bits = ("int" if "int" in weight["dtype"] else "float"), (8 if "8" in weight["dtype"] else 4)
    return _scheme(Rule(_compressed_format({"type": kind, "num_bits": bits, "group_size": weight.get("group_size")})))


def _unknown(settings: Config) -> Scheme:
    doubt = f"its quantisation method, {settings.get('quant_method')!s:.40}, is not a known one"
    if type(bits := settings.get("bits")) is not int:
        return _scheme(doubt=f"{doubt}, so its weights are counted at 16 bits")
    format = _integers(bits, settings.get("group_size"), zeros=True)
    return _scheme(Rule(format), doubt=f"{doubt}, so its weights are counted as {bits}-bit integers")


def _by_format(modules: Iterable[tuple[str, WeightFormat]]) -> list[Rule]:
    grouped: dict[WeightFormat, list[str]] = {}
    for name, format in modules:
        grouped.setdefault(format, []).append(name)
    return [Rule(format, tuple(names)) for format, names in grouped.items()]


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "auto-round": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: _scheme(Rule(WeightFormat("fp8", 8, scale_bits=32))),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": lambda _: _scheme(Rule(FORMATS["mxfp4"], ("experts",))),
    "mxfp8": lambda _: _scheme(Rule(_MXFP8)),
    "quark": _quark,
    "w8a8_int8": lambda _: _scheme(Rule(FORMATS["int8"])),
}
