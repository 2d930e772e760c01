"""The planner's whole interface. `api.pyi` lists the names, each of which is loaded when it is first used."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
