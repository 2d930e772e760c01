"""Open-weight models: one description, and the ways to get it."""

from .blocks import Attention, CompressedAttention, DenseMlp, Experts, LatentAttention, Mixer, Mlp, Recurrent
from .description import KvDtype, Layer, Model
from .formats import Linear
from .loading import catalog_models, load_model, local_model

__all__ = [
    "Attention",
    "CompressedAttention",
    "DenseMlp",
    "Experts",
    "KvDtype",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mixer",
    "Mlp",
    "Model",
    "Recurrent",
    "catalog_models",
    "load_model",
    "local_model",
]
