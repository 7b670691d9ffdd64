"""Keeps the published copy of a policy within an action error, for few bytes.

One number, the price of a move in squared action error, sets every layer's stride and which moves
are made. It is steered between releases towards the stated error, and cut within a release for
as long as the measured error is too high.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edge_pulse.budget import running
from edge_pulse.budget.costs import POOR_SAVING, Cost, cost_of
from edge_pulse.budget.curvature import Curvature
from edge_pulse.budget.grid import GridCopy
from edge_pulse.budget.layers import Layer, find_layers
from edge_pulse.budget.samples import Samples
from edge_pulse.budget.trial import Trial
from edge_pulse.bundle.precision import checked_patterns
from edge_pulse.bundle.release import ACTION_ERROR
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse.limits import require_positive

STATE_FORMAT = 2
_AIM = 0.89  # of max_error; the robot meets states a little further from the fit than ours
_DOUBT = 0.6  # over the root of the number of measured actions, is taken off the aim
_MOST_ERROR = 1.3  # of max_error, in one release; the promise is 2, on states that we lack
_MOST_CREDIT = 2.0  # of max_error; how much of earlier releases' margin may be spent later
_FIRST_PRICE = 40.0  # times max_error squared, over the number of weights
_PRICE_RANGE = (1e-6, 1e3)  # of the first price
_FOLLOWING_ATTEMPTS = 4
_ROUNDING_ATTEMPTS = 4
_POOR_RELEASES = 5  # in a row, before a warning

Copies = dict[str, GridCopy]


class ActionBudget:
    """Call it with a policy and sample observations to get the weights to publish.

    `max_error` is the RMS difference between the copy's actions and the policy's, in the units of
    its output. It bounds the mean over releases, and no release exceeds twice it. Both are measured
    on sampled states, and guarantee nothing for others. The policy itself is never changed.
    `keep_exact` takes the names, or shell patterns, of tensors never to round.
    """

    def __init__(self, max_error: float, *, keep_exact: Iterable[str] = ()) -> None:
        require_positive(max_error=max_error)
        self.max_error = float(max_error)
        self.error: float | None = None  # as measured for the last release
        self.costs: list[Cost] = []  # of the last release, costliest first
        self._keep_exact = checked_patterns("keep_exact", keep_exact)
        self._copies: Copies = {}
        self._curvatures: dict[str, Curvature] = {}
        self._fingerprints: dict[str, str] = {}
        self._price_factor = 1.0
        self._credit = 0.0
        self._poor_releases = 0
        self._warned: set[str] = set()

    def __call__(
        self,
        policy: nn.Module,
        observations: Any,
        *,
        act: Callable[..., Any] | None = None,
        recurrent: bool = False,
    ) -> dict[str, Any]:
        """Return a rounded copy of `policy.state_dict()`.

        `observations` is a tensor, a dict of them, or a tuple of several arguments, with at least
        64 rows. `act` is called in place of the policy. With `recurrent`, the rows are sequences,
        and each call gets one step and the state that the call before it returned.
        """
        if not isinstance(policy, nn.Module):
            raise EdgePulseError(
                f"expected a torch module, not {type(policy).__name__}; pass the policy itself"
            )
        with torch.inference_mode(False), torch.no_grad(), running.deployed(policy):
            like = next((p for p in policy.parameters() if p.is_floating_point()), torch.empty(0))
            samples = Samples(observations, like, recurrent)
            layers = find_layers(policy, self._keep_exact)
            active = {name: layer for name, layer in layers.items() if self._is_active(name, layer)}
            trial = Trial(running.Runner(policy, act, recurrent), samples, active, self._curvatures)
            self._fit(layers, trial)
            self._warn(layers, trial)
            weights = _state_with(policy, trial.tensors_of(self._copies))
        setattr(weights, ACTION_ERROR, self.error)  # for the Publisher to record
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to save beside a checkpoint."""
        copies = {name: copy.to("cpu") for name, copy in self._copies.items()}
        return {
            "format": STATE_FORMAT,
            "values": {name: copy.values.clone() for name, copy in copies.items()},
            "steps": {name: copy.step for name, copy in copies.items()},
            "levels": {name: [x.clone() for x in copy.levels] for name, copy in copies.items()},
            "curvatures": {
                name: [each.rows.cpu().clone(), each.columns.cpu().clone()]
                for name, each in self._curvatures.items()
            },
            "fingerprints": dict(self._fingerprints),
            "price_factor": self._price_factor,
            "credit": self._credit,
            "error": self.error,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, so that the next release is again a small patch."""
        try:
            if state["format"] not in range(1, STATE_FORMAT + 1):
                raise EdgePulseError(
                    f"the budget's state has format {state['format']}; upgrade edge-pulse"
                )
            copies = {name: _saved_copy(state, name) for name in state["steps"]}
            curvatures = {name: Curvature(*x) for name, x in state.get("curvatures", {}).items()}
            fingerprints, error = dict(state["fingerprints"]), state["error"]
            factor, credit = float(state["price_factor"]), float(state["credit"])
            sizes = *(c.step for c in copies.values()), *(c.mean for c in curvatures.values())
            if not all(0 < x < math.inf for x in (factor, *sizes)):
                raise ValueError("a step, a curvature or the price is out of range")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as problem:
            raise EdgePulseError(
                f"this is no state of an ActionBudget ({problem!r}); pass what state_dict returned"
            ) from problem
        self._copies, self._fingerprints, self.error = copies, fingerprints, error
        self._curvatures, self._price_factor, self._credit = curvatures, factor, credit

    def _is_active(self, name: str, layer: Layer) -> bool:
        """What has been frozen from the start goes exactly, once, and adds no error."""
        has_changed = self._fingerprints.get(name, layer.fingerprint) != layer.fingerprint
        if layer.is_kept_exact or not (name in self._copies or layer.is_trainable or has_changed):
            return False
        extremes = [float(x) for t in layer.tensors.values() for x in torch.aminmax(t.detach())]
        is_finite = all(map(math.isfinite, extremes))
        # A mask, a bound or a statistic may be so on purpose.
        if not is_finite and not layer.is_buffer and layer.first.ndim > 1:
            raise EdgePulseError(
                f"the layer of {name!r} holds a NaN or an infinity; training has diverged"
            )
        return is_finite

    def _fit(self, layers: dict[str, Layer], trial: Trial) -> None:
        aim = (_AIM - _DOUBT / math.sqrt(len(trial.reference))) * self.max_error
        allowed = self.max_error * min(1 + self._credit, _MOST_ERROR)
        weights = sum(layers[name].size for name in trial.curvatures)
        unit_price = _FIRST_PRICE * self.max_error**2 / max(weights, 1)
        changed = {
            n for n, layer in layers.items() if self._fingerprints.get(n) != layer.fingerprint
        }
        before = {
            name: copy.to(layers[name].first.device)
            for name in trial.rounded
            if (copy := self._copies.get(name)) and copy.values.shape == layers[name].shape
        }
        copies, factor = dict(before), self._price_factor
        for attempt in range(_FOLLOWING_ATTEMPTS + _ROUNDING_ATTEMPTS):
            may_follow = bool(before) and attempt < _FOLLOWING_ATTEMPTS
            # A layer that has stopped training is left alone for as long as the others will do.
            names = [n for n in trial.rounded if n in changed or attempt >= _FOLLOWING_ATTEMPTS - 1]
            error = trial.follow(copies, names, factor * unit_price, not may_follow, aim, allowed)
            if error <= allowed:
                break
            factor *= (
                min(max((aim / error) ** 2, 1 / 16), 1 / 2) if math.isfinite(error) else 1 / 16
            )
        else:
            copies, error = {}, 0.0

        if changed.intersection(trial.curvatures):
            is_settled = bool(before) and attempt == 0
            self._steer(factor, error / aim, is_settled, copies)
        costs = [
            cost_of(name, layer, before.get(name), copies.get(name))
            for name, layer in layers.items()
            if name in changed or before.get(name) is not copies.get(name)
        ]
        self.costs = sorted((cost for cost in costs if cost.bytes), key=lambda cost: -cost.bytes)
        self._credit = min(self._credit + 1 - error / self.max_error, _MOST_CREDIT)
        self._copies, self._curvatures, self.error = copies, trial.curvatures, error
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

    def _warn(self, layers: dict[str, Layer], trial: Trial) -> None:
        warnings = {}
        if trial.gradient_problem:
            warnings["budget_no_gradient"] = (
                f"the action budget lacks the policy's gradient ({trial.gradient_problem}), so "
                "patches will be several times larger; pass a differentiable function as `act`"
            )
        if not self._copies and (trial.rounded or trial.is_blind or not layers):
            warnings["budget_exact"] = (
                "the action budget rounded nothing, so this release is exact; if that goes on, "
                "max_error is too small, the policy draws noise outside torch, or the actions do "
                "not depend on its trained tensors"
            )
        whole = sum(t.nbytes for layer in layers.values() for t in layer.tensors.values())
        is_poor = POOR_SAVING * sum(cost.bytes for cost in self.costs) > whole
        self._poor_releases = self._poor_releases + 1 if is_poor else 0
        if self._poor_releases >= _POOR_RELEASES:
            costliest = (f"{c.name} (about {c.bytes:,} bytes: {c.reason})" for c in self.costs[:3])
            warnings["budget_costs"] = (
                f"the action budget saves less than {POOR_SAVING}x; the costliest tensors are "
                f"{', '.join(costliest)}"
            )
        for event in warnings.keys() - self._warned:
            self._warned.add(event)
            emit(event, warnings[event], logging.WARNING)


def _saved_copy(state: Mapping[str, Any], name: str) -> GridCopy:
    step = float(state["steps"][name])
    if state["format"] == 1:
        return GridCopy(state["indices"][name].float() * step + 0.0, step)
    copy = GridCopy(state["values"][name].float(), step, tuple(state["levels"][name]))
    if copy.levels and [x.shape for x in copy.levels] != [(n,) for n in copy.values.shape]:
        raise ValueError(f"the levels of {name!r} do not fit it")
    return copy


def _state_with(policy: nn.Module, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Copy the policy's state, putting `weights` under every name that their tensors have.

    It is an OrderedDict since that takes an attribute, and torch still loads it as weights only.
    """
    own = {**dict(policy.named_parameters()), **dict(policy.named_buffers())}
    rounded = {id(own[name]): tensor for name, tensor in weights.items()}
    state = OrderedDict(policy.state_dict(keep_vars=True))
    for name, value in state.items():
        if isinstance(value, Tensor):
            tensor = rounded.get(id(value), value)
            state[name] = tensor if name in weights else tensor.detach().clone()
    return state
