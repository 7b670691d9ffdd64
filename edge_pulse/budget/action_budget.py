"""Keeps the published copy of a policy within an action error, for few bytes.

One number, the price of a move in squared action error, sets every layer's stride and which moves
are made. It is steered between releases towards the stated error, and cut within a release for
as long as the measured error is too high.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor, nn

from edge_pulse.budget import curvature, grid, running, samples
from edge_pulse.budget.curvature import LAYER_TYPES, Curvature
from edge_pulse.budget.grid import GridCopy
from edge_pulse.budget.samples import Observations
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse.limits import require_positive

STATE_FORMAT = 1
_AIM = 0.88  # of max_error; the robot meets states a little further from the fit than ours
_MOST_ERROR = 1.5  # of max_error, in one release; the promise is 2, on states that we lack
_MOST_CREDIT = 2.0  # of max_error; how much of earlier releases' margin may be spent later
_FIRST_PRICE = 40.0  # times max_error squared, over the number of weights
_PRICE_RANGE = (1e-6, 1e3)  # of the first price
_FOLLOWING_ATTEMPTS = 4
_ROUNDING_ATTEMPTS = 4
_EXACT_WARNING = (
    "the action budget rounded nothing, so this release is exact; if that goes on, max_error is "
    "too small, or the policy is TorchScript, draws noise outside torch, or calls no linear layer"
)

Copies = dict[str, GridCopy]


@dataclass
class Layer:
    """A linear or convolution layer, viewed as one matrix."""

    module: nn.Module
    parameters: dict[str, Tensor]  # the weight, and then the bias if it has a row for each of it

    @cached_property
    def matrix(self) -> Tensor:
        parts = [p.detach().float().cpu().reshape(len(p), -1) for p in self.parameters.values()]
        return torch.cat(parts, dim=1)

    @cached_property
    def fingerprint(self) -> str:
        return blake3(self.matrix.numpy().view("u1").data).hexdigest(16)

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters.values())

    def tensors_of(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split a matrix like `self.matrix` into tensors like the layer's own."""
        parts = torch.split(matrix, [p[0].numel() for p in self.parameters.values()], dim=1)
        return {
            name: part.reshape(like.shape).to(like).contiguous()
            for (name, like), part in zip(self.parameters.items(), parts, strict=True)
        }


def find_layers(policy: nn.Module) -> dict[str, Layer]:
    """Return the layers by their weight's name. One that computes its parameters is left out."""
    names = {id(parameter): name for name, parameter in policy.named_parameters()}
    layers = {}
    for module in policy.modules():
        own = dict(module.named_parameters(recurse=False))
        if not isinstance(module, LAYER_TYPES) or "weight" not in own:
            continue
        parts = [own["weight"]]
        if "bias" in own and not getattr(module, "transposed", False):
            parts.append(own["bias"])
        elif "bias" not in own and getattr(module, "bias", None) is not None:
            continue
        if all(id(part) in names and part.numel() and part.is_floating_point() for part in parts):
            # Popping the names gives a weight that two layers share to the first alone.
            parameters: dict[str, Tensor] = {names.pop(id(part)): part for part in parts}
            layers[next(iter(parameters))] = Layer(module, parameters)
    return layers


