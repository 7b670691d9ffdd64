"""A device that follows a trainer's callback, and acts as the agent would."""

from contextlib import contextmanager

import numpy as np

from edge_pulse import Publisher, Subscriber, check_release
from edge_pulse_device.mlp import MlpPolicy


@contextmanager
def following(fleet, broker, device):
    """Yields a function that returns a callback's last release, as the device holds it."""
    with Publisher(fleet, broker.url), Subscriber(device, broker.url) as robot:
        yield lambda callback: robot.wait(callback.receipt.version - 1, timeout=60)


def actions_of(release, observations):
    policy = MlpPolicy(release)
    check_release(release, policy=policy)
    return np.array([policy(row) for row in np.asarray(observations)])


def rms(errors):
    return float(np.sqrt(np.mean(np.square(np.asarray(errors)))))
