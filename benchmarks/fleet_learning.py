"""Trains HalfCheetah on nothing but what four agents upload over faulty links.

The learner and each agent are `edge-pulse` processes. It fails unless the mean return of the last
16 exploring episodes passes the target.
"""

import argparse
import os
import signal
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.rig import require, run
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child, Event, flags, start_command
from edge_pulse_sims.sites import new_site

TASK = "HalfCheetah-v5"
LINKS = ("wifi", "lte", "lte", "satellite")
MEAN_S_BETWEEN_CUTS = 20  # more often than the profiles say, since the run is short
SHOWN = ("step", "return", "waiting_seconds", "learning_seconds", "staleness", "dropped")


def follow(learner: Child, target: float) -> list[Event]:
    """The learner's updates, up to the first that passes the target."""
    updates: list[Event] = []
    is_running = True
    while is_running:
        time.sleep(0.05)
        is_running = learner.exit_code is None
        for update in learner.take_events():
            updates.append(update)
            print({name: update[name] for name in SHOWN}, file=sys.stderr)
            if (update["return"] or 0) > target:
                return updates
    require(updates, f"the learner failed:\n{learner.log_tail()}")
    return updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=400_000, help="give up after this many")
    parser.add_argument("--speed", default="10", help="the robots' multiple of real time")
    parser.add_argument("--seed", type=int, default=0)
    args, train_options = parser.parse_known_args()
    with new_site(len(LINKS), encrypt=True) as site, LocalBroker() as broker, ExitStack() as stack:
        enter, links, agents = stack.enter_context, [], []
        for number, (kind, device) in enumerate(zip(LINKS, site.devices, strict=True)):
            profile = replace(PROFILES[kind], mean_s_between_cuts=MEAN_S_BETWEEN_CUTS)
            link = enter(FaultyLink("127.0.0.1", broker.port, profile, seed=4 * args.seed + number))
            links.append(link)
            options = flags(identity=device, broker=link.url, speed=args.speed, robot=f"gym:{TASK}")
            log = device.with_suffix(".log")
            agents.append(enter(start_command(log, "agent", *options, "--explore")))
        options = flags(fleet=site.fleet, broker=broker.url, steps=args.steps, seed=args.seed)
        options += train_options or flags(action_error=0.01)
        started_s, log = time.monotonic(), site.folder / "learner.log"
        learner = enter(start_command(log, "train", TASK, "--from-fleet", *options))
        updates = follow(learner, args.target)
        elapsed_s, last = time.monotonic() - started_s, updates[-1]
        traffic = [(link.bytes_down, link.bytes_up) for link in links]
        for child in (learner, *agents):
            child.send_signal(signal.SIGTERM)
        for child in (learner, *agents):
            child.stop(grace_s=30)

        staleness = [update["staleness"] for update in updates[1:]] or [0]
        print(
            f"return {last['return'] or 0:,.0f} after {last['step']:,} steps, "
            f"{len(updates) - 1} updates and {elapsed_s:.0f} s (load {os.getloadavg()[0]:.1f})\n"
            f"waiting {last['waiting_seconds']:.0f} s, learning {last['learning_seconds']:.0f} s\n"
            f"{last['uploaded_bytes']:,} bytes of segments; median patch "
            f"{statistics.median(update['patch_bytes'] for update in updates):,.0f} bytes\n"
            f"staleness: mean {statistics.fmean(staleness):.2f}, highest {max(staleness):.2f}\n"
            f"dropped segments: {last['dropped']}"
        )
        for kind, agent, (down, up) in zip(LINKS, agents, traffic, strict=True):
            stats = agent.events("stopped")[-1]
            print(
                f"{kind}: {down:,} bytes down, {up:,} up, {len(agent.events('connected')) - 1} "
                f"reconnections, {stats['patches']} patches, {stats['snapshots']} snapshots, "
                f"{stats['uploads']} uploads taken or declined"
            )
        require((last["return"] or 0) > args.target, f"the return did not pass {args.target:g}")


if __name__ == "__main__":
    run(main)
