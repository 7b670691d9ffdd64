"""One layer's published copy: whole multiples of a step that is a power of two.

The grid is finer than the moves that are made on it, and moves share one stride. So the stride can
follow training for the cost of a byte, and halving the step leaves every value on the grid.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edge_pulse.budget.curvature import Curvature
from edge_pulse.budget.moves import choose_moves

_FIRST_STRIDE = 8
_MOST_INDEX = 2**15  # the codec finds no finer grid
_LEAST_STEP = 2.0**-60
_STRIDE_PER_PRICE = 2.5  # a move's own effect on the actions, over the root of its price
# Longer moves save a few more bytes, but their errors stop cancelling in rare states.
_MOST_STRIDE_PER_RMS = 0.7


@dataclass(frozen=True)
class GridCopy:
    indices: Tensor  # whole numbers in float32, with the bias as the last column
    step: float

    @property
    def values(self) -> Tensor:
        return self.indices * self.step + 0.0  # the sum turns -0 into 0


def rounded(target: Tensor, curvature: Curvature, price: float) -> GridCopy | None:
    """Start a new copy, or return None if the layer is better sent exactly."""
    fine = _stride_length(target, curvature, price) / _FIRST_STRIDE
    step = 2.0 ** round(math.log2(fine))
    return _if_codable(GridCopy((target / step).round(), step))


def followed(copy: GridCopy, target: Tensor, curvature: Curvature, price: float) -> GridCopy | None:
    """Move `copy` after `target`, by as few moves as `price` asks for."""
    length = _stride_length(target, curvature, price)
    while length < 0.75 * copy.step:
        copy = GridCopy(copy.indices * 2, copy.step / 2)
    stride = max(round(length / copy.step), 1)
    moves = choose_moves(copy.values - target, curvature, stride * copy.step, price)
    return _if_codable(replace(copy, indices=copy.indices + stride * moves))


def _stride_length(target: Tensor, curvature: Curvature, price: float) -> float:
    length = _STRIDE_PER_PRICE * math.sqrt(price / curvature.mean)
    rms = float(torch.linalg.vector_norm(target)) / math.sqrt(target.numel())
    return max(min(length, _MOST_STRIDE_PER_RMS * rms or length), _LEAST_STEP)


def _if_codable(copy: GridCopy) -> GridCopy | None:
    return copy if copy.indices.abs().max() <= _MOST_INDEX else None
