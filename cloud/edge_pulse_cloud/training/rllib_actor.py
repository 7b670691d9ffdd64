"""Turns an RLlib algorithm's default module and connectors into policy steps."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.numpy import SMALL_NUMBER

from edge_pulse import EdgePulseError
from edge_pulse.bundle.policy import (
    Clip,
    First,
    PolicyDescription,
    Rescale,
    Standardize,
    Step,
    Tanh,
)
from edge_pulse.codec import to_array
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.trees import named_tensors
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.checkpoints.layers import (
    CannotRunError,
    activation_steps,
    cells_in,
    linear_at,
    tensors_named_by,
)

_MODULES = "DefaultPPOTorchRLModule", "DefaultAPPOTorchRLModule", "DefaultSACTorchRLModule"
_ENCODERS = "pi_encoder", "encoder.actor_encoder", "encoder.encoder"
_MLPS = "TorchMLPEncoder", "TorchMLPHead", "TorchFreeLogStdMLPHead"
_TO_MODULE = [
    "AddObservationsFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "BatchIndividualItems",
    "NumpyToTensor",
]
_TO_ENV = [
    "GetActions",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
    "RemoveSingleTsTimeRankFromBatch",
    "NormalizeAndClipActions",
    "ListifyDataForVectorEnv",
]

# One copy for each algorithm, since without a local runner it comes from another process.
_spare_modules: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def keep_updates_whole(algorithm: Any) -> None:
    """APPO and IMPALA update in a thread, so their weights could be read in mid-update."""
    if isinstance(algorithm.config, IMPALAConfig):
        algorithm.learner_group.foreach_learner(_take_turns)


def _take_turns(learner: Any) -> None:
    lock = RLock()

    def locked(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with lock:
            return method(*arguments, **options)

    learner.apply_gradients = partial(locked, learner.apply_gradients)
    learner.get_state = partial(locked, learner.get_state)


class Policy:
    """The learner's weights and the connectors as they are now. It outlives the algorithm."""

    def __init__(self, algorithm: Any) -> None:
        # Not a runner's weights: IMPALA and APPO leave those of the local runner untrained.
        group = algorithm.learner_group
        state = group.get_state(components="learner/rl_module", inference_only=True)["learner"]
        # An update is counted when it begins, and in their thread one may still be under way.
        unfinished = 1 if isinstance(algorithm.config, IMPALAConfig) else 0
        self.is_trained = state["weights_seq_no"] > unfinished
        self._state, self._reason = state["rl_module"], ""
        self._statistics: dict[str, Array] = {}
        try:
            if algorithm.config.is_multi_agent:
                raise CannotRunError("it is multi-agent")
            self._state = self._state[DEFAULT_MODULE_ID]
            self._copy_parts(algorithm)
        except CannotRunError as reason:
            self._reason = str(reason)

    def _copy_parts(self, algorithm: Any) -> None:
        if algorithm.env_runner_group is None:
            raise CannotRunError("it trains offline, without EnvRunners")
        if (runner := algorithm.env_runner) is None:
            to_module, to_env = algorithm.env_to_module_connector, algorithm.module_to_env_connector
        else:
            to_module, to_env = runner._env_to_module, runner._module_to_env
        connectors = list(to_module.connectors)
        self._spaces = to_module.input_observation_space, to_module.input_action_space
        _require_vector("observations", self._spaces[0])
        if connectors and type(connectors[0]) is MeanStdFilter:
            self._read_filter(connectors.pop(0))
        _require_vector("actions", self._spaces[1])
        _require_default(connectors, _TO_MODULE)
        _require_default(to_env.connectors, _TO_ENV)
        if algorithm not in _spare_modules:
            module = algorithm.get_module()
            is_default = _kind(module) in _MODULES
            _spare_modules[algorithm] = deepcopy(module).cpu() if is_default else _kind(module)
        self._module = _spare_modules[algorithm]
        if isinstance(self._module, str):
            raise CannotRunError(f"its module is {self._module}, not the default of PPO or SAC")
        self._to_module, self._to_env = deepcopy((to_module, to_env))
        if self._statistics:
            self._to_module.connectors[0]._update_stats = False

    def _read_filter(self, connector: Any) -> None:
        running = RunningStat.from_state(connector.get_state()[None]["running_stats"][0])
        if running.n < 2:
            raise CannotRunError(
                "the driver lacks its MeanStdFilter's statistics; leave merge_env_runner_states on"
            )
        mean = running.mean if connector.de_mean_to_zero else np.zeros(running.shape)
        std = running.std if connector.de_std_to_one else np.ones(running.shape) - SMALL_NUMBER
        self._statistics = {"obs_mean": mean.astype(np.float32), "obs_std": std.astype(np.float32)}

    def actor(self) -> Actor:
        named = named_tensors(self._state)
        weights = {name: to_array(name, named[name]) for name in named} | self._statistics
        if self._reason:
            return Actor(weights, None, self._reason)
        observations, actions = self._spaces
        # An open side becomes the largest float, since a release refuses infinities.
        limits = {"action_low": actions.low, "action_high": actions.high}
        known = weights | {name: np.nan_to_num(x.astype(np.float32)) for name, x in limits.items()}
        try:
            steps = tuple(self._steps(known))
        except CannotRunError as reason:
            return Actor(weights, None, str(reason))
        description = PolicyDescription(observations.shape[0], actions.shape[0], steps)
        return Actor({name: known[name] for name in tensors_named_by(steps)}, description)

    def _steps(self, weights: dict[str, Array]) -> Iterator[Step]:
        if self._statistics:
            yield Standardize("obs_mean", "obs_std", SMALL_NUMBER)
            if limit := self._to_module.connectors[0].clip_by_value:
                yield Clip(-float(limit), float(limit))
        parts = dict(self._module.named_modules())
        encoder = next((name for name in _ENCODERS if name in parts), "encoder")
        for name in encoder, "pi":
            yield from _network(name, parts, weights)
        actions = self._spaces[1]
        yield First(actions.shape[0])  # the means; the spreads follow them
        yield from _squashing(self._module.get_inference_action_dist_cls())
        limiter = self._to_env.connectors[_TO_ENV.index("NormalizeAndClipActions")]
        if limiter.normalize_actions:
            if actions.is_bounded():
                yield Rescale("action_low", "action_high")
        elif limiter.clip_actions:
            yield Clip("action_low", "action_high")

    def act(self, rows: Array) -> Array:
        """What an EnvRunner sends to its environment with `explore=False`."""
        self._module.set_state(self._state)
        rows, actions = rows.astype(self._spaces[0].dtype), []
        episode = SingleAgentEpisode(observations=[rows[0]])
        given = {"rl_module": self._module, "episodes": [episode], "explore": False}
        given["shared_data"] = {}
        for following in [*rows[1:], rows[0]]:
            with torch.no_grad():
                outputs = self._module.forward_inference(self._to_module(batch={}, **given))
            outputs = self._to_env(batch=outputs, **given)
            actions.append(outputs.get("actions_for_env", outputs["actions"])[0])
            memory = {"state_out": outputs["state_out"][0]} if "state_out" in outputs else {}
            episode.add_env_step(following, outputs["actions"][0], 0.0, extra_model_outputs=memory)
        return np.array(actions)

    def before_filter(self, rows: Array | None) -> Array:
        """The observations that the filter now turns into `rows`."""
        if rows is None:
            raise EdgePulseError("no EnvRunner gave observations; pass observations=")
        if not self._statistics:
            return rows
        scale = self._statistics["obs_std"] + SMALL_NUMBER
        return np.asarray(self._statistics["obs_mean"] + rows * scale)


