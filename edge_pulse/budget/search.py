"""Picks the few moves that take a layer's copy nearest to the trained layer, in its effect."""

import numpy as np
import torch
from torch import Tensor

from edge_pulse.budget.curvature import Curvature

# Each round scans the whole layer, so a larger layer takes more candidates at a time.
_WEIGHTS_PER_CANDIDATE, _LEAST_CANDIDATES, _MOST_CANDIDATES = 200, 384, 4096
_MOST_ROUNDS = 256
_PATIENCE = 0.4  # a round ends at this share of its weakest candidate's first margin
_ROUND_FIRST_BEYOND = 1.0  # steps; a weight this far off is simply rounded


def choose_moves(
    error: Tensor, curvature: Curvature, step: float, price: float, pull: Tensor | None = None
) -> Tensor:
    """Return how many steps to add to each weight of a copy that is off by `error`.

    Every move lowers the mean squared action error by at least `price`, as `curvature` has it.
    A move need not take a weight towards its own target. One can make up for the drift of many
    weights that act alike, which is why a few hundred of them can follow an update of all weights.
    `pull` is the slope that other layers' errors add, so that moves make up for those too.
    """
    offsets, price = error / step, price / step**2
    moves = torch.zeros_like(offsets)
    if offsets.square().mean().sqrt() > _ROUND_FIRST_BEYOND:
        moves = -offsets.round()  # so much has changed that picking moves would save nothing
    outputs, inputs = curvature.rows, curvature.columns
    slopes = outputs @ (offsets + moves) @ inputs
    if pull is not None:
        slopes += pull.cpu() / step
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
