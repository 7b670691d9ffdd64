"""How soon `edge-pulse publish` returns after one online robot has a release of 150 KB.

    python -m benchmarks.delivery [--runs 10]

The robot is a Subscriber in this process. The command is a process of its own, timed to its exit.
"""

import argparse
import logging
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import rig
from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import CLEAR, LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site

RELEASE_BYTES = 150_000
SLOW = LinkProfile("64 kbit/s", 64e3, 64e3, delay_s=0.1)


def timed_runs(profile: LinkProfile, is_served: bool, runs: int) -> list[tuple[float, float]]:
    """For each run, the seconds that the command took, and those after the robot had it."""
    arrivals: list[float] = []
    with ExitStack() as stack:
        enter = stack.enter_context
        site, broker = enter(new_site()), enter(LocalBroker("mosquitto"))
        link = enter(FaultyLink("127.0.0.1", broker.port, profile))
        enter(
            Subscriber(site.device, link.url, prepare=lambda _: arrivals.append(time.monotonic()))
        )
        if is_served:
            enter(Publisher(site.fleet, broker.url))
        path, times = site.folder / "weights.npz", []
        command = [sys.executable, "-m", "edge_pulse", "publish", str(path), "--require=online"]
        command += [f"--fleet={site.fleet}", f"--broker={broker.url}"]
        for run in range(runs):
            np.savez(path, w=np.random.default_rng(run).integers(0, 256, RELEASE_BYTES, np.uint8))
            started_at = time.monotonic()
            subprocess.run(command, check=True, capture_output=True)
            ended_at = time.monotonic()
            rig.require(len(arrivals) == run + 1, "publish left before the robot had the release")
            times.append((ended_at - started_at, ended_at - arrivals[-1]))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="a fifth as many on the slow link")
    runs = parser.parse_args().runs
    logging.disable(logging.WARNING)
    for profile, count in ((CLEAR, runs), (SLOW, max(runs // 5, 1))):
        for is_served in (False, True):
            whole, after = zip(*timed_runs(profile, is_served, count), strict=True)
            print(
                f"{profile.name}, {'with' if is_served else 'without'} serve: "
                f"{median(whole):.1f} s in all; {median(after):.2f} s after the robot had it, "
                f"at most {max(after):.2f}"
            )


if __name__ == "__main__":
    rig.run(main)
