"""A plain torch training loop that keeps a robot's copy of its policy up to date.

    python examples/torch_loop.py trainer FLEET_DIR BROKER_URL
    python examples/torch_loop.py robot DEVICE_DIR BROKER_URL

Start the robot first, or keep `edge-pulse serve` running for it.
"""

import sys
import time

import torch
from torch import nn

from edge_pulse import EdgePulseError, Publisher, Subscriber, load_into

UPDATES = 20
CONTROL_PERIOD_S = 0.02


def make_policy() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 2))


def trainer(fleet: str, broker: str) -> nn.Module:
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    with Publisher(fleet, broker) as publisher:
        for update in range(1, UPDATES + 1):
            observations = torch.randn(256, 8)
            loss = (policy(observations) + observations[:, :2]).square().mean()  # your loss here
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            receipt = publisher.publish(policy.state_dict(), metadata={"update": update})
            print(f"version {receipt.version}: loss {loss:.3f}, {receipt.patch_bytes} bytes")
            time.sleep(0.05)  # stands for the next batch
    return policy


def robot(identity: str, broker: str) -> nn.Module:
    policy, update = make_policy().eval(), 0
    with Subscriber(identity, broker) as subscriber:
        while update < UPDATES:
            # Between two steps, so that every action comes from one whole version.
            if release := subscriber.take():
                try:
                    load_into(policy, release)
                    update = release.metadata["update"]
                    print(f"running version {release.version}")
                except EdgePulseError as error:  # another architecture; the policy is unchanged
                    subscriber.reject(release, str(error))
            if update:  # until then the weights are random, so the robot stands still
                with torch.no_grad():
                    policy(torch.randn(8))  # read your sensors, and drive your motors
            time.sleep(CONTROL_PERIOD_S)
    return policy


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("trainer", "robot"):
        sys.exit(__doc__)
    (trainer if sys.argv[1] == "trainer" else robot)(*sys.argv[2:])
