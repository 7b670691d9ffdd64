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
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from benchmarks.rig import require, run
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import EDGE_PULSE, Child, Event, one_thread

TASK = "HalfCheetah-v5"
LINKS = ("wifi", "lte", "lte", "satellite")
MEAN_S_BETWEEN_CUTS = 20  # more often than the profiles say, since the run is short
SHOWN = ("step", "return", "waiting_seconds", "learning_seconds", "staleness", "dropped")


def start(stack: ExitStack, log: Path, *arguments: object) -> Child:
    command, output = [*EDGE_PULSE, *arguments, "--json"], log.with_suffix(".jsonl")
    return stack.enter_context(Child(command, log, output=output, env=one_thread()))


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
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, links, agents = Path(name), [], []
        init_fleet(fleet := folder / "fleet", encrypt=True)
        broker = stack.enter_context(LocalBroker())
        address = urlsplit(broker.url)
        for number, kind in enumerate(LINKS):
            enroll_device(fleet, robot := f"robot-{number}", folder / robot)
            profile = replace(PROFILES[kind], mean_s_between_cuts=MEAN_S_BETWEEN_CUTS)
            link = FaultyLink(address.hostname, address.port, profile, seed=4 * args.seed + number)
            links.append(stack.enter_context(link))
            options = ["--identity", folder / robot, "--broker", link.url, "--speed", args.speed]
            options += ["--robot", f"gym:{TASK}", "--explore"]
            agents.append(start(stack, folder / f"{robot}.log", "agent", *options))
        options = ["--fleet", fleet, "--broker", broker.url, "--steps", args.steps]
        options += ["--seed", args.seed, *(train_options or ["--action-error", "0.01"])]
        started_s = time.monotonic()
        learner = start(stack, folder / "learner.log", "train", TASK, "--from-fleet", *options)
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
