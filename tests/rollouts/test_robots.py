"""Ten MuJoCo robots over Mosquitto, with the default thresholds."""

from collections import defaultdict
from contextlib import ExitStack
from itertools import count
from statistics import fmean

import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from support.waiting import wait_until

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("mujoco")

STEPS = 50
WORSE_BIAS, HARMLESS_BIAS = 0.7, 0.01


def test_a_worse_policy_reaches_only_canaries_and_a_good_one_everyone(fleet, mosquitto, enroll):
    from benchmarks.rollout_policies import PENDULUM, pendulum_actor, run_episode

    running, returns, reached, seeds = {}, defaultdict(list), defaultdict(set), count()
    episodes = defaultdict(int)

    def drive():
        for robot in robots:
            release = running[robot.name] = robot.take() or running.get(robot.name)
            if release and episodes[robot.name, release.digest] < 40:  # enough, and spares the CPU
                episodes[robot.name, release.digest] += 1
                episode = run_episode(env, release, next(seeds))
                robot.report_episode(release, episode.total_reward)  # so that returns alone decide
                returns[release.digest].append(episode.total_reward)
                reached[release.digest].add(robot.name)

    def all_run(receipt):
        drive()
        return all(release and release.digest == receipt.digest for release in running.values())

    def end_of(receipt):
        drive()
        found = Channel(catalogue, "default").rollouts.recent(1)
        return next((r for r in found if r.candidate == receipt.version and not r.is_open), None)

    def publish(bias):
        actor = pendulum_actor().biased(bias)
        return publisher.publish(actor.weights, files=actor.files)

    with ExitStack() as stack:
        env = stack.enter_context(gymnasium.make(PENDULUM, max_episode_steps=STEPS))
        publisher = stack.enter_context(Publisher(fleet, mosquitto.url))
        catalogue = stack.enter_context(Catalogue.open(fleet))
        robots = [
            stack.enter_context(Subscriber(enroll(f"robot-{n}"), mosquitto.url, report_every_s=0.5))
            for n in range(10)
        ]
        good = publish(0.0)
        assert main(["rollout", "enable", "--fleet", str(fleet)]) == 0
        wait_until(lambda: all_run(good))

        worse = publish(WORSE_BIAS)
        wait_until(lambda: end_of(worse), 120)
        end = end_of(worse)
        wait_until(lambda: all_run(good))
        assert 0.6 < fmean(returns[worse.digest]) / fmean(returns[good.digest]) < 0.8
        assert (end.state, len(end.canaries)) == ("rolled_back", 2)
        assert reached[worse.digest] == set(end.canaries)

        better = publish(HARMLESS_BIAS)
        wait_until(lambda: all_run(better), 120)
        assert end_of(better).state == "promoted"
