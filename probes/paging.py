"""Block tables as an engine has them after a while: each sequence's pages lie scattered over the pool."""

import math

import torch
from torch import Tensor

from .harness.bench import Bench


def scattered_pages(bench: Bench, batch: int, context: int, page: int) -> tuple[Tensor, Tensor]:
    """Block tables [batch, pages a sequence] that use every page of a pool once, and the lengths."""
    pages = batch * math.ceil(context / page)
    tables = torch.randperm(pages, device=bench.device, dtype=torch.int32).view(batch, -1)
    return tables, tables.new_full((batch,), context)
