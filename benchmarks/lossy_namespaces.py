"""A real agent follows a channel while the kernel drops 20% of the packets each way.

    sudo .venv/bin/python -m benchmarks.lossy_namespaces [--loss-percent 20] [--timeout-s 480]

Mosquitto and the publisher run in one new network namespace and the agent in another. A veth pair
is their only link, and nothing outside them is changed. It needs root, `ip`, `nft` and `mosquitto`.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks import rig
from benchmarks.kill_storm import device_releases
from benchmarks.rig import require
from edge_pulse_sims.processes import Child
from edge_pulse_sims.sites import new_site

BROKER_ADDRESS, DEVICE_ADDRESS = "10.77.0.1", "10.77.0.2"
WORKLOAD = {"first_step": 0, "steps": 30, "values": 50_000, "renew_every": 1000, "history": 64}
PAUSE_S = 2

# Dropped on arrival: a drop on the way out would be reported to the sender's TCP.
RULES = """
table ip loss {{
    counter arrived {{}}
    counter dropped {{}}
    chain incoming {{
        type filter hook prerouting priority 0;
        iifname "wire" counter name arrived numgen random mod 100 < {} counter name dropped drop
    }}
}}
"""


def call(*command: str, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=30)
    require(done.returncode == 0, f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout


def inside(namespace: str) -> list[str]:
    return ["ip", "netns", "exec", namespace]


@contextmanager
def lossy_pair(loss_percent: int) -> Iterator[tuple[str, str]]:
    cloud, robot = (f"edge-pulse-{os.getpid()}-{side}" for side in ("cloud", "robot"))
    with ExitStack() as stack:
        for namespace in (cloud, robot):
            call("ip", "netns", "add", namespace)
            stack.callback(call, "ip", "netns", "delete", namespace)
        call(*f"ip -n {cloud} link add wire type veth peer name wire netns {robot}".split())
        for namespace, address in ((cloud, BROKER_ADDRESS), (robot, DEVICE_ADDRESS)):
            ip = "ip", "-n", namespace
            call(*ip, "address", "add", f"{address}/30", "dev", "wire")
            # Otherwise up to 64 KB cross as one packet, and are dropped or spared together.
            call(*ip, "link", "set", "wire", "gso_max_segs", "1", "up")
            call(*ip, "link", "set", "lo", "up")
            call(*inside(namespace), "nft", "-f", "-", text=RULES.format(loss_percent))
        yield cloud, robot


def report_packets(namespace: str, way: str) -> int:
    listed = json.loads(call(*inside(namespace), "nft", "--json", "list", "counters"))["nftables"]
    counters = {item["counter"]["name"]: item["counter"] for item in listed if "counter" in item}
    dropped, arrived = counters["dropped"]["packets"], counters["arrived"]["packets"]
    print(
        f"{way}: dropped {dropped} of {arrived} packets ({dropped / max(arrived, 1):.1%}), "
        f"which had {counters['arrived']['bytes']:,} bytes"
    )
    return dropped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loss-percent", type=int, choices=range(1, 100), default=20, metavar="N")
    parser.add_argument("--timeout-s", type=float, default=480)
    args = parser.parse_args()
    require(os.geteuid() == 0, "making network namespaces needs root; run this with sudo")
    for tool in ("ip", "nft", "mosquitto"):
        require(shutil.which(tool), f"{tool} is not on PATH; install iproute2, nftables, mosquitto")

    with (
        new_site() as site,
        lossy_pair(args.loss_percent) as (cloud, robot),
        ExitStack() as stack,
    ):

        def start(namespace: str, command: list[object]) -> Child:
            return stack.enter_context(rig.start([*inside(namespace), *command], site.folder))

        url, config = f"mqtt://{BROKER_ADDRESS}:1883", site.folder / "mosquitto.conf"
        config.write_text(
            f"listener 1883 {BROKER_ADDRESS}\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        started = time.monotonic()
        start(cloud, ["mosquitto", "-c", config])
        publisher = start(cloud, rig.publisher_command(site, url, pause_s=PAUSE_S, **WORKLOAD))
        agent = start(robot, rig.agent_command(site, url))
        try:
            last = publisher.wait_for("published", args.timeout_s, step=WORKLOAD["steps"] - 1)
            published_s = time.monotonic() - started
            agent.wait_for("received", args.timeout_s - published_s, digest=last["digest"])
            print(
                f"version {last['version']} was published after {published_s:.1f} s, "
                f"and received after {time.monotonic() - started:.1f} s"
            )
        finally:
            received = agent.events("received")
            for kind in ("snapshot", "patch"):
                sizes = [event["bytes"] for event in received if event["kind"] == kind]
                print(f"received as a {kind}: {len(sizes)}, with {sum(sizes):,} bytes")
            print(f"connections made: {len(agent.events('connected'))}")
            drops = report_packets(robot, "to the device"), report_packets(cloud, "to the broker")
        require(all(drops), "no packet was dropped one way, so this run shows nothing")
        agent.stop()
        releases = device_releases(site, site.folder / "copy")
        require(max(r.version for r in releases) == last["version"], "the newest is not stored")
        require(all(map(rig.is_as_published, releases)), "a stored release has other bytes")
        print("converged")


if __name__ == "__main__":
    rig.run(main)
