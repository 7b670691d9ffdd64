"""Runs a program of the guide, and prints as JSON what LeRobot's learner or actor does in it."""

import json
import multiprocessing
import os
import runpy
import sys
import time

import gymnasium
import numpy as np
import torch
from lerobot.rl import learner

STEPS = 8


def say(event, **fields):
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


class Reach(gymnasium.Env):
    """Move a point to the origin. The observation's last number tells which actor this is."""

    metadata = {"render_modes": ["human"], "render_fps": 50}  # noqa: RUF012
    observation_space = gymnasium.spaces.Dict({"agent_pos": gymnasium.spaces.Box(-2, 2, (4,))})
    action_space = gymnasium.spaces.Box(-1, 2, (3,))

    def __init__(self, **_):
        self._random = np.random.default_rng(int(os.environ["ACTOR"]))

    def reset(self, **_):
        self._point, self._steps = self._random.uniform(-1, 1, 2), 0
        return self._observe(), {}

    def step(self, action):
        say("acted", state=self._state.tolist(), action=action.tolist(), seed=self._seed)
        self._point, self._steps = self._point + 0.1 * action[:2], self._steps + 1
        reward = -float(np.linalg.norm(self._point))
        return self._observe(), reward, False, self._steps == STEPS, {}

    def _observe(self):
        self._seed = int(self._random.integers(2**31))
        torch.manual_seed(self._seed)  # so that the policy's next sample can be repeated
        self._state = np.float32([*self._point, self._steps / STEPS, int(os.environ["ACTOR"])])
        return {"agent_pos": self._state}


class WatchedTrainer(learner.RLTrainer):
    def training_step(self):
        stats, buffer = super().training_step(), self.data_mixer.online_buffer
        actors = buffer.states["observation.state"][: len(buffer), -1].unique().tolist()
        say("trained", step=self.algorithm.optimization_step, actors=actors)
        trained[:] = [self.algorithm.policy]
        return stats


def process_transitions(process=learner.process_transitions, **options):
    time.sleep(0.02)  # or the learner's loop takes a core, even while it has nothing to do
    process(**options)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["edge_pulse_cloud.lerobot"])  # one import, not three
    learner.process_transitions = process_transitions
    trained, learner.RLTrainer = [], WatchedTrainer
    gymnasium.register("gym_hil/Reach-v0", Reach, disable_env_checker=True)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
    for policy in trained:
        policy.save_pretrained("final")
        os._exit(0)  # Python may abort if it ends while LeRobot's prefetching thread is in torch
