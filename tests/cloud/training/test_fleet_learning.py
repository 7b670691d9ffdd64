import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from edge_pulse import EdgePulseError, Receipt, Upload
from edge_pulse.bundle.experience import encode_segment
from edge_pulse.bundle.exploration import Exploration, Lockstep
from edge_pulse_cloud.learner.batch import join_segments
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner, clipped_objective, decouple
from edge_pulse_cloud.learner.networks import ActorCritic
from edge_pulse_cloud.training.fleet_settings import FleetSettings
from edge_pulse_cloud.training.pool import Pool
from support.segments import segment

CONFIG = PPOConfig(
    "support.toy_tasks:Target-v0", hidden_sizes=(8,), envs=1, rollout_steps=16, minibatch_size=8
)
ASKED = Exploration((0.368,), 8)


def joined(*segments, gamma=0.5):
    return join_segments(segments, gamma, torch.device("cpu"))


@pytest.fixture
def learner():
    with Learner(CONFIG, "cpu") as learner:
        yield learner


def test_segments_are_laid_end_to_end():
    first = segment(
        steps=3,
        observations=[[1], [2], [3]],
        rewards=[4, 4, 4],
        terminated=[0, 1, 0],
        final_observations=[[20], [30]],
        episode_returns=[9],
    )
    second = segment(steps=2, observations=[[5], [6]], rewards=[2, 2], final_observations=[[60]])
    batch = joined(first, second)
    assert batch.next_observations.flatten().tolist() == [2, 20, 30, 6, 60]
    assert batch.terminated.flatten().tolist() == [0, 1, 0, 0, 0]
    assert batch.truncated.flatten().tolist() == [0, 0, 1, 0, 1]
    assert batch.discounted_returns.flatten().tolist() == [4, 6, 4, 2, 3]
    assert batch.episode_returns == (9,)


def test_importance_is_the_truncated_ratio_of_the_model_to_the_robot():
    model = ActorCritic(1, Box(-1, 1, (1,)), PPOConfig("", initial_log_std=0))
    # The model's mean is 0 here. The robot's, being stale or rounded, was 1.
    actions, peak = np.float32([0.5, 1, 0, -2]), -0.5 * math.log(2 * math.pi)
    acted = segment(
        steps=4,
        observations=np.zeros((4, 1)),
        actions=actions[:, None],
        log_probs=peak - (actions - 1) ** 2 / 2,
    )
    proximal, importance = decouple(model, joined(acted))
    assert (proximal.flatten() - peak).tolist() == pytest.approx([-0.125, -0.5, 0, -2], abs=1e-6)
    # exp(0.5 - action), of which the last, 12.18, is truncated.
    assert importance.flatten().tolist() == pytest.approx([1, 0.60653, 1.64872, 2], abs=1e-5)


def test_the_objective_is_clipped_around_the_model_and_then_weighted():
    log_ratios = torch.tensor([1.5, 0.5, 1.1, 0.5]).log().requires_grad_()
    advantages, importance = torch.tensor([2.0, 2, -1, -1]), torch.tensor([0.5, 2, 1, 0.25])
    objective = clipped_objective(log_ratios, advantages, 0.2, importance)
    objective.backward()
    # 0.5 * 1.2 * 2  +  2 * 0.5 * 2  -  1 * 1.1  -  0.25 * 0.8
    assert objective.item() == pytest.approx(1.9 / 4)
    assert log_ratios.grad.tolist() == pytest.approx([0, 2 / 4, -1.1 / 4, 0])
    assert clipped_objective(log_ratios, advantages, 0.2).item() == pytest.approx(1.5 / 4)


def test_actions_that_the_model_would_never_take_do_not_move_the_actor(learner):
    before = [parameter.clone() for parameter in learner.actor.parameters()]
    learner.learn(joined(segment(steps=16, actions=np.full((16, 1), 1e6))))
    assert all(map(torch.equal, before, learner.actor.parameters()))


