"""Block tables as an engine has them after a while: each sequence's pages lie scattered over the pool."""

import math

import torch
from torch import Tensor

from .bench import Bench


def scattered_pages(bench: Bench, batch: int, context: int, page: int, ragged: bool = False) -> tuple[Tensor, Tensor]:
    """Block tables [batch, pages a sequence] that use every page of a pool once, and the lengths.

    Ragged lengths fall from `context` to one token.
    """
    pages = batch * math.ceil(context / page)
    tables = torch.randperm(pages, device=bench.device, dtype=torch.int32).view(batch, -1)
    return tables, torch.linspace(context, 1 if ragged else context, batch, device=bench.device).round().int()
