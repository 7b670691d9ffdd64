"""Turns the name of a Gymnasium task into environments that the learner can train on."""

import difflib
import importlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from edge_pulse.errors import EdgePulseError


def resolve_task(name: str) -> str:
    """The registered spelling of `name`, whatever its letter case; without a version, the newest.

    As in Gymnasium, `module:Task-v0` first imports the module that registers the task.
    """
    module, colon, task = name.strip().rpartition(":")
    if colon:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise EdgePulseError(
                f"cannot import {module!r} for task {task!r}: {error}; "
                "install it, or put its folder on PYTHONPATH"
            ) from error
    newest = _newest_versions()
    known = {registered.lower(): registered for registered in gymnasium.registry} | newest
    found = task if task in gymnasium.registry else known.get(task.lower())
    if found:
        return f"{module}{colon}{found}"
    near = difflib.get_close_matches(task.lower().rsplit("-v", 1)[0], newest, n=3)
    if near:
        hint = f"did you mean {' or '.join(newest[match] for match in near)}?"
    else:
        hint = "choose a Gymnasium task such as HalfCheetah-v5, Hopper-v5 or Walker2d-v5"
    raise EdgePulseError(f"unknown task {task!r}; {hint}")


def make_envs(task: str, count: int) -> SyncVectorEnv:
    """`count` copies of the task, each of which resets within the step that ends its episode.

    Gymnasium's default mode resets one step later and ignores that step's action, which would put
    a transition that never happened into every episode.
    """
    return SyncVectorEnv([lambda: _make_env(task)] * count, autoreset_mode=AutoresetMode.SAME_STEP)


def _make_env(task: str) -> gymnasium.Env[Any, Any]:
    try:
        env = gymnasium.make(task)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise EdgePulseError(f"cannot start task {task}: {error}") from error
    for role, space in (("observations", env.observation_space), ("actions", env.action_space)):
        if not (
            isinstance(space, Box)
            and len(space.shape) == 1
            and np.issubdtype(space.dtype, np.floating)
        ):
            env.close()
            raise EdgePulseError(
                f"the {role} of {task} are {space}, and this learner needs a vector of floats; "
                "choose a task such as HalfCheetah-v5"
            )
    return env


def _newest_versions() -> dict[str, str]:
    """Each task's newest id, by its lower-case name without a version."""
    newest = {}
    for namespace, name in {parse_env_id(task)[:2] for task in gymnasium.registry}:
        version = find_highest_version(namespace, name)
        newest[get_env_id(namespace, name, None).lower()] = get_env_id(namespace, name, version)
    return newest
