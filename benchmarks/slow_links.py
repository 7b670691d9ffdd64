"""How busy slow links stay while releases come faster than any of them can carry.

A trainer publishes a dense float32 model every few seconds, `edge-pulse serve` sends it, and three
robots fetch it at 4, 5 and 6 Mbit/s. Then one small release is pushed to a robot at 0.3 Mbit/s.
"""

import argparse
import logging
import sys
import time
from contextlib import ExitStack

import numpy as np

from benchmarks import rig
from edge_pulse import Publisher, Subscriber
from edge_pulse.protocol.publisher.sender import YOUNG_S
from edge_pulse.publishing.lease import is_served
from edge_pulse_sims.bench import tables
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import EDGE_PULSE
from edge_pulse_sims.sites import new_site

LEAST_BUSY = 0.8
MOST_PUSH_OVERHEAD = 1.1
_LINKS = [LinkProfile(f"{n} Mbit/s", n * 1e6, 1e6, delay_s=0.04) for n in (4, 5, 6)]
_NARROW = LinkProfile("0.3 Mbit/s", 0.3e6, 0.3e6, delay_s=0.04)
_LOOK_S = 0.1


def train(fleet: str, url: str, values: int, every_s: float) -> None:
    weights, rng = rig.random_weights(values, seed=0), np.random.default_rng(1)
    with Publisher(fleet, url) as publisher:
        while True:
            due_at = time.monotonic() + every_s
            publisher.publish(weights)
            weights["weight"] += np.float32(3e-3) * rng.standard_normal(values, np.float32)
            time.sleep(max(due_at - time.monotonic(), 0))


def streamed(megabytes: float, every_s: float, duration_s: float) -> list[float]:
    """Return each link's bytes as a share of what it could have carried."""
    with ExitStack() as stack:
        enter = stack.enter_context
        site, broker = enter(new_site(len(_LINKS))), enter(LocalBroker("mosquitto"))
        serve = [*EDGE_PULSE, "serve", "--fleet", site.fleet, "--broker", broker.url]
        enter(rig.start(serve, site.folder))
        rig.wait_for(lambda: is_served(site.fleet, "default"), "serve to start")
        links = [enter(FaultyLink("127.0.0.1", broker.port, each)) for each in _LINKS]
        robots = [enter(Subscriber(f, to.url)) for f, to in zip(site.devices, links, strict=True)]
        call = f"train({str(site.fleet)!r}, {broker.url!r}, {int(megabytes * 250_000)}, {every_s})"
        code = f"from benchmarks.slow_links import train; {call}"
        enter(rig.start([sys.executable, "-c", code], site.folder))
        rig.wait_for(lambda: any(link.bytes_down > 10_000 for link in links), "the first release")

        times, totals = [time.monotonic()], [[link.bytes_down for link in links]]
        while times[-1] < times[0] + duration_s:
            time.sleep(_LOOK_S)
            times.append(time.monotonic())
            totals.append([link.bytes_down for link in links])
        rows, shares = [], []
        for profile, robot, total in zip(_LINKS, robots, np.array(totals).T, strict=True):
            shares.append(8 * (total[-1] - total[0]) / profile.down_bits_per_s / duration_s)
            busy_at = [times[0], *np.array(times[1:])[np.diff(total) > 4096], times[-1]]
            counts = map(str, (robot.stats.snapshots, robot.stats.patches))
            idle = f"{np.diff(busy_at).max():.1f} s"
            rows.append([profile.name, f"{shares[-1]:.1%}", idle, *counts])
    print(tables.table(["link", "busy", "longest pause", "snapshots", "patches"], rows))
    return shares


def pushed(size_bytes: int) -> float:
    """Return the bytes on the link as a multiple of the patch's."""
    with ExitStack() as stack:
        enter = stack.enter_context
        site, broker = enter(new_site()), enter(LocalBroker("mosquitto"))
        link = enter(FaultyLink("127.0.0.1", broker.port, _NARROW))
        robot = enter(Subscriber(site.device, link.url))
        publisher = enter(Publisher(site.fleet, broker.url))
        publisher.publish(rig.random_weights(10, seed=0))
        time.sleep(YOUNG_S + 1)
        before, started_at = link.bytes_down, time.monotonic()
        receipt = publisher.publish(rig.weights_for_snapshot_of(size_bytes, seed=1))
        state = publisher.wait(receipt).states[site.device.name]
        rig.require(robot.current and robot.current.version == 2, f"the robot was {state}")
        took_s, ratio = (
            time.monotonic() - started_at,
            (link.bytes_down - before) / receipt.patch_bytes,
        )
    print(f"\nPushing {receipt.patch_bytes:,} bytes took {took_s:.1f} s and {ratio:.2f}x as many.")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--every-s", type=float, default=3)
    parser.add_argument("--duration-s", type=float, default=180)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    least, ratio = min(streamed(args.megabytes, args.every_s, args.duration_s)), pushed(300_000)
    rig.require(least >= LEAST_BUSY, f"a link was busy only {least:.0%} of the time")
    rig.require(ratio <= MOST_PUSH_OVERHEAD, f"a push took {ratio:.2f} times its bytes")


if __name__ == "__main__":
    rig.run(main)
