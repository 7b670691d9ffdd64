"""Turns a Stable-Baselines3 policy, saved or live, into weights and steps."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edge_pulse.bundle.policy import Clip, Linear, Normalize, PolicyDescription, Rescale, Step, Tanh
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.checkpoints.layers import (
    CannotRunError,
    activation_steps,
    cells_in,
    chained,
    linear_at,
    linears_in,
    sizes_of,
    tensors_named_by,
)

_RECURRENT = "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy"
_ON_POLICY = ("stable_baselines3.common.policies.ActorCriticPolicy", _RECURRENT)
_SAC = "stable_baselines3.sac.policies.SACPolicy"
_TD3 = "stable_baselines3.td3.policies.TD3Policy"  # DDPG's too
FLATTEN = "stable_baselines3.common.torch_layers.FlattenExtractor"
_TORCH_MODULE = re.compile(r"^torch\.nn\.modules\.\w+\.")
_TRAINING_ONLY = re.compile(
    r"((lstm_)?critic|\w+_target|value_net|mlp_extractor\.value_net|vf_features_extractor)\."
)
_NOISE = re.compile(r"(actor\.)?(log_std|sde_features_extractor)\b")


@dataclass(frozen=True)
class Normaliser:
    """VecNormalize's `obs_rms`, `epsilon` and `clip_obs`. Dict observations give mappings."""

    mean: Array | Mapping[str, Array]
    var: Array | Mapping[str, Array]
    epsilon: float = 1e-8
    clip: float = 10.0


@dataclass(frozen=True)
class Sb3Policy:
    """What a policy's state_dict does not say. A class is given as `module.Name`."""

    policy_class: str
    observation_shape: tuple[int, ...] | None  # None unless the space is a Box
    action_limits: tuple[Array, Array] | None  # low and high; None unless the space is a Box
    activation: str | None = None  # a class or a name such as "relu"; None is SB3's default
    extractor: str = FLATTEN
    squash_output: bool = False  # for PPO and A2C; the others always squash
    clip_mean: float = 2.0  # for SAC with gSDE
    observation_keys: tuple[str, ...] = ()  # if the environment's observations are a Dict

    @property
    def has_goal(self) -> bool:
        return "desired_goal" in self.observation_keys

    @property
    def activation_name(self) -> str:
        name = self.activation or ("tanh" if "ActorCritic" in self.policy_class else "relu")
        return _TORCH_MODULE.sub("", name)


def actor_of(
    state_dict: Mapping[str, Array], policy: Sb3Policy, normaliser: Normaliser | None = None
) -> Actor:
    """The actor that gives `predict(deterministic=True)`'s actions from raw observations."""
    weights = {name: state_dict[name] for name in state_dict if not _TRAINING_ONLY.match(name)}
    if normaliser:
        weights |= _statistics("obs_mean", normaliser.mean) | _statistics("obs_var", normaliser.var)
    if policy.action_limits:
        low, high = (np.ravel(limit).astype(np.float32) for limit in policy.action_limits)
        if np.isfinite(low).any() or np.isfinite(high).any():
            # An open side becomes the largest float, since a release refuses infinities.
            weights |= {"action_low": np.nan_to_num(low), "action_high": np.nan_to_num(high)}
    try:
        description = _describe(weights, policy, normaliser)
    except CannotRunError as reason:
        return Actor(weights, None, str(reason))
    return Actor({name: weights[name] for name in tensors_named_by(description.steps)}, description)


def _statistics(name: str, values: Array | Mapping[str, Array]) -> dict[str, Array]:
    if isinstance(values, Mapping):
        return {f"{name}.{key}": np.asarray(value) for key, value in values.items()}
    return {name: np.ravel(values)}


