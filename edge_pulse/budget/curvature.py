"""Measures how much an error in each layer's weights moves the actions.

For an error E in a layer, the mean squared action error is about trace(E' G E A), where A is the
covariance of the layer's inputs and G that of the actions' gradients at its outputs (K-FAC).
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_pulse.budget.running import act
from edge_pulse.budget.samples import Observations

MOST_FACTOR_SIZE = 4096
# Errors that cancel on the samples, to first order, must not grow without limit: they stop
# cancelling when the policy or its states move. This share of the mean is added to each diagonal.
_DAMPING = 0.5
_MOST_ROWS = 4096  # of one batch; a convolution has a row for every position
_CONVOLUTIONS: dict[type, Any] = {
    nn.Conv1d: functional.conv1d,
    nn.Conv2d: functional.conv2d,
    nn.Conv3d: functional.conv3d,
}
LAYER_TYPES = (
    nn.Linear,
    *_CONVOLUTIONS,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


@dataclass(frozen=True)
class Curvature:
    """`mean` is the mean squared action error from a unit error in a typical weight.

    `factors` is (G, A), with the bias as A's last column. It is None for a layer that is grouped,
    transposed or very wide, whose weights are then rounded one by one.
    """

    mean: float
    factors: tuple[Tensor, Tensor] | None


def measure(
    policy: nn.Module, layers: Iterable[nn.Module], batches: list[Observations]
) -> dict[nn.Module, Curvature]:
    """Return the curvature of those `layers` that the policy calls."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def tap(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        if not inputs:
            return output
        # A gradient for this zero needs no parameter to have one, and touches no .grad.
        zero = torch.zeros_like(output, requires_grad=True)
        calls.append((layer, _input_moment(layer, inputs[0].detach()), zero))
        return output + zero

    sums: dict[nn.Module, tuple[Tensor, Tensor, int]] = {}
    handles = [layer.register_forward_hook(tap) for layer in layers]
    signs = torch.Generator().manual_seed(0)
    try:
        for batch in batches:
            calls.clear()
            with torch.enable_grad():
                actions = act(policy, batch)
                called = list(calls)  # activation checkpointing calls layers again below
                gradients = _gradients(actions, [zero for *_, zero in called], signs)
            for (layer, inputs, _), gradient in zip(called, gradients, strict=True):
                outputs = _output_moment(layer, gradient) / len(batches)
                output_sum, input_sum, count = sums.get(layer, (0, 0, 0))
                sums[layer] = outputs + output_sum, inputs + input_sum, count + 1
    finally:
        for handle in handles:
            handle.remove()
    return {layer: _damped(*found) for layer, found in sums.items()}


def _gradients(actions: Tensor, taps: list[Tensor], signs: torch.Generator) -> list[Tensor]:
    """Return gradients whose squares add up, on average, to the mean over actions and samples."""
    found: Iterable[Tensor | None] = [None] * len(taps)
    if taps and actions.requires_grad:
        probe = torch.randint(2, actions.shape, generator=signs).to(actions) * 2 - 1
        with suppress(RuntimeError):
            scaled = probe / actions.numel() ** 0.5
            found = torch.autograd.grad(actions, taps, scaled, allow_unused=True)
    # Where there is no gradient, assume that an output's error reaches the actions as it is.
    return [
        torch.randn(tap.shape, generator=signs).to(tap) / tap.numel() ** 0.5 if g is None else g
        for tap, g in zip(taps, found, strict=True)
    ]


def _has_factors(layer: Any) -> bool:
    is_plain = isinstance(layer, nn.Linear) or (layer.groups == 1 and not layer.transposed)
    return is_plain and max(len(layer.weight), layer.weight[0].numel()) <= MOST_FACTOR_SIZE


def _input_moment(layer: Any, inputs: Tensor) -> Tensor:
    inputs = inputs.float()
    if not _has_factors(layer):
        return inputs.square().mean().reshape(1, 1)
    if isinstance(layer, nn.Linear):
        rows = inputs.reshape(-1, inputs.shape[-1])
    else:
        # Convolving with an identity kernel lays out the patch under every position.
        size = layer.weight[0].numel()
        identity = torch.eye(size, device=inputs.device).view(size, *layer.weight.shape[1:])
        convolve = next(f for kind, f in _CONVOLUTIONS.items() if isinstance(layer, kind))
        arguments = identity, None, layer.stride, layer.padding, layer.dilation
        positions = convolve(inputs[:1], *arguments)[0, 0].numel()
        patches = convolve(inputs[: max(_MOST_ROWS // positions, 1)], *arguments)
        rows = patches.movedim(1, -1).reshape(-1, size)
    if layer.bias is not None:
        rows = functional.pad(rows, (0, 1), value=1)
    return rows.T @ rows / len(rows)


def _output_moment(layer: nn.Module, gradient: Tensor) -> Tensor:
    gradient = gradient.float() if isinstance(layer, nn.Linear) else gradient.float().movedim(1, -1)
    rows = gradient.reshape(-1, gradient.shape[-1])
    if not _has_factors(layer):
        return rows.square().sum().reshape(1, 1) / rows.shape[1]
    return rows.T @ rows


def _damped(outputs: Tensor, input_sum: Tensor, calls: int) -> Curvature:
    factors = outputs.cpu().nan_to_num(0, 0, 0), input_sum.cpu().nan_to_num(0, 0, 0) / calls
    for factor in factors:
        factor.diagonal().add_(_DAMPING * factor.diagonal().mean() + 1e-15)
    mean = float(factors[0].diagonal().mean()) * float(factors[1].diagonal().mean())
    return Curvature(mean, factors if max(map(len, factors)) > 1 else None)
