"""Lays robots' segments end to end, as one batch of one environment."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edge_pulse.bundle.experience import Segment
from edge_pulse_cloud.learner.batch import Batch


def join_segments(segments: Sequence[Segment], gamma: float, device: torch.device) -> Batch:
    """Each segment ends in a mark, so no advantage flows from one into another."""

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(segment, name) for segment in segments])

    def tensor(array: np.ndarray) -> Tensor:
        # A copy, so that its alignment, which can change rounding, is torch's own.
        return torch.tensor(array, device=device).unsqueeze(1)

    observations, rewards = joined("observations"), joined("rewards")
    terminated, truncated = joined("terminated"), joined("truncated")
    ends = terminated | truncated
    next_observations = np.roll(observations, -1, axis=0)
    next_observations[ends] = joined("final_observations")
    discounted_returns, carried = np.empty_like(rewards), 0.0
    for t, (reward, is_end) in enumerate(zip(rewards.tolist(), ends.tolist(), strict=True)):
        discounted_returns[t] = carried = gamma * carried + reward
        if is_end:
            carried = 0.0
    return Batch(
        observations=tensor(observations),
        actions=tensor(joined("actions")),
        log_probs=tensor(joined("log_probs")),
        rewards=tensor(rewards),
        next_observations=tensor(next_observations),
        terminated=tensor(terminated),
        truncated=tensor(truncated),
        discounted_returns=tensor(discounted_returns),
        episode_returns=tuple(joined("episode_returns").tolist()),
        is_off_policy=True,
    )