def _describe(
    weights: Mapping[str, Array], policy: Sb3Policy, normaliser: Normaliser | None
) -> PolicyDescription:
    # SB3 1.0 joins the observation and the goal into a Box, but normalises them as a Dict.
    is_normalised_by_key = normaliser is not None and isinstance(normaliser.mean, Mapping)
    if policy.observation_keys and (policy.observation_shape is None or is_normalised_by_key):
        start = "it is goal-conditioned, as for HER: " if policy.has_goal else ""
        keys = ", ".join(policy.observation_keys)
        raise CannotRunError(f"{start}its observations are a Dict ({keys:.200}), not one vector")
    if policy.observation_shape is None:
        raise CannotRunError("its observations are a Dict or discrete, not one vector")
    if policy.action_limits is None:
        raise CannotRunError("its actions are discrete")
    if "Cnn" in policy.policy_class:
        raise CannotRunError("it takes images")
    if len(policy.observation_shape) > 2:
        raise CannotRunError("its observations have more than two axes, as images do")
    if policy.policy_class not in (*_ON_POLICY, _SAC, _TD3):
        raise CannotRunError(
            f"its class is {policy.policy_class}, not the MlpPolicy or MlpLstmPolicy of SB3"
        )
    if policy.extractor != FLATTEN:
        raise CannotRunError(f"it has a custom features extractor, {policy.extractor}")

    layers = _layers(weights, policy.policy_class)
    cells = cells_in(weights, "lstm_actor")
    sizes = sizes_of(weights, [*cells, *layers])
    inputs, actions = math.prod(policy.observation_shape), np.size(policy.action_limits[0])
    if (sizes[0], sizes[-1]) != (inputs, actions):
        raise CannotRunError(
            f"its layers turn {sizes[0]} values into {sizes[-1]}, "
            f"and its spaces have {inputs} and {actions}"
        )
    steps = [
        *(_normalising(weights, normaliser, inputs) if normaliser else ()),
        *cells,
        *chained(layers, activation_steps(policy.activation_name)),
        *_limiting(weights, policy),
    ]
    used = tensors_named_by(steps)
    for name in weights:
        if name not in used and not _NOISE.match(name):
            raise CannotRunError(f"{name!r} is no part of a plain MLP or LSTM")
    return PolicyDescription(inputs, actions, tuple(steps))


def _layers(weights: Mapping[str, Array], policy_class: str) -> list[Linear]:
    if policy_class in _ON_POLICY:
        return [
            *linears_in(weights, "mlp_extractor.shared_net"),  # until SB3 1.7
            *linears_in(weights, "mlp_extractor.policy_net"),
            linear_at(weights, "action_net"),
        ]
    last = linears_in(weights, "actor.mu") or [linear_at(weights, "actor.mu")]
    return [*linears_in(weights, "actor.latent_pi"), *last]


def _normalising(weights: Mapping[str, Array], normaliser: Normaliser, inputs: int) -> list[Step]:
    size = weights["obs_mean"].size if "obs_mean" in weights else 0
    if size != inputs:
        cause = "it belongs to another model; name the right one with --normalizer"
        if size and inputs % size == 0:
            cause = (
                f"if VecFrameStack stacks {inputs // size} normalised frames, pass --normalizer "
                f"none, and normalise and stack them on the robot; otherwise {cause}"
            )
        raise EdgePulseError(
            f"the normaliser is for {size or 'a Dict of'} observations and the policy takes "
            f"{inputs}; {cause}"
        )
    normalize, clip = Normalize("obs_mean", "obs_var", float(normaliser.epsilon)), normaliser.clip
    return [normalize, Clip(-float(clip), float(clip))] if math.isfinite(clip) else [normalize]


def _limiting(weights: Mapping[str, Array], policy: Sb3Policy) -> list[Step]:
    if policy.policy_class in _ON_POLICY and not policy.squash_output:
        return [Clip("action_low", "action_high")] if "action_low" in weights else []
    if "action_low" not in weights:
        raise CannotRunError("it squashes its actions into limits that are not finite")
    squash: list[Step] = [Tanh(), Rescale("action_low", "action_high")]
    # With gSDE, SAC's last layer sits in a Sequential with a Hardtanh.
    if policy.policy_class == _SAC and "actor.mu.0.weight" in weights:
        limit = float(policy.clip_mean)
        return [Clip(-limit, limit), *squash] if math.isfinite(limit) else squash
    return squash
