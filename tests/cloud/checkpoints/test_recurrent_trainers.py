"""Recurrent checkpoints of the real trainers act on a device as they do in the trainer."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from edge_pulse import Publisher
from edge_pulse.bundle.gates import check_release
from edge_pulse_cloud.checkpoints import ReadOptions, read_checkpoint
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.policies import load_policy
from support.watching import job_in

RecurrentPPO = pytest.importorskip("sb3_contrib").RecurrentPPO
RNNModel = pytest.importorskip("rsl_rl.models").RNNModel
TensorDict = pytest.importorskip("tensordict").TensorDict

EPISODES = np.random.default_rng(0).normal(1, 2, (2, 30, 3)).astype(np.float32)


def actions_of(policy):
    actions = []
    for episode in EPISODES:
        policy.reset()
        actions += map(policy, episode)
    return actions


def rsl_rl_actor(path, kind="lstm", layers=1, key="actor_state_dict"):
    """Saves one, and returns its actions."""

    def batch(rows):
        return TensorDict({"policy": torch.tensor(rows)}, [len(rows)])

    actor = RNNModel(
        *(batch(EPISODES[0]), {"actor": ["policy"]}, "actor", 2, [8, 8], "elu", True),
        distribution_cfg={"class_name": "GaussianDistribution"},
        rnn_type=kind,
        rnn_hidden_dim=12,
        rnn_num_layers=layers,
    ).requires_grad_(False)
    actor.update_normalization(batch(EPISODES[0]))
    for parameter in actor.parameters():
        parameter.normal_(std=0.4)
    torch.save({key: actor.state_dict(), "iter": 1}, path)
    actions = []
    for episode in EPISODES:
        actor.eval().reset()
        actions += [actor(batch(row[None]))[0].numpy() for row in episode]
    return np.array(actions)


@pytest.mark.parametrize("key", ["actor_state_dict", "student_state_dict"])
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_rsl_rl(kind, layers, key, tmp_path):
    torch.manual_seed(0)
    expected = rsl_rl_actor(tmp_path / "model_1.pt", kind, layers, key)
    checkpoint = read_checkpoint(tmp_path / "model_1.pt", ReadOptions(activation="elu"))
    np.testing.assert_allclose(actions_of(MlpPolicy(checkpoint)), expected, atol=1e-5)
    assert f"3{'-12' * layers}-8-8-2: standardize, {kind}," in checkpoint.notes[-1]


@pytest.mark.parametrize(
    ("use_sde", "settings"),
    [
        (False, {}),
        (False, {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5, "bias": False}}),
        (False, {"shared_lstm": True, "enable_critic_lstm": False, "net_arch": []}),
        (False, {"enable_critic_lstm": False, "activation_fn": torch.nn.ReLU}),
        (True, {"squash_output": True}),
    ],
)
def test_recurrent_ppo(use_sde, settings, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    settings = {"lstm_hidden_size": 12, "net_arch": [8], **settings}
    model = RecurrentPPO(
        "MlpLstmPolicy", env, 1e-3, 8, 8, 1, use_sde=use_sde, policy_kwargs=settings, seed=0
    ).learn(8)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_(std=0.5)
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "stats.pkl")
    expected, state = [], None
    for step, row in enumerate(env.normalize_obs(np.concatenate(EPISODES))):
        action, state = model.predict(row, state, np.array([step % 30 == 0]), deterministic=True)
        expected.append(action)
    checkpoint = read_checkpoint(tmp_path / "model.zip")
    np.testing.assert_allclose(actions_of(MlpPolicy(checkpoint)), expected, atol=1e-4)
    assert np.std(expected) > 0.01
    assert not any("critic" in name or "value" in name for name in checkpoint.weights)


def test_watch_publishes_each_with_the_settings_beside_it(fleet, no_broker, tmp_path, caplog):
    torch.manual_seed(0)
    caplog.set_level("INFO")
    with (
        Publisher(fleet, no_broker, precision="fp16") as publisher,
        job_in(tmp_path / "run", fleet, publisher, caplog) as job,
    ):
        job.write("params/agent.yaml", b"actor: {class_name: RNNModel, activation: elu}")
        job.watch()
        for name in ("model_1.pt", "model_2.pt"):
            expected = rsl_rl_actor(tmp_path / name)
            job.write(name, (tmp_path / name).read_bytes())
            assert job.run() == [name]
            check_release(publisher.latest, policy=(policy := load_policy(publisher.latest)))
            np.testing.assert_allclose(actions_of(policy), expected, atol=0.02)
        assert not job.complaints()
