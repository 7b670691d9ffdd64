"""Times a fleet's recovery when the publisher's node of a nats-server cluster is killed.

    python -m benchmarks.failover

A node in each role is killed twice, in a fresh cluster, with five releases a second going out.
Times run from the kill until every device holds, and has reported, a release published after it.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks.rig import last_reports
from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.cluster import LocalCluster
from edge_pulse_sims.sites import new_site

DEVICES = 6
GIVE_UP_S = 120


class Arrivals(logging.Handler):
    """The address of each connection, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if vars(record).get("event") == "connected":
            self.addresses.append(vars(record)["fields"]["broker"])

    def opened_on(self, url: str, open_client: Callable[[], Any]) -> Any:
        """A client chooses its node at random, so open it until it chooses this one."""
        while True:
            self.addresses.clear()
            client = open_client()
            while not self.addresses:
                time.sleep(0.02)
            if self.addresses[0] == url:
                return client
            client.close()


def roles_of(cluster: LocalCluster) -> list[set[str]]:
    """What each node leads."""
    state = cluster.jetstream(0)
    streams = [each for account in state["account_details"] for each in account["stream_detail"]]
    leaders = {stream["name"]: stream["cluster"]["leader"] for stream in streams}
    leaders["JetStream"] = state["meta_cluster"]["leader"]
    return [{role for role in leaders if leaders[role] == f"node-{node}"} for node in range(3)]


def trial(stack: ExitStack, arrivals: Arrivals, role: str | None) -> str:
    site = stack.enter_context(new_site(DEVICES, "arm.{}"))
    fleet, cluster = site.fleet, stack.enter_context(LocalCluster())
    urls, roles = cluster.urls, roles_of(cluster)
    victim = next(
        node
        for node, led in enumerate(roles)
        if (role in led if role else led.isdisjoint({"JetStream", "$MQTT_sess"}))
    )
    publisher = arrivals.opened_on(urls[victim], partial(Publisher, fleet, urls))
    stack.enter_context(publisher)
    robots = []
    for i, device in enumerate(site.devices):
        opened = partial(Subscriber, device, urls, report_every_s=0.5)
        robots.append(stack.enter_context(arrivals.opened_on(urls[i % 3], opened)))
    rng = np.random.default_rng(0)
    weights = rng.random(70_000, np.float32)

    def publish_until(is_done: Callable[[], bool]) -> int:
        give_up_at = time.monotonic() + GIVE_UP_S
        while time.monotonic() < give_up_at:
            weights[rng.integers(len(weights), size=700)] += 0.01
            version = publisher.publish({"w": weights}).version
            time.sleep(0.2)
            if is_done():
                return version
        raise SystemExit(f"the fleet did not converge in {GIVE_UP_S} s")

    def all_hold(version: int) -> bool:
        return all(robot.current and robot.current.version >= version for robot in robots)

    def all_report(version: int) -> bool:
        return (
            sum(r.is_online and r.held_version >= version for r in last_reports(fleet)) == DEVICES
        )

    after = publish_until(partial(all_report, 3)) + 1
    cluster.kill(victim)
    killed_at = time.monotonic()
    publish_until(partial(all_hold, after))
    held_s = time.monotonic() - killed_at
    last = publish_until(partial(all_report, after))
    reported_s = time.monotonic() - killed_at
    for robot in robots:
        assert robot.wait(last - 1, GIVE_UP_S).weights["w"].tobytes() == weights.tobytes()
    return (
        f"node {victim}, leading {', '.join(sorted(roles[victim])) or 'nothing'}: held after "
        f"{held_s:.1f} s, reported after {reported_s:.1f} s, at load {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    arrivals, logger = Arrivals(), logging.getLogger("edge_pulse")
    logger.addHandler(arrivals)
    logger.setLevel(logging.INFO)
    for role in ("JetStream", "$MQTT_sess", None) * 2:
        with ExitStack() as stack:
            print(trial(stack, arrivals, role), flush=True)


if __name__ == "__main__":
    main()
