"""One layer's published copy, and the ways in which it follows training.

Its values are whole multiples of a step that is a power of two. That grid is finer than the moves
that are made on it. So their stride can change for the cost of a byte, and halving the step leaves
every value on the grid.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from edge_pulse.budget.curvature import Curvature
from edge_pulse.budget.search import choose_moves

_FIRST_STRIDE = 8  # in steps
_FIRST_DITHERED_STRIDE = 32  # dithering turns rounding errors into larger ones
_MOST_INDEX = 2**22  # float32 holds no finer grid
_LEAST_STEP = 2.0**-60
_STRIDE_PER_PRICE = 3.2  # a move's own effect on the actions, over the root of its price
_SHALLOW_STRIDE_PER_PRICE = 2.7  # a policy of few layers does better with shorter moves
# Longer moves save a few more bytes, but their errors stop cancelling in rare states.
_MOST_STRIDE_PER_RMS = 1.0
_IDLE_STRIDE_PER_RMS = 1 / 16
_LEVEL_SLACK = 0.9  # octaves; a new stride moves every weight that the old one had moved
_LEADING_BITS = 5


@dataclass(frozen=True)
class GridCopy:
    values: Tensor  # like the layer's matrix
    step: float
    levels: tuple[Tensor, ...] = ()  # if dithered: its strides' logarithms, by row and by column

    def to(self, device: torch.device | str) -> "GridCopy":
        return GridCopy(self.values.to(device), self.step, tuple(x.to(device) for x in self.levels))


def searched(
    copy: GridCopy | None,
    target: Tensor,
    curvature: Curvature,
    price: float,
    is_shallow: bool,
    pull: Tensor | None,
) -> GridCopy | None:
    """Move `copy` after `target` by as few moves as `price` asks for, or start a new copy.

    This and its like return None if the layer is better sent exactly.
    """
    per_price = _SHALLOW_STRIDE_PER_PRICE if is_shallow else _STRIDE_PER_PRICE
    length = _stride_length(target, curvature, price, per_price)
    if copy is None:
        return _if_coarse(_rounded(target, length / _FIRST_STRIDE))
    step = _refined(copy.step, length)
    if _if_coarse(GridCopy(target, step)) is None:
        return None
    stride = step * max(round(length / step), 1)
    moves = choose_moves((copy.values - target).cpu(), curvature, stride, price, pull)
    return GridCopy(copy.values + stride * moves.to(target.device), step)


def dithered(
    copy: GridCopy | None, target: Tensor, curvature: Curvature, price: float
) -> GridCopy | None:
    """Move each weight when it has drifted past a threshold of its own, in one pass.

    The thresholds are fixed, and spread evenly over a stride. So a drift of a hundredth of a stride
    moves a hundredth of the weights, and the copy as a whole keeps up without a lag.
    """
    length = _stride_length(target, curvature, price, _STRIDE_PER_PRICE)
    copy = copy or _rounded(target, length / _FIRST_DITHERED_STRIDE)
    wanted = [-0.5 * (each / each.mean()).log2() for each in (curvature.rows, curvature.columns)]
    wanted[0] += math.log2(length)
    rows, columns = (
        torch.where((new - old).abs() > _LEVEL_SLACK, new.round(), old)
        for new, old in zip(wanted, copy.levels or [each.round() for each in wanted], strict=True)
    )
    step = _refined(copy.step, length / 4)
    strides = torch.outer(rows.exp2(), columns.exp2())
    strides.clamp_(step, max(step, _power_of_two(_rms(target))))
    generator = torch.Generator().manual_seed(0)
    down, across = (torch.rand(n, generator=generator).to(target.device) for n in target.shape)
    moves = (target - copy.values).div_(strides).add_((down[:, None] + across).frac_()).floor_()
    return _if_coarse(GridCopy(moves.mul_(strides).add_(copy.values), step, (rows, columns)))


def tracked(copy: GridCopy | None, target: Tensor, curvature: Curvature, price: float) -> GridCopy:
    """Follow a buffer value by value, since a statistic's values have no common scale."""
    effects = torch.outer(curvature.rows, curvature.columns)
    step = _power_of_two(math.sqrt(price / float(effects.max())))
    fresh = _on_grid(target, step)
    is_due: Tensor | bool = False
    old = fresh if copy is None else copy.values
    if target.min() >= 0:  # such as variances, whose effect grows without limit towards 0
        steps = target.log2().floor().sub(_LEADING_BITS).exp2().clamp(_LEAST_STEP, step)
        fresh, is_due = _on_grid(target, steps), (old - target).abs() > target / 4
    is_due = (effects * (old - target).square() > price) | is_due
    return GridCopy(fresh if copy is None else torch.where(is_due, fresh, old), step)


def idle(copy: GridCopy | None, target: Tensor) -> GridCopy | None:
    """Keep each weight within a stride, in a layer that has no effect on the sampled actions."""
    stride = _power_of_two(_IDLE_STRIDE_PER_RMS * _rms(target) / 2**0.5)
    copy = copy or _rounded(target, stride / _FIRST_STRIDE)
    moves = ((target - copy.values) / stride).trunc_()
    return _if_coarse(GridCopy(moves.mul_(stride).add_(copy.values), min(copy.step, stride)))


def _rounded(target: Tensor, near_step: float) -> GridCopy:
    step = _power_of_two(near_step)
    return GridCopy(_on_grid(target, step), step)


def _stride_length(target: Tensor, curvature: Curvature, price: float, per_price: float) -> float:
    length = per_price * math.sqrt(price / curvature.mean)
    return max(min(length, _MOST_STRIDE_PER_RMS * _rms(target) or length), _LEAST_STEP)


def _rms(target: Tensor) -> float:
    return float(torch.linalg.vector_norm(target)) / math.sqrt(target.numel())


def _power_of_two(near: float) -> float:
    return 2.0 ** round(math.log2(max(near, _LEAST_STEP)))


def _refined(step: float, length: float) -> float:
    while length < 0.75 * step:
        step /= 2
    return step


def _on_grid(target: Tensor, step: Tensor | float) -> Tensor:
    return (target / step).round_().mul_(step).add_(0.0)  # the sum turns -0 into 0


def _if_coarse(copy: GridCopy) -> GridCopy | None:
    least, most = torch.aminmax(copy.values)
    return copy if max(-float(least), float(most)) <= _MOST_INDEX * copy.step else None
