"""The order in which programs visit the tiles of a matrix product."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)


@triton.jit
def locate_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Go down bands of a few rows, so that programs which run together share both operands in the L2 cache."""
    top, within = tile // (_BAND * tiles_n) * _BAND, tile % (_BAND * tiles_n)
    height = tl.minimum(tiles_m - top, _BAND)
    return top + within % height, within // height