class ActionBudget:
    """Call it with a policy and sample observations to get the weights to publish.

    `max_error` is the RMS difference between the copy's actions and the policy's, in the units of
    its output. It bounds the mean over releases, and no release exceeds twice it. Both are measured
    on sampled states, and guarantee nothing for others. The policy itself is never changed.
    """

    def __init__(self, max_error: float) -> None:
        require_positive(max_error=max_error)
        self.max_error = float(max_error)
        self.error: float | None = None  # as measured for the last release
        self._copies: Copies = {}
        self._fingerprints: dict[str, str] = {}
        self._price_factor = 1.0
        self._credit = 0.0
        self._has_warned = False

    def __call__(self, policy: nn.Module, observations: Any) -> dict[str, Any]:
        """Return a copy of `policy.state_dict()`, with its linear and convolution layers rounded.

        `observations` is a tensor, or a dict of them, with at least 64 rows.
        """
        if not isinstance(policy, nn.Module):
            raise EdgePulseError(
                f"expected a torch module, not {type(policy).__name__}; pass the policy itself"
            )
        with torch.inference_mode(False), torch.no_grad(), running.deployed(policy):
            fitted, held_out = samples.split(observations, policy)
            layers = find_layers(policy)
            reference = _reference_actions(policy, layers, held_out)
            # What has been frozen from the start goes exactly, once, and adds no error.
            active = {
                name: layer
                for name, layer in layers.items()
                if name in self._copies
                or layer.is_trainable
                or self._fingerprints.get(name, layer.fingerprint) != layer.fingerprint
            }
            found = curvature.measure(policy, [layer.module for layer in active.values()], fitted)
            curvatures = {
                n: found[layer.module] for n, layer in active.items() if layer.module in found
            }

            def error_of(copies: Copies) -> float:
                weights = _weights_of(layers, copies)
                actions = torch.cat([running.act(policy, b, weights).flatten() for b in held_out])
                return float((actions.double() - reference).square().mean().sqrt())

            self._fit(layers, curvatures, error_of)
            if not self._copies and (active or not layers) and not self._has_warned:
                self._has_warned = True
                emit("budget_exact", _EXACT_WARNING, logging.WARNING)
            return _state_with(policy, _weights_of(layers, self._copies))

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to save beside a checkpoint."""
        return {
            "format": STATE_FORMAT,
            "indices": {name: copy.indices.int() for name, copy in self._copies.items()},
            "steps": {name: copy.step for name, copy in self._copies.items()},
            "fingerprints": dict(self._fingerprints),
            "price_factor": self._price_factor,
            "credit": self._credit,
            "error": self.error,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, so that the next release is again a small patch."""
        try:
            if state["format"] != STATE_FORMAT:
                raise EdgePulseError(
                    f"the budget's state has format {state['format']}; upgrade edge-pulse"
                )
            copies = {
                name: GridCopy(indices.float().cpu(), float(state["steps"][name]))
                for name, indices in state["indices"].items()
            }
            fingerprints, error = dict(state["fingerprints"]), state["error"]
            factor, credit = float(state["price_factor"]), float(state["credit"])
            if not all(0 < x < math.inf for x in (factor, *(c.step for c in copies.values()))):
                raise ValueError("a step or the price is out of range")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as problem:
            raise EdgePulseError(
                f"this is no state of an ActionBudget ({problem!r}); pass what state_dict returned"
            ) from problem
        self._copies, self._fingerprints, self.error = copies, fingerprints, error
        self._price_factor, self._credit = factor, credit

    def _fit(
        self,
        layers: dict[str, Layer],
        curvatures: dict[str, Curvature],
        error_of: Callable[[Copies], float],
    ) -> None:
        aim = _AIM * self.max_error
        allowed = self.max_error * min(1 + self._credit, _MOST_ERROR)
        weights = sum(layers[name].matrix.numel() for name in curvatures)
        unit_price = _FIRST_PRICE * self.max_error**2 / max(weights, 1)
        changed = [n for n in curvatures if self._fingerprints.get(n) != layers[n].fingerprint]
        copies = {
            name: copy
            for name, copy in self._copies.items()
            if name in curvatures and copy.indices.shape == layers[name].matrix.shape
        }
        factor, was_following = self._price_factor, bool(copies)
        for attempt in range(_FOLLOWING_ATTEMPTS + _ROUNDING_ATTEMPTS):
            price, may_follow = factor * unit_price, was_following and attempt < _FOLLOWING_ATTEMPTS
            # A layer that has stopped training is left alone for as long as the others will do.
            for name in changed if attempt < _FOLLOWING_ATTEMPTS - 1 else curvatures:
                old, target = copies.pop(name, None), layers[name].matrix
                if old and may_follow:
                    new = grid.followed(old, target, curvatures[name], price)
                else:
                    new = grid.rounded(target, curvatures[name], price)
                if new:
                    copies[name] = new
            error = error_of(copies) if copies else 0.0
            if error <= allowed:
                break
            factor *= (
                min(max((aim / error) ** 2, 1 / 16), 1 / 2) if math.isfinite(error) else 1 / 16
            )
        else:
            copies, error = {}, 0.0

        if changed:
            self._steer(
                factor, error / aim, is_settled=was_following and attempt == 0, copies=copies
            )
        self._credit = min(self._credit + 1 - error / self.max_error, _MOST_CREDIT)
        self._copies, self.error = copies, error
        self._fingerprints = {name: layer.fingerprint for name, layer in layers.items()}

    def _steer(self, used: float, share_of_aim: float, is_settled: bool, copies: Copies) -> None:
        """Set the next release's price from how this one went at the price factor `used`."""
        factor = self._price_factor
        if not copies:
            factor = max(factor, min(4 * factor, 1))  # too low a price makes every grid too fine
        elif is_settled and share_of_aim < 0.25:
            factor *= 2  # far off, as at first in a very wide network
        elif is_settled:
            # The error lags the price by some releases, so the price moves in small steps.
            factor *= min(max(1 / max(share_of_aim, 0.5), 0.7), 1.25)
        else:
            factor = max(math.sqrt(used * factor), factor / 4)  # a hard release may be an exception
        self._price_factor = min(max(factor, _PRICE_RANGE[0]), _PRICE_RANGE[1])


def _reference_actions(
    policy: nn.Module, layers: dict[str, Layer], batches: list[Observations]
) -> Tensor:
    for name, layer in layers.items():
        if not layer.matrix.isfinite().all():
            raise EdgePulseError(
                f"the layer of {name!r} holds a NaN or an infinity; training has diverged"
            )
    actions = torch.cat([running.act(policy, batch).flatten() for batch in batches]).double()
    if not actions.isfinite().all():
        raise EdgePulseError(
            "the policy's own actions hold a NaN or an infinity; check its weights and normaliser"
        )
    return actions


def _weights_of(layers: dict[str, Layer], copies: Copies) -> dict[str, Tensor]:
    return {
        key: tensor
        for name, copy in copies.items()
        for key, tensor in layers[name].tensors_of(copy.values).items()
    }


def _state_with(policy: nn.Module, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Copy the policy's state, putting `weights` under every name that their parameters have."""
    replaced = {id(policy.get_parameter(name)): tensor for name, tensor in weights.items()}
    return {
        name: replaced.get(id(value), value).detach().clone()
        if isinstance(value, Tensor)
        else value
        for name, value in policy.state_dict(keep_vars=True).items()
    }