def _kind(part: object) -> str:
    """Only RLlib's own classes have bare names, since a subclass may do anything."""
    kind = part if isinstance(part, type) else type(part)
    is_own = kind.__module__.startswith("ray.rllib.")
    return kind.__name__ if is_own else f"{kind.__module__}.{kind.__name__}"


def _require_vector(what: str, space: Any) -> None:
    if not isinstance(space, Box) or len(space.shape) != 1 or np.dtype(space.dtype).kind != "f":
        raise CannotRunError(f"its {what} are {space!s:.100}, not one vector of floats")


def _require_default(connectors: list[Any], default: list[str]) -> None:
    if (kinds := [_kind(connector) for connector in connectors]) != default:
        others = ", ".join(kind for kind in kinds if kind not in default)
        raise CannotRunError(f"policy.json has no step for its connectors ({others or 'changed'})")


def _network(name: str, parts: dict[str, Any], weights: dict[str, Array]) -> Iterator[Step]:
    kind = _kind(parts[name]) if name in parts else "missing"
    if kind == "TorchLSTMEncoder":
        if f"{name}.tokenizer" in parts:
            yield from _network(f"{name}.tokenizer", parts, weights)
        yield from cells_in(weights, f"{name}.lstm")
        return
    if kind not in _MLPS:
        raise CannotRunError(f"its {name} is {kind}, not an MLP or an LSTM")
    for place, layer in enumerate(parts[name].net.mlp):
        if type(layer) is torch.nn.Linear:
            yield linear_at(weights, f"{name}.net.mlp.{place}")
        elif _is_default_activation(layer):
            yield from activation_steps(type(layer).__name__)
        else:
            raise CannotRunError(f"policy.json has no step like its {layer!r:.100}")


def _is_default_activation(layer: Any) -> bool:
    kind = type(layer)
    return kind.__module__ == torch.nn.ReLU.__module__ and repr(layer) == repr(kind())


def _squashing(distribution: Any) -> Iterator[Step]:
    if _kind(distribution) not in ("TorchDiagGaussian", "TorchSquashedGaussian"):
        raise CannotRunError(f"its action distribution is {_kind(distribution)}, not a Gaussian")
    # Tried, since Ray 2.61 leaves the tanh out when SAC does not explore, and that may change.
    if distribution.from_logits(torch.ones(1, 2)).to_deterministic().sample() != 1:
        yield Tanh()
