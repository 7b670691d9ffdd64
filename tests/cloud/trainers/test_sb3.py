import logging
import os

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from edge_pulse import EdgePulseError, Publisher, check_release
from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.gates import parse_gates
from edge_pulse_cloud.sb3 import PublishCallback
from edge_pulse_device.mlp import MlpPolicy
from support.watching import job_in

pytestmark = pytest.mark.usefixtures("one_torch_thread")

TASK = "Pendulum-v1"
SETTINGS = {
    PPO: {"n_steps": 64, "n_epochs": 2, "learning_rate": 3e-3},
    A2C: {"n_steps": 32},
}
OFF_POLICY = {"learning_starts": 32, "train_freq": 32, "batch_size": 32, "buffer_size": 1000}


def make_model(algorithm=PPO, task=TASK, is_normalised=True, wrapper=None, **more):
    env = make_vec_env(task, n_envs=2, seed=0, wrapper_class=wrapper)
    settings = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [32, 32]}}
    settings |= SETTINGS.get(algorithm, OFF_POLICY) | more
    return algorithm(env=VecNormalize(env) if is_normalised else env, seed=0, **settings)


def lopsided(env):
    return gymnasium.wrappers.RescaleAction(env, np.float32([-0.05]), np.float32([3]))


def action_errors(model, release):
    """Between SB3 and a robot, on states of neither's choosing."""
    env, states = gymnasium.make(TASK), []
    env.action_space.seed(7)
    for seed in range(100, 116):
        env.reset(seed=seed)
        states += [env.step(env.action_space.sample())[0] for _ in range(16)]
    states, normalizing = np.array(states), model.get_vec_normalize_env()
    seen = normalizing.normalize_obs(states) if normalizing else states
    policy = MlpPolicy(release)
    check_release(release, robot="Pendulum", policy=policy)
    return np.abs(model.predict(seen, deterministic=True)[0] - [policy(state) for state in states])


@pytest.fixture
def latest(fleet, no_broker):
    def read():
        with Publisher(fleet, no_broker) as publisher:
            return publisher.latest

    return read


@pytest.fixture
def agent(start, enroll, broker):
    options = ["--identity", enroll("robot"), "--broker", broker.url, "--json"]
    return start("agent", *options, "--robot", f"gym:{TASK}")


def test_a_training_run_updates_a_running_agent_through_the_callback(agent, fleet, broker):
    model = make_model()
    callback = PublishCallback(fleet, broker.url, every_s=0, action_error=0.01)

    def keep_in_step(*_):
        if receipt := callback.receipt:
            agent.wait(lambda: agent.events("activated", version=receipt.version))
        return True

    with Publisher(fleet, broker.url):  # as `serve` would, after training has ended
        model.learn(512, callback=[callback, ConvertCallback(keep_in_step)])
        keep_in_step()
    assert [event["version"] for event in agent.events("activated")] == [1, 2, 3, 4]
    assert agent.events("rejected") == []


