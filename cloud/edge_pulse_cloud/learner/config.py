"""The settings of a training run. It imports no torch, so that `--help` can show the defaults."""

import math
from dataclasses import dataclass

from edge_pulse.errors import EdgePulseError

_MAX_LAYERS = 16
_MAX_WIDTH = 8192
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "envs": (1, 1024),
    "rollout_steps": (2, 2**20),
    "minibatch_size": (2, 2**20),
    "epochs": (1, 1000),
    "learning_rate": (0, 1),
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "clip_range": (0, 1),
    "entropy_weight": (0, 1),
    "value_weight": (0, 100),
    "max_grad_norm": (0, math.inf),
    "initial_log_std": (-10, 2),
}


@dataclass(frozen=True)
class PPOConfig:
    task: str
    seed: int = 0
    hidden_sizes: tuple[int, ...] = (256, 256)
    envs: int = 8
    rollout_steps: int = 2048  # Per update, over all environments.
    minibatch_size: int = 256
    epochs: int = 10
    learning_rate: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    entropy_weight: float = 0.0
    value_weight: float = 0.5
    max_grad_norm: float = 0.5
    initial_log_std: float = -1.0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise EdgePulseError(f"{name} is {value}; choose a value from {low} to {high}")
        widths = self.hidden_sizes
        if not 1 <= len(widths) <= _MAX_LAYERS or not all(1 <= w <= _MAX_WIDTH for w in widths):
            raise EdgePulseError(
                f"hidden_sizes is {list(widths)}; choose 1 to {_MAX_LAYERS} layers "
                f"of 1 to {_MAX_WIDTH} units"
            )
        if self.rollout_steps % self.envs:
            raise EdgePulseError(
                f"rollout_steps ({self.rollout_steps}) must be a multiple of envs ({self.envs}), "
                f"such as {math.ceil(self.rollout_steps / self.envs) * self.envs}"
            )
        if self.minibatch_size > self.rollout_steps:
            raise EdgePulseError(
                f"minibatch_size ({self.minibatch_size}) must be at most "
                f"rollout_steps ({self.rollout_steps})"
            )