class SpacesOnly(gymnasium.Env):
    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}


def test_a_task_without_steps_learns_only_from_robots(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("SpacesOnly-v0", SpacesOnly)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with Learner(replace(CONFIG, task=spec.id), "cpu") as learner:
        learner.learn(joined(segment()))
        assert learner.step == 8
        with pytest.raises(EdgePulseError, match="add --from-fleet"):
            learner.update()


def digest(number):
    return f"{number:064x}"


def pool_after(learner, versions, asked=ASKED, **settings):
    pool = Pool(learner, FleetSettings(**settings))
    for version in versions:
        pool.issued(Receipt(version, digest(version), 0), asked)
    return pool


def upload(device, version, content=None, **changes):
    return Upload(device, version, encode_segment(segment(digest(content or version), **changes)))


def test_staleness_counts_this_runs_releases_whatever_their_versions(learner):
    pool = pool_after(learner, [5, 6, 20, 21], max_staleness=2)
    assert pool.oldest_version == 6
    pool.add(upload("too old", 5))
    pool.add(upload("too old, but reissued", 22, content=5))
    pool.add(upload("another publisher's", 7))
    pool.add(upload("an earlier run's copy", 10, content=21))
    pool.add(upload("reissued", 23, content=6))
    assert pool.take() is None
    pool.add(upload("fresh", 21))
    assert {held.device: pool.staleness_of(held) for held in pool.take()} == {
        "reissued": 2,
        "fresh": 0,
    }
    assert pool.dropped["stale"] == 4


def test_the_freshest_go_first_from_each_robot_in_turn_and_the_pool_is_bounded(learner):
    pool = pool_after(learner, [1, 2], max_staleness=1)
    for device, version in [("slow", 1), *[("fast", 2)] * 9, ("other", 2), ("slow", 1)]:
        pool.add(upload(device, version))
    assert (pool.steps, pool.dropped["surplus"]) == (64, 4)
    assert [held.device for held in pool.take()] == ["fast", "other"]
    for version in (3, 4):
        pool.issued(Receipt(version, digest(version), 0), ASKED)
    assert (pool.steps, pool.dropped["stale"]) == (0, 6)


@pytest.mark.parametrize("has_learnt", [False, True])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"sizes": (2, 1)}, "2 observations"),
        ({"steps": 9}, "9 steps"),
        ({"rewards": [math.nan] * 8}, "rewards is not finite"),
        ({"actions": [[math.inf]] * 8}, "actions is not finite"),
        ({"episode_returns": [math.nan]}, "returns is not finite"),
        ({"final_observations": [[1e30]]}, "beyond 1e+09"),
        ({"log_prob": -500}, "log-probabilities"),
        ({"log_prob": math.nan}, "log-probabilities"),
        ({"observations": [[0]] * 7 + [[5000]]}, "observation 0 is 5e+03"),
        ({"rewards": [1e5] * 8}, "a reward"),
    ],
)
def test_a_malformed_segment_is_dropped_by_name(learner, caplog, changes, reason, has_learnt):
    if has_learnt:
        learner.learn(joined(segment()))
    pool = pool_after(learner, [1])
    for each in (upload("broken", 1, **changes), upload("a", 1), upload("b", 1)):
        pool.add(each)
    assert [held.device for held in pool.take()] == ["a", "b"]
    assert pool.malformed == {"broken": 1}
    assert "from broken" in caplog.text
    assert reason in caplog.text


def test_lockstep_waits_for_one_answer_from_each_and_orders_by_name(learner):
    pool = pool_after(learner, [1], Exploration((0.368,), 8, Lockstep(0, 0)), lockstep=3)
    for each in (upload("c", 1), upload("c", 1), Upload("b", 1, b"rubbish")):
        pool.add(each)
    assert pool.take() is None
    pool.add(upload("a", 1))
    assert [held.device for held in pool.take()] == ["a", "c"]
    assert pool.dropped == {"stale": 0, "surplus": 1, "malformed": 1}