def test_a_training_run_updates_a_running_agent_through_watch(
    agent, start, fleet, broker, tmp_path, latest
):
    folder, model = tmp_path / "logs", make_model()
    start("watch", folder, "--fleet", fleet, "--broker", broker.url, "--settle", "0")
    saver = CheckpointCallback(64, str(folder), save_vecnormalize=True)

    def keep_in_step(*_):
        if saver.n_calls % 64 == 0:
            agent.wait(lambda: agent.events("activated", version=saver.n_calls // 64))
        return True

    model.learn(384, callback=[saver, ConvertCallback(keep_in_step)])
    release, saved = latest(), PPO.load(folder / "rl_model_384_steps.zip", model.get_env())
    assert (release.version, release.metadata["step"]) == (3, 384)
    assert action_errors(saved, release).max() < 1e-4


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        (PPO, {}),
        (PPO, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (A2C, {"is_normalised": False}),
        (SAC, {"use_sde": True}),
        (TD3, {}),
        (DDPG, {"is_normalised": False}),
    ],
)
def test_the_final_release_acts_as_sb3_does(algorithm, more, fleet, no_broker, latest):
    model = make_model(algorithm, wrapper=lopsided, **more)
    model.learn(384, callback=PublishCallback(fleet, no_broker, every_s=3600))
    release = latest()
    assert (release.version, release.metadata["step"]) == (2, 384)  # the first, and the final
    assert action_errors(model, release).max() < 1e-4
    assert not any("critic" in name or "value" in name for name in release.weights)
    gates = parse_gates(release.files["gates.json"])
    assert (gates.robot, gates.observations.shape) == (TASK, (4, 3))


@pytest.mark.parametrize(
    ("algorithm", "rounding"),
    [(PPO, {"action_error": 0.02}), (SAC, {"action_error": 0.02}), (TD3, {"precision": "bf16"})],
)
def test_rounding_passes_the_probes_and_leaves_training_as_it_was(
    algorithm, rounding, fleet, no_broker, latest
):
    alone = make_model(algorithm).learn(512)
    noise = torch.rand(1), np.random.rand()
    model = make_model(algorithm)
    model.learn(512, callback=PublishCallback(fleet, no_broker, every_s=0, **rounding))
    assert (torch.rand(1), np.random.rand()) == noise
    torch.testing.assert_close(model.policy.state_dict(), alone.policy.state_dict(), rtol=0, atol=0)
    errors = action_errors(model, latest())
    assert 1e-4 < np.sqrt(np.mean(errors**2)) < 0.04


def test_a_recurrent_policy_passes_its_probes(fleet, no_broker, latest):
    algorithm = pytest.importorskip("sb3_contrib").RecurrentPPO
    settings = {"lstm_hidden_size": 8, "net_arch": [8]}
    env = make_model().env
    model = algorithm("MlpLstmPolicy", env, n_steps=16, n_epochs=1, policy_kwargs=settings, seed=0)
    model.policy.action_net.weight.data *= 100
    model.learn(64, callback=PublishCallback(fleet, no_broker, precision="bf16"))
    release = latest()
    assert parse_gates(release.files["gates.json"]).observations is not None
    check_release(release, policy=MlpPolicy(release))


def recurrent_model(env, policy="MlpLstmPolicy", **settings):
    algorithm = pytest.importorskip("sb3_contrib").RecurrentPPO
    settings |= {"lstm_hidden_size": 16, "net_arch": [16]}
    model = algorithm(policy, env, n_steps=22, n_epochs=1, policy_kwargs=settings, seed=0)
    model.policy.action_net.weight.data *= 100
    return model


def test_a_recurrent_policy_stays_within_its_budget_over_an_episode(fleet, no_broker, latest):
    alone = recurrent_model(make_model().env, n_lstm_layers=2).learn(88)
    model = recurrent_model(make_model().env, n_lstm_layers=2)
    model.learn(88, callback=PublishCallback(fleet, no_broker, action_error=0.01))
    torch.testing.assert_close(model.policy.state_dict(), alone.policy.state_dict(), rtol=0, atol=0)
    release, env = latest(), gymnasium.make(TASK)
    check_release(release, policy=MlpPolicy(release))
    assert 0 < release.metadata["action_error"] < 0.02
    on_robot, observation, state, errors = MlpPolicy(release), env.reset(seed=7)[0], None, []
    for _ in range(200):
        seen = model.get_vec_normalize_env().normalize_obs(observation)
        action, state = model.predict(seen, state, deterministic=True)
        errors.append(action - on_robot(observation))
        observation = env.step(action)[0]
    assert 1e-5 < np.sqrt(np.mean(np.square(errors))) < 0.02


def test_a_recurrent_policy_is_measured_on_each_environments_own_episodes(
    fleet, no_broker, monkeypatch
):
    def counted(env):
        env = gymnasium.wrappers.TimeLimit(env, 10)
        return gymnasium.wrappers.TimeAwareObservation(env, flatten=False)

    def spy(budget, module, observations, **options):
        measured.append(observations)
        return call(budget, module, observations, **options)

    measured, call = [], ActionBudget.__call__
    monkeypatch.setattr(ActionBudget, "__call__", spy)
    model = recurrent_model(make_vec_env(TASK, 3, 0, wrapper_class=counted), "MultiInputLstmPolicy")
    model.learn(66, callback=PublishCallback(fleet, no_broker, action_error=0.01))
    [(observations, starts)] = measured
    times = observations["time"][..., 0]
    assert times.shape == starts.shape == (4, 16)
    assert torch.equal(starts[:, 1:], times.diff() != 1)


def test_what_a_robot_cannot_run_ships_as_plain_tensors(fleet, no_broker, latest, caplog):
    def as_dict(env):
        space = gymnasium.spaces.Dict(state=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda state: {"state": state}, space)

    model = make_model(wrapper=as_dict, policy="MultiInputPolicy")
    model.learn(256, callback=PublishCallback(fleet, no_broker, action_error=0.01, robot=None))
    release = latest()
    assert "policy.json" not in release.files and "obs_mean.state" in release.weights
    assert 0 < release.metadata["action_error"] < 0.02
    assert "plain tensors" in caplog.text


def test_wrong_settings_stop_training_before_it_starts(fleet, no_broker, tmp_path):
    for task, folder, options, said in (
        ("CartPole-v1", fleet, {"action_error": 0.01}, "continuous"),
        (TASK, fleet, {"action_error": 0.01, "precision": "bf16"}, "only one"),
        (TASK, fleet, {"joints": ["hip", "knee"]}, "2 joints"),
        (TASK, fleet, {"every_s": -1}, "every_s"),
        (TASK, tmp_path / "nothing", {}, "nothing"),
    ):
        model = make_model(task=task)
        with pytest.raises(EdgePulseError, match=said):
            model.learn(128, callback=PublishCallback(folder, no_broker, **options))
        assert model.num_timesteps == 0


def test_a_release_that_fails_is_reported_and_training_goes_on(fleet, no_broker, caplog):
    callback = PublishCallback(fleet, no_broker, every_s=0, max_release_bytes=100)
    assert make_model().learn(384, callback=callback).num_timesteps == 384
    assert callback.receipt is None
    assert caplog.text.count("was not published") == 2  # the first, and the final


def test_random_first_weights_are_not_published(fleet, no_broker, latest):
    make_model(SAC, learning_starts=1000).learn(64, callback=PublishCallback(fleet, no_broker))
    assert latest() is None


@pytest.mark.parametrize(
    ("zip_name", "normaliser_name"),
    [("rl_model_{}_steps.zip", "rl_model_vecnormalize_{}_steps.pkl"), ("ppo.zip", "stats.pkl")],
)
def test_watch_never_ships_an_actor_without_its_own_normaliser(
    zip_name, normaliser_name, fleet, no_broker, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "edge_pulse")
    model, scratch = make_model(), tmp_path / "scratch.zip"
    with (
        Publisher(fleet, no_broker) as publisher,
        job_in(tmp_path / "logs", fleet, publisher, caplog) as job,
    ):
        job.watch()
        for step in (128, 256):
            model.learn(128, reset_num_timesteps=False).save(scratch)
            job.write(zip_name.format(step), scratch.read_bytes())
            assert job.run() == []
            model.get_vec_normalize_env().save(os.fspath(scratch))
            job.write(normaliser_name.format(step), scratch.read_bytes()[:500])
            assert job.run() == []
            job.write(normaliser_name.format(step), scratch.read_bytes())
            assert job.run() == [zip_name.format(step)]
            assert action_errors(model, publisher.latest).max() < 1e-4
    assert job.complaints() == []


def test_wrappers_that_a_robot_must_repeat_are_named(fleet, no_broker, caplog):
    make_model().learn(1, callback=PublishCallback(fleet, no_broker))
    assert "do not include" not in caplog.text
    wrappers = gymnasium.wrappers
    model = make_model(wrapper=lambda env: wrappers.NormalizeObservation(lopsided(env)))
    model.learn(1, callback=PublishCallback(fleet, no_broker))
    assert "do not include NormalizeObservation, RescaleAction," in caplog.text


def test_a_program_may_clear_the_receipt(fleet, no_broker):
    callback = PublishCallback(fleet, no_broker)
    make_model().learn(1, callback=callback)
    assert callback.receipt
    callback.receipt = None
    assert callback.receipt is None
