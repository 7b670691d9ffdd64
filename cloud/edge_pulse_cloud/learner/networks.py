"""The actor, which robots run, and the model around it, which only training needs."""

import itertools
import math
from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from edge_pulse.bundle import policy
from edge_pulse_cloud.learner.config import PPOConfig

_EPSILON = 1e-8
_NORMALIZED_LIMIT = 10.0


class Actor(nn.Module):
    """Maps raw observations to deterministic actions within the task's limits.

    Its `state_dict()` and `describe()` are all that a robot needs.
    """

    obs_mean: Tensor
    obs_var: Tensor
    action_low: Tensor
    action_high: Tensor

    def __init__(self, observation_size: int, actions: Box, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("obs_mean", torch.zeros(observation_size))
        self.register_buffer("obs_var", torch.ones(observation_size))
        # An open limit becomes the largest float, since a publisher refuses infinities.
        for name, limit in (("action_low", actions.low), ("action_high", actions.high)):
            self.register_buffer(name, torch.tensor(limit, dtype=torch.float32).nan_to_num())
        # The small gain makes the untrained robot almost still.
        self.layers = _mlp([observation_size, *hidden_sizes, actions.shape[0]], output_gain=0.01)

    def normalize(self, observations: Tensor) -> Tensor:
        scaled = (observations - self.obs_mean) / torch.sqrt(self.obs_var + _EPSILON)
        return scaled.clamp(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT)

    def forward(self, observations: Tensor) -> Tensor:
        means = self.layers(self.normalize(observations))
        return torch.clamp(means, self.action_low, self.action_high)

    def describe(self) -> policy.PolicyDescription:
        """`forward`, in the form that runs on a device without torch."""
        layers = (
            policy.Linear(f"layers.{name}.weight", f"layers.{name}.bias")
            if isinstance(layer, nn.Linear)
            else policy.Tanh()
            for name, layer in self.layers.named_children()
        )
        return policy.PolicyDescription(
            observation_size=len(self.obs_mean),
            action_size=len(self.action_low),
            steps=(
                policy.Normalize("obs_mean", "obs_var", _EPSILON),
                policy.Clip(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT),
                *layers,
                policy.Clip("action_low", "action_high"),
            ),
        )


class RunningMoments(nn.Module):
    """The mean and variance of every sample so far, in float64 so that long runs do not stall."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def add(self, samples: Tensor) -> None:
        var, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count += len(samples)
        share = len(samples) / self.count
        shift = mean - self.mean
        self.mean += share * shift
        self.var += share * (var - self.var + (1 - share) * shift**2)


class ActorCritic(nn.Module):
    """Everything that training learns: the actor, its exploration noise, the critic and scales."""

    def __init__(self, observation_size: int, actions: Box, config: PPOConfig) -> None:
        super().__init__()
        self.actor = Actor(observation_size, actions, config.hidden_sizes)
        self.log_std = nn.Parameter(torch.full(actions.shape, float(config.initial_log_std)))
        self.critic = _mlp([observation_size, *config.hidden_sizes, 1], output_gain=1.0)
        self.observation_moments = RunningMoments((observation_size,))
        self.return_moments = RunningMoments()

    def fit_scales(self, observations: Tensor, discounted_returns: Tensor) -> None:
        self.observation_moments.add(observations)
        self.actor.obs_mean.copy_(self.observation_moments.mean)
        self.actor.obs_var.copy_(self.observation_moments.var)
        self.return_moments.add(discounted_returns)

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        """Bring returns near unit size, so that one set of settings suits many tasks."""
        scaled = rewards / torch.sqrt(self.return_moments.var + _EPSILON).float()
        return scaled.clamp(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT)

    def log_probs(self, means: Tensor, actions: Tensor) -> Tensor:
        """The log-density of `actions` under the exploration noise around `means`."""
        z = (actions - means) * torch.exp(-self.log_std)
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def _mlp(sizes: Sequence[int], output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [_linear(inputs, outputs, math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, _linear(sizes[-2], sizes[-1], output_gain))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
