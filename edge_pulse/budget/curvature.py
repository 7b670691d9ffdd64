"""Measures how much an error in each layer moves the actions.

For an error E in a layer, the mean squared action error is about trace(E' G E A). G is the
covariance of the rows of the actions' gradient, and A that of its columns, as in Shampoo. They
come from the gradient alone, so it does not matter how, or how often, the policy uses the layer.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from edge_pulse.budget.layers import Layer

# Errors that cancel on the samples, to first order, must not grow without limit: they stop
# cancelling when the policy or its states move. This share of the mean is added to each diagonal.
_DAMPING = 0.5
_NEW_SHARE = 0.3
_LEAST_TOTAL, _MOST_TOTAL = 1e-30, 1e30


@dataclass(frozen=True)
class Curvature:
    """`rows` and `columns` are G and A, on the CPU, or else only their diagonals."""

    rows: Tensor
    columns: Tensor

    @property
    def is_whole(self) -> bool:
        return self.rows.ndim == 2

    @property
    def mean(self) -> float:
        """The mean squared action error from a unit error in a typical weight."""
        return float(_diagonal(self.rows).mean()) * float(_diagonal(self.columns).mean())


def measure(
    layers: dict[str, Layer],
    whole: set[str],
    probes: Iterable[dict[str, Tensor]],
    earlier: dict[str, Curvature],
) -> dict[str, Curvature]:
    """Return the curvature of each layer that has a gradient; diagonal, unless it is in `whole`.

    It changes slowly, so a few probes are blended into the `earlier` estimate.
    """
    kept: defaultdict[str, list[Tensor]] = defaultdict(list)
    sums: dict[str, tuple[Tensor, Tensor]] = {}
    count = 0
    for gradients in probes:
        count += 1
        for name, layer in layers.items():
            if gradients.keys().isdisjoint(layer.tensors):
                continue
            gradient = layer.gradient_in(gradients)
            if name in whole:
                kept[name].append(gradient)
            rows, columns = sums.get(name, (0, 0))
            squares = gradient.square()
            sums[name] = squares.sum(1) + rows, squares.sum(0) + columns
    found = {}
    for name, factors in sums.items():
        total = float(factors[0].sum()) / count
        if not _LEAST_TOTAL < total < _MOST_TOTAL:
            continue
        old = earlier.get(name)
        shapes = [(side,) * (1 + (name in whole)) for side in layers[name].shape]
        if old and [old.rows.shape, old.columns.shape] != shapes:
            old = None
        if name in whole:
            factors = _whole_factors(torch.stack(kept.pop(name)) / total**0.5, old)
        new = Curvature(_damped(factors[0], total), _damped(factors[1], 1))
        found[name] = _blended(old, new) if old else new
    return found


def _whole_factors(gradients: Tensor, old: Curvature | None) -> tuple[Tensor, Tensor]:
    """Estimate each factor with the other's effect taken out.

    Otherwise the few strongest directions would decide both, and the error lies in all the rest.
    """
    columns = old.columns.to(gradients.device) if old else _damped(_covariance(gradients), 1)
    new_rows = _covariance(_whitening(columns) @ gradients.mT)
    rows = old.rows.to(gradients.device) if old else _damped(new_rows, 1)
    return new_rows.cpu(), _covariance(_whitening(rows) @ gradients).cpu()


def _blended(old: Curvature, new: Curvature) -> Curvature:
    """Sizes blend by their logarithms, so that one wild sample is soon forgotten."""
    growth = new.mean / old.mean
    rows = torch.lerp(old.rows.to(new.rows) * growth, new.rows, _NEW_SHARE)
    columns = torch.lerp(old.columns.to(new.columns), new.columns, _NEW_SHARE)
    return Curvature(rows * growth ** (_NEW_SHARE - 1), columns)


def _covariance(matrices: Tensor) -> Tensor:
    rows = matrices.flatten(0, 1)
    return rows.T @ rows


def _whitening(covariance: Tensor) -> Tensor:
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    root = torch.linalg.cholesky(covariance / covariance.diagonal().mean())
    inverse: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse


def _damped(factor: Tensor, trace: float) -> Tensor:
    factor = factor / _diagonal(factor).sum() * trace
    _diagonal(factor).add_(_DAMPING * trace / len(factor))
    return factor


def _diagonal(factor: Tensor) -> Tensor:
    return factor.diagonal() if factor.ndim == 2 else factor
