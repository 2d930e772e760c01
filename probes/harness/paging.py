"""Block tables as an engine has them after a while: each sequence's pages lie scattered over the pool."""

import math

import torch
from torch import Tensor

from .bench import Bench


def pages_held(context: int, page: int, window: int | None = None) -> int:
    """The pages that one sequence keeps. As in an engine, it gives back those that its window has left behind."""
    pages = math.ceil(context / page)
    return min(pages, math.ceil(window / page) + 1) if window else pages


def scattered_pages(
    bench: Bench, batch: int, context: int, page: int, ragged: bool = False, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """Block tables [batch, pages a sequence] over a pool of `batch * pages_held` pages, and the lengths.

    Ragged lengths fall from `context` to one token. With a window, a sequence uses its own pages in a ring.
    """
    held = pages_held(context, page, window)
    own = torch.randperm(batch * held, device=bench.device, dtype=torch.int32).view(batch, held)
    tables = own[:, torch.arange(pages_held(context, page), device=bench.device) % held]
    return tables, torch.linspace(context, 1 if ragged else context, batch, device=bench.device).round().int()
