"""Recent observations of RLlib's EnvRunners, for the action budget."""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from edge_pulse.codec.dtypes import Array

_MOST_ROWS = 4096  # of all runners together
_MOST_VALUES = 2**22
_WAIT_S = 60.0
_KEPT = "_edge_pulse_observations"


def keep(runner: Any, episodes: Any) -> None:
    """On a runner. Episodes hold observations as its connectors left them."""
    space = getattr(runner.module, "observation_space", None)
    if runner.config.is_multi_agent or not isinstance(space, Box) or len(space.shape) != 1:
        return
    runs = [getattr(runner, _KEPT, np.empty((0, *space.shape), np.float32))]
    for episode in episodes:
        # With connectors of the user's own, episodes may hold anything. An error kills a runner.
        with suppress(TypeError, ValueError):
            rows = np.asarray(episode.get_observations(slice(0, len(episode))), np.float32)
            if rows.shape[1:] == space.shape:
                runs.append(rows)
    most = min(_MOST_ROWS, _MOST_VALUES // space.shape[0]) // max(runner.config.num_env_runners, 1)
    setattr(runner, _KEPT, np.concatenate(runs)[-max(most, 1) :].copy())


def gather(group: Any) -> Array | None:
    if group is None:
        return None
    kept = group.foreach_env_runner(_kept, timeout_seconds=_WAIT_S)
    runs = [rows for rows in kept if rows is not None]
    return np.concatenate(runs) if runs else None


def _kept(runner: Any) -> Array | None:
    return getattr(runner, _KEPT, None)
