"""Forecasts how an LLM will serve on a GPU. `__init__.pyi` lists the names, each of which is loaded when first used."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
