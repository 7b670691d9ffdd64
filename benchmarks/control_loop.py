"""Tick lateness of the agent's 50 Hz loop while it receives and swaps a 100 MB release.

    python -m benchmarks.control_loop [--hidden 1024]

The agent runs in a process of its own, set up as `edge-pulse agent` does it, on a robot that only
notes its actions. At the same time a second agent runs the same policy and receives nothing, which
shows what the machine's load alone costs.
"""

import argparse
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import rig
from benchmarks.large_release import peak_bytes
from benchmarks.rig import require
from edge_pulse import Publisher, Subscriber
from edge_pulse.bundle.gates import Gates
from edge_pulse.bundle.policy import POLICY_FILE, Linear, PolicyDescription, Tanh
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse_device import Outcome
from edge_pulse_device.agent import run_agent
from edge_pulse_device.command import favour_control_loop
from edge_pulse_device.control_loop import LoopSettings
from edge_pulse_device.driver import Driver
from edge_pulse_device.event_log import event_log
from edge_pulse_device.guarded_robot import GuardedRobot
from edge_pulse_device.probation import PROBATION_S
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import Child
from edge_pulse_sims.sites import new_site

RELEASE_BYTES = 100_000_000
INPUTS, OUTPUTS = 17, 6
OBSERVATION = np.linspace(-1, 1, INPUTS, dtype=np.float32)
STEPS = Linear("first"), Tanh(), Linear("second"), Tanh(), Linear("third")
FILES = {POLICY_FILE: PolicyDescription(INPUTS, OUTPUTS, STEPS).to_json()}
# The last patch makes the chain outweigh its snapshot, so the device also codes a new snapshot.
PATCHED_SHARES = 0.01, 1, 1


class NotingRobot:
    observation_size, action_size, control_period_s = INPUTS, OUTPUTS, 1 / 50

    def __init__(self, is_done: Callable[[], bool]) -> None:
        self.actions: list[list[float]] = []  # each one that differs from the one before
        self._is_done = is_done

    def reset(self, seed: int | None) -> None: ...

    def observe(self) -> np.ndarray:
        return OBSERVATION

    def step(self, action: np.ndarray) -> Outcome:
        if self.actions[-1:] != [action.tolist()]:
            self.actions.append(action.tolist())
        return Outcome(done=self._is_done())

    def hold(self) -> None: ...

    def close(self) -> None: ...


def drive(device: Path, url: str, channel: str) -> None:
    """The agent's process: one episode, until SIGTERM."""
    favour_control_loop()
    logging.getLogger("edge_pulse").setLevel(logging.INFO)
    lateness_s: list[float] = []
    with stop_signals() as stopping, event_log(json_lines=True):
        robot = NotingRobot(stopping)
        settings = LoopSettings(episodes=1, on_tick=lateness_s.append)
        driver = Driver(GuardedRobot(robot), Gates(), settings, lambda: False, device / "crash")
        subscribe = partial(Subscriber, device, url, channel)
        run_agent(driver, subscribe, 30, PROBATION_S, device / "probation")
        emit("measured", "measured", lateness_s=lateness_s, actions=robot.actions)


def policy_weights(hidden: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(hidden)
    shapes = {"first": (hidden, INPUTS), "second": (hidden, hidden), "third": (OUTPUTS, hidden)}
    return {
        name: rng.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
        for name, shape in shapes.items()
    }


def action_of(weights: rig.Weights) -> np.ndarray:
    action = OBSERVATION
    for name in ("first", "second", "third"):  # row by row, as the agent computes it
        action = (weights[name][:, np.newaxis] @ action)[:, 0]
        action = action if name == "third" else np.tanh(action)
    return action


def report(name: str, agent: Child) -> int:
    lateness_ms = 1000 * np.array(agent.wait_for("measured")["lateness_s"])
    missed = agent.wait_for("episode")["missed_deadlines"]
    p50, p99 = np.percentile(lateness_ms, [50, 99])
    print(
        f"{name}: {lateness_ms.size} ticks, lateness p50 {p50:.2f} ms, p99 {p99:.2f} ms, "
        f"max {lateness_ms.max():.2f} ms, {missed} missed deadlines; "
        f"load average {os.getloadavg()[0]:.2f}",
        flush=True,
    )
    return missed


def measure(hidden: int) -> None:
    first, weights = policy_weights(hidden=8), policy_weights(hidden)
    policy = dict(weights)
    policy_bytes = sum(array.nbytes for array in weights.values())
    require(policy_bytes <= RELEASE_BYTES, "the policy alone is over 100 MB; lower --hidden")
    weights |= rig.random_weights((RELEASE_BYTES - policy_bytes) // 4, seed=0)
    print(f"each tick multiplies {policy_bytes / 1e6:.1f} MB of the 100 MB")
    print(f"load average before: {os.getloadavg()[0]:.2f}", flush=True)

    with (
        new_site(devices=2) as site,
        LocalBroker("mosquitto") as broker,
        Publisher(site.fleet, broker.url, history=1) as publisher,
        Publisher(site.fleet, broker.url, "idle") as idle_publisher,
    ):
        idle_publisher.publish(policy, files=FILES)
        with Subscriber(site.devices[1], broker.url, "idle") as subscriber:
            subscriber.wait(timeout=60)
        publisher.publish(first, files=FILES)
        with Subscriber(site.device, broker.url) as subscriber:
            subscriber.wait(timeout=60)
        # With the device now beyond the history, it can only get a snapshot.
        publisher.publish(policy_weights(hidden=9), files=FILES)
        receipt = publisher.publish(weights, files=FILES)
        expected = [action_of(first)]
        command = [sys.executable, "-m", __spec__.name, "--drive"]

        with (
            rig.start([*command, site.devices[1], broker.url, "idle"], site.folder) as idle,
            rig.start([*command, site.device, broker.url, "default"], site.folder) as agent,
        ):
            for share in (None, *PATCHED_SHARES):
                if share is not None:
                    weights = rig.nudged(weights, share, seed=receipt.version)
                    receipt = publisher.publish(weights, files=FILES)
                expected.append(action_of(weights))
                agent.wait_for("activated", timeout_s=300, digest=receipt.digest)
                received = agent.wait_for("received", digest=receipt.digest)
                print(f"swapped to a {received['kind']} of {received['bytes']:,} bytes", flush=True)
                require((received["kind"] == "snapshot") == (share is None), "wrong kind")
            time.sleep(2)  # the old release is freed after the swap
            print(f"peak resident memory {peak_bytes(agent) / 1e6:.0f} MB")
        missed = report("receiving", agent)
        measured = agent.wait_for("measured")
        require(
            len(measured["actions"]) == len(expected)
            and np.allclose(measured["actions"], expected, rtol=0, atol=1e-5),
            "the robot did not get the actions of each release in turn",
        )
        missed_idle = report("idle", idle)
    require(missed <= missed_idle, f"{missed} missed deadlines, and {missed_idle} when idle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=1024, help="width of the two hidden layers")
    parser.add_argument("--drive", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        device, url, channel = args.drive
        drive(Path(device), url, channel)
    else:
        measure(args.hidden)


if __name__ == "__main__":
    rig.run(main)
