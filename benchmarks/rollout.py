"""Staged rollouts with the default thresholds: `fleet` on real agents, `odds` in simulation."""

import argparse
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import fmean, median, pstdev

from benchmarks.rig import require, run, start, wait_for
from edge_pulse import Publisher
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.rollouts import RolloutProgress, Settings
from edge_pulse.cli.main import main as edge_pulse
from edge_pulse.rollouts.comparison import Sample
from edge_pulse.rollouts.evidence import Evidence
from edge_pulse.rollouts.stages import Step
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import EDGE_PULSE, Child, flags
from edge_pulse_sims.sites import new_site

ROBOTS = 10
MOST_GOOD_ROLLED_BACK = 0.02
_PATIENCE_S = 1800
EPISODES_FILE = Path(__file__).parents[1] / "tests" / "rollouts" / "episodes.json"
_STEP_S, _RESET_S = 0.02, 5.0
_SPREAD_OF_ROBOTS = 0.2

Measured = Sequence[tuple[float, bool, int]]  # return, whether it fell, steps


def measured_episodes() -> dict[str, Measured]:
    return json.loads(EPISODES_FILE.read_text())


def play(
    episodes: Measured, drop: float, seed: int, robots: int = ROBOTS, report_every_s: float = 10.0
) -> RolloutProgress:
    """A whole rollout through the real decisions, with episodes drawn from measured ones.

    The fleet starts without a baseline. With an odd seed, its robots' returns differ. The
    candidate's returns are lower by `drop` of their mean. Its falls are the same, so they give
    nothing away.
    """
    rng, settings = Random(seed), Settings()
    loss = drop * abs(fmean(episode[0] for episode in episodes))
    names = [f"robot-{number}" for number in range(robots)]
    gains = {name: rng.lognormvariate(0, _SPREAD_OF_ROBOTS * (seed % 2)) for name in names}
    evidence = Evidence(quiet_s=dict.fromkeys(names, 0.0), live=set(names))
    rollout = RolloutProgress(
        number=1,
        candidate=2,
        candidate_digest=rng.randbytes(32),
        baseline=1,
        baseline_digest=b"",
        stages=len(settings.shares),
        started_at=0.0,
        stage_started_at=0.0,
    )
    running = {name: (-rng.uniform(0, 20), False, rng.choice(episodes)) for name in names}
    now = 0.0
    while rollout.is_open:
        now += report_every_s
        evidence.served_s = dict.fromkeys(rollout.canaries, 0.0)
        for name in names:
            began_at, was_canary, (total, fell, steps) = running[name]
            is_canary = name in evidence.served_s
            while (ends_at := began_at + _RESET_S + steps * _STEP_S) <= now:
                if was_canary == is_canary:  # else it is a mixed episode
                    episodes_seen = evidence.candidate if is_canary else evidence.baseline
                    episodes_seen.add(
                        name, Sample(1, gains[name] * (total - loss * is_canary)), fell
                    )
                running[name] = ends_at, is_canary, rng.choice(episodes)
                began_at, was_canary, (total, fell, steps) = running[name]
        rollout = Step(rollout, settings, evidence, now, listening_s=now).take()
    return rollout


def odds(args: argparse.Namespace) -> None:
    seeds, worst = range(args.first_seed, args.first_seed + args.releases), 0
    for name, episodes in measured_episodes().items():
        returns, falls = [e[0] for e in episodes], fmean(e[1] for e in episodes)
        print(f"{name}: return {fmean(returns):.4g}, SD {pstdev(returns):.3g}, falls {falls:.0%}")
        for drop in args.drops:
            ends = [play(episodes, drop, seed, args.robots) for seed in seeds]
            back = [end for end in ends if end.state == "rolled_back"]
            print(
                f"  {drop:4.0%} worse: {len(back)} of {len(ends)} rolled back, "
                f"{sum(end.stage == 1 for end in back)} in the first stage, "
                f"{sum(end.reason.startswith('timed out') for end in back)} by timeout; median "
                f"{median(end.figures.candidate_episodes for end in ends):.0f} episodes, "
                f"{median(end.ended_at or 0 for end in ends) / 60:.0f} min",
                flush=True,
            )
            worst = max(worst, len(back) if drop == 0 else 0)
    require(worst <= MOST_GOOD_ROLLED_BACK * args.releases, f"{worst} good ones were rolled back")


