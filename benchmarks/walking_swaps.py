"""A walking G1 takes swaps between slightly different policies over a faulty link, in real time.

    python -m benchmarks.walking_swaps POLICY SCENE [--swaps 100] [--noise 0.01] [--permute]

It fails if the robot falls, a release is rejected, or the agent meets a fault.
"""

import logging
import time
from collections import Counter
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import g1, rig
from edge_pulse import Publisher
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child
from edge_pulse_sims.sites import new_site

CUT_EVERY_BYTES = (100_000, 1_000_000)
STRIDE_S = 0.8


def swaps_in_episodes(agent: Child) -> int:
    """One between two episodes is not in mid-stride, and does not count."""
    return sum(e["version"] - e["first_version"] for e in agent.events("episode"))


def report(agent: Child, waits_s: list[float], link: FaultyLink) -> None:
    episodes, swaps = agent.events("episode"), agent.events("activated")[1:]
    distances = [episode["distance_m"] for episode in episodes]
    falls = sum(episode["fell"] for episode in episodes)
    print(
        f"{swaps_in_episodes(agent)} swaps while walking, of {len(swaps)}; "
        f"state {dict(Counter(swap['state'] for swap in swaps))}\n"
        f"{falls} falls in {len(episodes)} episodes of {min(distances)} to {max(distances)} m\n"
        f"{sum(e['missed_deadlines'] for e in episodes)} missed deadlines in "
        f"{sum(e['steps'] for e in episodes)} ticks\n"
        f"{len(agent.events('disconnected'))} disconnections; {link.bytes_down:,} bytes down\n"
        f"publish to swap: {median(waits_s):.2f} s, at most {max(waits_s):.2f}"
    )
    rig.require(not falls, "the robot fell")


def main() -> None:
    parser = g1.parser_for(__doc__)
    parser.add_argument("--swaps", type=int, default=100)
    parser.add_argument("--noise", type=float, default=0.01, help="of each tensor's deviation")
    parser.add_argument("--permute", action="store_true", help="also permute the hidden units")
    args = parser.parse_args()
    files, rng, waits_s = g1.read(args.policy), np.random.default_rng(args.seed), []
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        enter = stack.enter_context
        site, broker = enter(new_site()), enter(LocalBroker("mosquitto"))
        link = enter(
            FaultyLink("127.0.0.1", broker.port, PROFILES["lte"], args.seed, CUT_EVERY_BYTES)
        )
        publisher = enter(Publisher(site.fleet, broker.url))
        options = ["--robot", f"mujoco:{args.scene.resolve()}", "--allow-torchscript"]
        command = [*rig.agent_command(site, link.url), *options, "--seed", args.seed]
        agent = enter(rig.start(command, site.folder))

        def wait_for(name: str, version: int) -> None:
            def has_happened() -> bool:
                for trouble in agent.events("rejected") + agent.events("fault"):
                    raise rig.CheckFailed(trouble["message"])
                return bool(agent.events(name, version=version))

            agent.wait(has_happened, what=f"say {name} for version {version}")

        wait_for("activated", publisher.publish({}, files=files).version)
        while (wanted := args.swaps - swaps_in_episodes(agent)) > 0:
            for _ in range(wanted):
                time.sleep(rng.uniform(0, STRIDE_S))
                changed = g1.successor(files, rng, args.noise, args.permute)
                version, published_at = publisher.publish({}, files=changed).version, time.time()
                wait_for("activated", version)
                waits_s.append(agent.events("activated")[-1]["time"] - published_at)
            wait_for("episode", version)
        report(agent, waits_s, link)


if __name__ == "__main__":
    rig.run(main)
