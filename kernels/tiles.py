"""Tiles of row-major matrices: the order in which to visit them, and how to move them."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import Chip

_BAND = tl.constexpr(8)


def tiled(matrix: Tensor, block: tuple[int, int], chip: Chip) -> Tensor | TensorDescriptor:
    """`matrix` as `load_tile` and `store_tile` take it. Without TMA, a descriptor would move element by element."""
    return TensorDescriptor.from_tensor(matrix, list(block)) if chip.has_tma else matrix


@triton.jit
def load_tile(
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: int,
    columns: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zeros beyond the edges."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([top, left])
    else:
        down, across = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(matrix + down.to(tl.int64) * columns + across, (down < rows) & (across < columns), 0.0)
    return tile


@triton.jit
def store_tile(matrix: tl.tensor, top: tl.tensor, left: tl.tensor, rows: int, columns: int, tile: tl.tensor) -> None:
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([top, left], tile.to(matrix.dtype))
    else:
        down, across = top + tl.arange(0, tile.shape[0])[:, None], left + tl.arange(0, tile.shape[1])[None, :]
        tl.store(matrix + down.to(tl.int64) * columns + across, tile, (down < rows) & (across < columns))


@triton.jit
def locate_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Go down bands of a few rows, so that programs which run together share both operands in the L2 cache."""
    top, within = tile // (tiles_n * _BAND) * _BAND, tile % (tiles_n * _BAND)
    height = tl.minimum(tiles_m - top, _BAND)
    return top + within % height, within // height