def outcome(folder: Path, version: int) -> RolloutProgress:
    def ended() -> RolloutProgress | None:
        found = Channel(catalogue, "default").rollouts.recent(1)
        return next((r for r in found if r.candidate == version and not r.is_open), None)

    with Catalogue.open(folder) as catalogue:
        end = wait_for(ended, f"the rollout of version {version}", _PATIENCE_S, poll_s=0.2)
    seconds = (end.ended_at or 0) - end.started_at
    print(
        f"version {version}: {end.state} after {seconds:.0f} s in stage {end.stage}: {end.reason}"
    )
    return end


def wait_until_all_run(agents: dict[str, Child], digest: str) -> None:
    def runs(agent: Child) -> bool:
        require(agent.exit_code is None, f"an agent ended:\n{agent.log_tail()}")
        return [event["digest"] for event in agent.events("activated")][-1:] == [digest]

    wait_for(lambda: all(map(runs, agents.values())), "every robot to run it", _PATIENCE_S)


def fleet(args: argparse.Namespace) -> None:
    from benchmarks import rollout_policies as policies  # MuJoCo, which `odds` does without

    path, task = args.checkpoint, args.task
    good = policies.checkpoint_actor(path) if path else policies.pendulum_actor()
    if (offset := args.bias) is None:
        usual = policies.mean_return(task, good, range(15))
        offset = policies.offset_for_return(task, good, usual - 0.3 * abs(usual), range(15))
    bad, also_good = good.biased(offset), good.biased(offset / 100)
    means = [policies.mean_return(task, actor, range(100, 140)) for actor in (good, bad, also_good)]
    print("over 40 other episodes: good {:.0f}, worse {:.0f}, good again {:.0f}".format(*means))
    with new_site(ROBOTS) as site, LocalBroker("mosquitto") as broker, ExitStack() as stack:
        publisher = stack.enter_context(Publisher(site.fleet, broker.url))
        first = publisher.publish(good.weights, files=good.files)
        edge_pulse(["rollout", "enable", "--fleet", str(site.fleet)])
        options = flags(broker=broker.url, robot=f"gym:{task}", speed=args.speed, report_every=1)
        agents = {}
        for seed, device in enumerate(site.devices):
            command = [*EDGE_PULSE, "agent", "--json", *options, *flags(identity=device, seed=seed)]
            agents[device.name] = stack.enter_context(start(command, site.folder))
        wait_until_all_run(agents, first.digest)

        worse = publisher.publish(bad.weights, files=bad.files)
        end = outcome(site.fleet, worse.version)
        wait_until_all_run(agents, first.digest)
        reached = [name for name in agents if agents[name].events("received", digest=worse.digest)]
        require(end.state == "rolled_back" and end.stage == 1, "it got past the canaries")
        require(reached == sorted(end.canaries), f"it reached {reached}, not {end.canaries}")
        back_at = max(agents[name].events("activated")[-1]["time"] for name in reached)
        print(f"it reached {reached}, which were back {back_at - end.ended_at:.2f} s later")

        better = publisher.publish(also_good.weights, files=also_good.files)
        require(
            outcome(site.fleet, better.version).state == "promoted", "a good one was rolled back"
        )
        wait_until_all_run(agents, better.digest)
        print(f"all {ROBOTS} robots run version {better.version}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    real, simulated = parts.add_parser("fleet"), parts.add_parser("odds")
    real.add_argument("--checkpoint", type=Path, help="default: a linear pendulum controller")
    real.add_argument("--task", default="InvertedPendulum-v5")
    real.add_argument("--bias", type=float, help="default: one found to cost about 30%% of return")
    real.add_argument("--speed", type=float, default=20)
    real.set_defaults(part=fleet)
    simulated.add_argument("--releases", type=int, default=100)
    simulated.add_argument("--first-seed", type=int, default=10_000)
    simulated.add_argument("--robots", type=int, default=ROBOTS)
    simulated.add_argument("--drops", type=float, nargs="+", default=[0, 0.3, 0.2, 0.1])
    simulated.set_defaults(part=odds)
    args = parser.parse_args()
    args.part(args)


if __name__ == "__main__":
    run(main)
