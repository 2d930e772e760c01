"""The catalog's part of the API. It is gathered here because `api.pyi` can name only modules of this package."""

from ..catalog.errors import InfeasibleError, InputError, RoofcastError
from ..catalog.models import load_model
from ..catalog.models.sizes import size_model

__all__ = ["InfeasibleError", "InputError", "RoofcastError", "load_model", "size_model"]
