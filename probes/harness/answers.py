"""Comparing a kernel's answer with its reference's, so that a small fault cannot hide in a large output."""

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.formats import Scaled

_TILE = 32
_TILE_NOISE = 2  # rounding makes the worst of millions of tiles up to this much worse than a whole row
_ELEMENTS_AT_ONCE = 2**24


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst row, or half that of the worst 32 neighbours in a row. NaN counts as infinitely wrong."""
    if actual.shape != expected.shape:
        return torch.inf
    errors = [_worst(*pair) for pair in zip(_pieces(actual), _pieces(expected), strict=True)]
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def erase(output: object) -> None:
    """Spoil an output, so that only a kernel which writes all of it again can pass."""
    match output:
        case Tensor():
            output.fill_(torch.nan if output.is_floating_point() else -1)
        case Scaled(values, scales):
            erase((values, scales))
        case tuple():
            for part in output:
                erase(part)


def _pieces(tensor: Tensor) -> list[Tensor]:
    rows = tensor.reshape(-1, tensor.shape[-1])
    bands = torch.split(rows, max(_ELEMENTS_AT_ONCE // rows.shape[1], 1))
    return [piece for band in bands for piece in torch.split(band, _ELEMENTS_AT_ONCE, dim=1)]


def _worst(actual: Tensor, expected: Tensor) -> Tensor:
    expected = expected.float()
    wrong, size = _tile_norms(actual.float() - expected), _tile_norms(expected)
    row_size = size.norm(dim=1, keepdim=True).clamp(min=1e-20)
    # A tile that happens to be small carries the same rounding as the rest of its row.
    tiles = wrong / torch.maximum(size, row_size / size.shape[1] ** 0.5)
    return torch.maximum((wrong.norm(dim=1, keepdim=True) / row_size).max(), tiles.max() / _TILE_NOISE)


def _tile_norms(rows: Tensor) -> Tensor:
    if ragged := -rows.shape[1] % _TILE:
        rows = functional.pad(rows, (0, ragged))
    norms: Tensor = rows.reshape(len(rows), -1, _TILE).norm(dim=2)
    return norms
