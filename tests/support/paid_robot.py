"""A robot that is paid its own action, and ends episodes only while the file `work` exists."""

from pathlib import Path

import numpy as np

from edge_pulse.bundle.policy import POLICY_FILE, Linear, PolicyDescription
from edge_pulse_device import Outcome


def publish_policy(publisher, pay, **options):
    weights = {"gain": np.zeros((1, 1), np.float32), "bias": np.float32([pay])}
    files = {POLICY_FILE: PolicyDescription(1, 1, (Linear("gain", "bias"),)).to_json()}
    return publisher.publish(weights, files=files, **options)


class PaidRobot:
    observation_size, action_size, control_period_s = 1, 1, 0.05

    def reset(self, seed):
        pass

    def observe(self):
        return np.zeros(1)

    def step(self, action):
        return Outcome(float(action[0]), done=True) if Path("work").exists() else Outcome()

    def hold(self):
        pass

    close = hold
