"""One module for each serving engine, behind `Engine`. Each is named after its entry in the catalog's engines.toml."""

from functools import cache
from importlib import import_module

from ...catalog.engines import find_engine_spec
from .engine import Engine

__all__ = ["Engine", "find_engine"]


@cache
def find_engine(name: str = "vllm", version: str | None = None) -> Engine:
    """The engine of that name, by default in the newest version that the catalog describes."""
    spec = find_engine_spec(name, version)
    engine: Engine = import_module(f".{spec.name.replace('.', '_')}", __package__).ENGINE(spec)
    return engine
