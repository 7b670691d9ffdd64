"""Gymnasium tasks whose right answers are known. Importing this module registers them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Counter(gymnasium.Env):
    """Observes how many steps the episode has had, and pays `reward` for each."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(np.float32([-0.1, 0.0]), np.float32([0.2, np.inf]))

    def __init__(self, terminate_at=None, reward=1.0):
        self.terminate_at = terminate_at
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.array([0.0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return (
            np.array([float(self.count)]),
            self.reward,
            self.count == self.terminate_at,
            False,
            {},
        )


class Target(gymnasium.Env):
    """The best action is the observation's offset from 1,000, in hundreds: it needs normalising."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.best = self.np_random.uniform(-0.8, 0.8)
        return np.array([1000 + 100 * self.best]), {}

    def step(self, action):
        return np.array([1000.0]), -abs(float(action[0]) - self.best), True, False, {}


gymnasium.register("Truncating-v0", Counter, max_episode_steps=3)
gymnasium.register("Terminating-v0", Counter, kwargs={"terminate_at": 3})
gymnasium.register("Broken-v0", Counter, kwargs={"reward": np.nan}, disable_env_checker=True)
gymnasium.register("Target-v0", Target)
