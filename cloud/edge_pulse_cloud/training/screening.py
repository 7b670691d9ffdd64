"""Finds what is wrong with a segment before it can reach the weights or the normalisers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_pulse.bundle.experience import Segment
from edge_pulse.bundle.exploration import Exploration
from edge_pulse.errors import MessageError
from edge_pulse_cloud.learner.learner import Learner

MAX_MAGNITUDE = 1e9
_REWARD_LEEWAY = 10  # a rare bonus or penalty is often far larger than the usual reward
_MOST_NOISE_STDS = 10.0


class Scales(NamedTuple):
    observation_mean: np.ndarray
    observation_std: np.ndarray
    reward_scale: float


def check_segment(segment: Segment, asked: Exploration, observation_size: int) -> None:
    """Raise MessageError unless a robot could have made it from the release that `asked`."""
    sizes = segment.observations.shape[1], segment.actions.shape[1]
    if sizes != (observation_size, len(asked.std)):
        raise MessageError(
            f"it has {sizes[0]} observations and {sizes[1]} actions a step, and the task has "
            f"{observation_size} and {len(asked.std)}"
        )
    if len(segment) > asked.segment_steps or (
        asked.lockstep and len(segment) < asked.segment_steps
    ):
        raise MessageError(f"it has {len(segment)} steps, and {asked.segment_steps} were asked for")
    for name in ("observations", "final_observations", "actions", "rewards", "episode_returns"):
        most = MAX_MAGNITUDE**2 if name == "episode_returns" else MAX_MAGNITUDE
        if not (np.abs(getattr(segment, name)) <= most).all():  # a NaN fails too
            raise MessageError(
                f"one of its {name.replace('_', ' ')} is not finite, or beyond {most:g}"
            )
    peak, spread = asked.peak_log_prob, len(asked.std) * _MOST_NOISE_STDS**2 / 2
    slack = 1e-3 * (1 + abs(peak))
    if not ((segment.log_probs <= peak + slack) & (segment.log_probs >= peak - spread)).all():
        raise MessageError("its log-probabilities cannot come from the noise that was asked for")


def usual_scales(learner: Learner, segments: Sequence[Segment]) -> Scales:
    """The normalisers' scales. Before they have any, the medians over `segments`."""
    if learner.step:
        mean, var = (t.cpu().numpy() for t in (learner.actor.obs_mean, learner.actor.obs_var))
        return Scales(mean, np.sqrt(var), learner.return_std)
    return Scales(
        np.median([segment.observations.mean(0) for segment in segments], axis=0),
        np.median([segment.observations.std(0) for segment in segments], axis=0),
        float(np.median([np.abs(segment.rewards).mean() for segment in segments])),
    )


def check_outliers(segment: Segment, usual: Scales, limit: float) -> None:
    """A scale counts as at least 1, since a sensor that has been constant may yet move."""
    remedy = "if that is real, raise --outlier-limit"
    for rows in (segment.observations, segment.final_observations):
        distances = np.abs(rows - usual.observation_mean) / np.maximum(usual.observation_std, 1)
        row, column = np.unravel_index(distances.argmax(), distances.shape)
        if distances[row, column] > limit:
            raise MessageError(
                f"observation {column} is {rows[row, column]:.3g}, where about "
                f"{usual.observation_mean[column]:.3g} is usual; {remedy}"
            )
    largest = np.abs(segment.rewards).max()
    if largest > _REWARD_LEEWAY * limit * max(usual.reward_scale, 1):
        raise MessageError(f"a reward has a size of {largest:.3g}, far beyond the usual; {remedy}")
