"""One layer's published copy: whole multiples of a step that is a power of two.

The grid is finer than the moves that are made on it, and moves share one stride. So the stride can
follow training for the cost of a byte, and halving the step leaves every value on the grid.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edge_pulse.budget.curvature import Curvature

_FIRST_STRIDE = 8
_MOST_INDEX = 2**15  # the codec finds no finer grid
_LEAST_STEP = 2.0**-60
_STRIDE_PER_PRICE = 2.5  # a move's own effect on the actions, over the root of its price
# Longer moves save a few more bytes, but their errors stop cancelling in rare states.
_MOST_STRIDE_PER_RMS = 0.7

# Each round scans the whole layer, so a larger layer takes more candidates at a time.
_WEIGHTS_PER_CANDIDATE, _LEAST_CANDIDATES, _MOST_CANDIDATES = 200, 384, 4096
_MOST_ROUNDS = 256
_PATIENCE = 0.4  # a round ends at this share of its weakest candidate's first margin
_ROUND_FIRST_BEYOND = 1.0  # steps; a weight this far off is simply rounded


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


def choose_moves(error: Tensor, curvature: Curvature, step: float, price: float) -> Tensor:
    """Return how many steps to add to each weight of a copy that is off by `error`.

    Every move lowers the mean squared action error by at least `price`, as `curvature` has it.
    A move need not take a weight towards its own target. One can make up for the drift of many
    weights that act alike, which is why a few hundred of them can follow an update of all weights.
    """
    offsets, price = error / step, price / step**2
    if curvature.factors is None:
        nearest = -offsets.round()
        gain = curvature.mean * (offsets.square() - (offsets + nearest).square())
        return nearest * (gain > price)
    moves = torch.zeros_like(offsets)
    if offsets.square().mean().sqrt() > _ROUND_FIRST_BEYOND:
        moves = -offsets.round()  # so much has changed that picking moves would save nothing
    outputs, inputs = curvature.factors
    slopes = outputs @ (offsets + moves) @ inputs
    thresholds = (torch.outer(outputs.diagonal(), inputs.diagonal()) + price) / 2
    count = min(max(error.numel() // _WEIGHTS_PER_CANDIDATE, _LEAST_CANDIDATES), _MOST_CANDIDATES)
    for _ in range(_MOST_ROUNDS):
        margins = (slopes.abs() - thresholds).view(-1).numpy()
        worthwhile = np.flatnonzero(margins > 0)
        patience = 0.0
        if len(worthwhile) > count:
            worthwhile = worthwhile[np.argpartition(-margins[worthwhile], count)[:count]]
            patience = _PATIENCE
        positions = torch.from_numpy(worthwhile)
        rows, columns = positions // error.shape[1], positions % error.shape[1]
        taken = _greedy(slopes, thresholds, outputs, inputs, rows, columns, patience)
        moved = taken != 0
        if not moved.any():
            break
        rows, columns, taken = rows[moved], columns[moved], taken[moved]
        moves[rows, columns] += taken
        slopes.addmm_((outputs[rows] * taken[:, None]).T, inputs[columns])
    return moves


def _greedy(
    slopes: Tensor,
    thresholds: Tensor,
    outputs: Tensor,
    inputs: Tensor,
    rows: Tensor,
    columns: Tensor,
    patience: float,
) -> Tensor:
    """Take the best move among the candidates, one at a time, while it is still a good one."""
    slope, threshold = slopes[rows, columns].numpy(), thresholds[rows, columns].numpy()
    by_output, by_input, row, column = (
        outputs.numpy(),
        inputs.numpy(),
        rows.numpy(),
        columns.numpy(),
    )
    taken = np.zeros_like(slope)
    # Below the weakest candidate's margin, a weight that was left out may well be better.
    least = patience * float((np.abs(slope) - threshold).min()) if patience else 0.0
    for _ in range(4 * len(slope)):
        margins = np.abs(slope) - threshold
        best = margins.argmax()
        if not margins[best] > least:
            break
        coupling = by_output[row[best]].take(row) * by_input[column[best]].take(column)
        direction = -np.sign(slope[best])
        taken[best] += direction
        slope += direction * coupling
    return torch.from_numpy(taken)
