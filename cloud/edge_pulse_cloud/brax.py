"""A `policy_params_fn` for Brax's PPO that publishes the policy and its normaliser."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from edge_pulse.bundle.policy import First, PolicyDescription, Standardize, Step, Tanh
from edge_pulse.codec import to_array
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.trees import named_tensors
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.checkpoints.layers import (
    activation_steps,
    chained,
    linear_at,
    sizes_of,
    tensors_named_by,
    with_linear_weights,
)
from edge_pulse_cloud.training.adapter import Adapter, acts_alike

__all__ = ["PublishCallback"]

_HIDDEN = re.compile(r"(1\.params\.(?:MLP_0\.)?hidden_(\d+))\.weight")
_MEAN_LAYER = "1.params.Dense_0"  # of the distribution "normal"
_SPREADS = 1.0, 30.0  # only outliers show that observations are clipped
_ACTIVATIONS = "swish", "relu", "tanh", "elu", "selu", "leaky_relu", "sigmoid", "softplus", "mish"


class PublishCallback(Adapter):
    """Pass it to `ppo.train` as `policy_params_fn`, which is called `num_evals` times.

    Parameters do not say how they are used, so the activation, the observation's key and whether
    it is normalised are found by comparing actions with the trainer's.
    """

    _trainer = "Brax"

    def __call__(self, step: int, make_policy: Any, params: Any) -> None:
        self._schedule.open()
        if step:  # a robot is never sent the random first weights
            self._schedule.offer(partial(self._make, int(step), make_policy, params), int(step))

    def _make(self, step: int, make_policy: Any, params: Any) -> Checkpoint:
        weights = {n: to_array(n, leaf) for n, leaf in named_tensors(tuple(params[:2])).items()}
        turned, means = with_linear_weights(weights), params[0].mean
        for key in means if isinstance(means, Mapping) else [None]:
            policy = _Policy(make_policy, params, key)
            # Before the tanh, since saturated actions would fit any candidate.
            for network in _candidates(turned, "" if key is None else f".{key}"):
                if all(acts_alike(network, policy.outputs, spread) for spread in _SPREADS):
                    return self._release(_squashed(network), policy.actions, step)
        reason = "it is not an MLP without clipping, with one of: " + ", ".join(_ACTIVATIONS)
        return self._release(Actor(weights, None, reason), None, step)


class _Policy:
    """The trainer's, given rows as one key of its observations."""

    def __init__(self, make_policy: Any, params: Any, key: str | None) -> None:
        self._make_policy, self._params, self._key = make_policy, params, key

    def actions(self, rows: Array) -> Any:
        return self._run(rows, deterministic=True)[0]

    def outputs(self, rows: Array) -> Any:
        outputs = self._run(rows, deterministic=False)[1]["distribution_params"]
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def _run(self, rows: Array, deterministic: bool) -> Any:
        seen: Any = rows
        if self._key is not None:
            means = self._params[0].mean
            seen = {k: np.zeros((len(rows), *np.shape(means[k])), rows.dtype) for k in means}
            seen[self._key] = rows
        with jax.default_matmul_precision("highest"):  # as a robot computes
            return self._make_policy(self._params, deterministic)(seen, jax.random.key(0))


def _squashed(network: Actor) -> Actor:
    """The distribution "tanh_normal" gives means and then spreads."""
    if (plain := network.description) is None or f"{_MEAN_LAYER}.weight" in network.weights:
        return network
    size = plain.action_size // 2
    steps = *plain.steps, First(size), Tanh()
    return Actor(network.weights, PolicyDescription(plain.observation_size, size, steps))


def _candidates(weights: dict[str, Array], key: str) -> Iterator[Actor]:
    hidden = sorted((int(m[2]), m[1]) for name in weights if (m := _HIDDEN.fullmatch(name)))
    names = [name for _, name in hidden] + [_MEAN_LAYER] * (f"{_MEAN_LAYER}.weight" in weights)
    layers, mean = [linear_at(weights, name) for name in names], f"0.mean{key}"
    if not hidden or mean not in weights:
        return
    inputs, *_, outputs = sizes_of(weights, layers)
    if weights[mean].shape != (inputs,):
        return
    befores: list[list[Step]] = [[Standardize(mean, f"0.std{key}")], []]
    for activation, before in product(_ACTIVATIONS, befores):
        steps = (*before, *chained(layers, activation_steps(activation)))
        needed = {name: weights[name] for name in tensors_named_by(steps)}
        yield Actor(needed, PolicyDescription(inputs, outputs, steps))
