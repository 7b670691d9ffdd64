import dataclasses
import math

import pytest
import torch

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner, estimate_advantages
from edge_pulse_cloud.learner.networks import RunningMoments
from edge_pulse_cloud.learner.tasks import resolve_task


def small(task, **changes):
    settings = {"hidden_sizes": (16,), "envs": 2, "rollout_steps": 64, "minibatch_size": 32}
    return PPOConfig(f"support.toy_tasks:{task}", **settings | changes)


def same_weights(a, b):
    return all(map(torch.equal, a.actor.state_dict().values(), b.actor.state_dict().values()))


def test_advantages_match_values_computed_by_hand():
    # Three environments with the same numbers. At the middle step the first goes on, the second
    # terminates and the third is truncated. gamma = 0.5 and lambda = 0.8, so 0.4 carries back.
    def column(*numbers):
        return torch.tensor(numbers)[:, None].expand(3, 3)

    terminated, truncated = torch.zeros((2, 3, 3), dtype=torch.bool)
    terminated[1, 1] = truncated[1, 2] = True
    next_values = column(4.0, 6.0, 10.0).clone()
    next_values[1, 1:] = 20.0  # The ended episode's last state, not the next one's first.

    advantages = estimate_advantages(
        column(1.0, 2.0, 3.0), column(2.0, 4.0, 6.0), next_values, terminated, truncated, 0.5, 0.8
    )

    # Errors of the first step: 1 + 0.5 * 4 - 2 = 1. Of the last: 3 + 0.5 * 10 - 6 = 2.
    goes_on = [1 + 0.4 * 1.8, (2 + 0.5 * 6 - 4) + 0.4 * 2, 2]
    terminates = [1 + 0.4 * -2, 2 - 4, 2]
    is_truncated = [1 + 0.4 * 8, 2 + 0.5 * 20 - 4, 2]
    torch.testing.assert_close(advantages.T, torch.tensor([goes_on, terminates, is_truncated]))


@pytest.mark.parametrize("task", ["Truncating-v0", "Terminating-v0"])
def test_a_rollout_keeps_final_observations_and_invents_no_reset_step(task):
    with Learner(small(task, rollout_steps=8, minibatch_size=8, gamma=0.5), "cpu") as learner:
        first, second = learner.collect(), learner.collect()

    assert first.observations[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert first.next_observations[:, 0, 0].tolist() == [1, 2, 3, 1]
    assert first.rewards[:, 0].tolist() == [1, 1, 1, 1]
    assert first.discounted_returns[:, 0].tolist() == [1, 1.5, 1.75, 1]
    ended, other = first.truncated, first.terminated
    if task == "Terminating-v0":
        ended, other = other, ended
    assert ended[:, 0].tolist() == [False, False, True, False]
    assert not other.any()
    assert second.observations[:, 0, 0].tolist() == [1, 2, 0, 1]
    assert first.episode_returns == second.episode_returns == (3, 3)


def test_running_moments_equal_those_of_all_samples():
    samples = torch.randn((100, 3), generator=torch.Generator().manual_seed(0)).cumsum(0) + 1e4
    moments = RunningMoments((3,))
    for batch in samples.split([1, 60, 39]):
        moments.add(batch)
    torch.testing.assert_close(moments.mean, samples.double().mean(0))
    torch.testing.assert_close(moments.var, samples.double().var(0, correction=0))


def test_it_learns_from_raw_observations_far_from_zero():
    config = small("Target-v0", rollout_steps=256, minibatch_size=64, learning_rate=3e-3)
    observations, best = torch.tensor([[940.0], [1000.0], [1060.0]]), torch.tensor([-0.6, 0, 0.6])
    with Learner(config, "cpu") as learner:
        assert learner.recent_return is None
        assert learner.actor(observations).abs().max() < 0.1
        for _ in range(12):
            learner.update()

    assert (learner.actor(observations)[:, 0] - best).abs().max() < 0.15
    assert learner.step == 12 * 256
    assert learner.observations.shape == (256, 1)
    assert learner.observations.min() > 900


def test_the_actor_holds_only_what_a_robot_needs_and_keeps_to_its_limits():
    with Learner(small("Truncating-v0"), "cpu") as learner:
        actor = learner.actor
    assert set(actor.state_dict()) == {
        *("obs_mean", "obs_var", "action_low", "action_high"),
        *("layers.0.weight", "layers.0.bias", "layers.2.weight", "layers.2.bias"),
    }
    with torch.no_grad():
        actor.layers[2].weight.zero_()
        for bias, expected in ((-5.0, [-0.1, 0.0]), (5.0, [0.2, 5.0])):
            actor.layers[2].bias.fill_(bias)
            assert actor(torch.zeros(1)).tolist() == pytest.approx(expected)


def test_a_seed_fixes_the_run_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    learners = [Learner(small("Target-v0", seed=seed), "cpu") for seed in (1, 1, 2)]
    for learner in learners:
        with learner:
            learner.update()
    assert same_weights(learners[0], learners[1])
    assert not same_weights(learners[0], learners[2])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_restored_learner_takes_a_new_learning_rate():
    with Learner(small("Target-v0"), "cpu") as first:
        first.update()
    frozen = dataclasses.replace(first.config, learning_rate=0.0)
    with Learner(frozen, "cpu", first.state()) as second:
        second.update()
    assert second.step == 128
    assert torch.equal(second.actor.layers[0].weight, first.actor.layers[0].weight)


def test_a_minibatch_size_that_leaves_one_sample_over_is_harmless():
    with Learner(small("Target-v0", minibatch_size=63), "cpu") as learner:
        learner.update()
    assert learner.actor(learner.observations).isfinite().all()


def test_a_nan_reward_is_reported_as_divergence():
    with Learner(small("Broken-v0"), "cpu") as learner, pytest.raises(EdgePulseError) as caught:
        learner.update()
    assert "diverged at step 64" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": math.nan}, "learning_rate is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"envs": 7}, "such as 2051"),
        ({"hidden_sizes": (64, 0)}, "hidden_sizes"),
        ({"minibatch_size": 4096}, "at most rollout_steps"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(EdgePulseError, match=message):
        PPOConfig("Hopper-v5", **change)


@pytest.mark.parametrize(
    ("typed", "task"),
    [("halfcheetah-V5", "HalfCheetah-v5"), ("hopper", "Hopper-v5"), (" Ant-v4 ", "Ant-v4")],
)
def test_task_names_are_put_right(typed, task):
    assert resolve_task(typed) == task
