"""Models that need no files: the offline catalog, and an estimated architecture for a bare size such as `70b`."""

import re
from functools import cache, lru_cache

import msgspec
from msgspec.structs import replace

from ..errors import InputError
from .blocks import Attention, DenseMlp
from .description import Layer, Model, Tower
from .families import build
from .quantization import Scheme, quantize
from .recipes import load_recipes

_SCALES = {"m": 1e6, "b": 1e9, "t": 1e12}
_SMALLEST, _LARGEST = 2e8, 3e12


def catalog_names() -> list[str]:
    return list(load_recipes("catalog"))


@lru_cache(maxsize=128)
def look_up(name: str) -> Model | None:
    """The catalog model with this Hub id or alias. Letter case aside, the match is exact; the owner may be left out."""
    for entry_name, entry in load_recipes("catalog").items():
        for alias in (entry_name, *entry["aliases"]):
            if name.casefold() in (alias.casefold(), alias.casefold().rpartition("/")[2]):
                return replace(catalog_model(entry_name), name=alias if "/" in alias else entry_name)
    return None


@cache
def catalog_model(name: str) -> Model:
    entry = load_recipes("catalog")[name]
    model = replace(build(name, entry["family"], entry, {}), unchecked=entry["unchecked"])
    if "tower" in entry:
        model = replace(model, towers=(Tower(**entry["tower"]),))
    return quantize(model, msgspec.convert(entry["scheme"], Scheme)) if "scheme" in entry else model


def model_of_size(name: str) -> Model | None:
    """A dense decoder with the proportions of Llama 3, if `name` is a size."""
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mbt])", name.casefold())):
        return None
    params = float(size[1]) * _SCALES[size[2]]
    if not _SMALLEST <= params <= _LARGEST:
        raise InputError(f"A bare size must be from 200m to 3t, not {name:.40}.")
    # Llama 3 is about 120 times as wide as it is deep, and a layer holds about 13 squares of its width.
    hidden = 1024 * max(1, int((params * 120 / 13) ** (1 / 3) / 1024 + 0.25))
    vocab, tied = 128_256, params < 4e9
    attention = Attention(heads=hidden // 128, kv_heads=8, head_dim=128)
    in_layers = params - (2 - tied) * vocab * hidden
    depth = round(in_layers / (13 * hidden**2))
    in_mlp = in_layers / depth - Layer(hidden, (attention,), ()).params
    layer = Layer(hidden, (attention,), (DenseMlp(128 * round(in_mlp / (3 * hidden) / 128)),))
    reason = "only its size is known, so it is given the proportions of Llama 3"
    return Model(name, "llama", hidden, vocab, (layer,) * depth, tied=tied, estimated=reason)
