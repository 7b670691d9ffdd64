import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Publisher
from edge_pulse_cloud.rsl_rl import PublishCallback
from support.events import events_in
from support.following import actions_of, following, rms

OnPolicyRunner = pytest.importorskip("rsl_rl.runners").OnPolicyRunner
TensorDict = pytest.importorskip("tensordict").TensorDict

pytestmark = pytest.mark.usefixtures("one_torch_thread")
ROWS = np.random.default_rng(1).normal(2, 1, (40, 5)).astype(np.float32)


class Echo:
    """Rewards an action that repeats a part of the observation."""

    num_envs, num_actions, max_episode_length, device, cfg = 16, 2, 50, "cpu", None
    episode_length_buf = torch.zeros(16)

    def get_observations(self):
        self.state = 2 + torch.randn(16, 5)
        return TensorDict({"joints": self.state[:, :3], "command": self.state[:, 3:]}, [16])

    def step(self, actions):
        reward = -(actions - self.state[:, :2]).square().sum(1)
        return self.get_observations(), reward, torch.zeros(16, dtype=torch.bool), {}


def runner_of(clip_actions=None, **actor):
    torch.manual_seed(0)
    model = {"class_name": "MLPModel", "hidden_dims": [32, 32], "obs_normalization": True}
    noise = {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    groups = ["joints", "command"]
    settings = {"num_steps_per_env": 24, "save_interval": 100, "algorithm": {"class_name": "PPO"}}
    settings |= {"actor": model | noise | actor, "critic": dict(model)}
    env = Echo()
    env.clip_actions = clip_actions
    return OnPolicyRunner(env, settings | {"obs_groups": {"actor": groups, "critic": groups}})


def trainers_actions(runner):
    policy, rows = runner.get_inference_policy(), torch.tensor(ROWS)[:, None]
    with torch.inference_mode():
        policy.reset()
        steps = [TensorDict({"joints": x[:, :3], "command": x[:, 3:]}, [1]) for x in rows]
        return torch.cat([policy(step) for step in steps]).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "tanh", "clip_actions": 0.1},
        {"class_name": "RNNModel", "rnn_type": "lstm", "rnn_hidden_dim": 8},
    ],
)
def test_a_device_acts_as_the_last_iteration_does(settings, fleet, broker, enroll):
    runner, limit = runner_of(**settings), settings.get("clip_actions", np.inf)
    with following(fleet, broker, enroll("robot")) as held:
        with PublishCallback(fleet, broker.url, every_s=3600) as callback:
            runner.iteration_callbacks.append(callback)
            runner.learn(3)
        release = held(callback)
    assert (release.version, release.metadata["step"]) == (2, 2)  # the first, and the last
    assert (
        np.abs(actions_of(release, ROWS) - trainers_actions(runner).clip(-limit, limit)).max()
        < 1e-5
    )


def test_a_budget_makes_small_patches_and_leaves_training_alone(fleet, broker, enroll):
    plain = runner_of()
    plain.learn(4)
    runner = runner_of()
    with following(fleet, broker, enroll("robot")) as held:
        with PublishCallback(fleet, broker.url, every_s=0, action_error=0.02) as callback:
            runner.iteration_callbacks.append(callback)
            runner.learn(4)
        release = held(callback)
    assert np.array_equal(trainers_actions(plain), expected := trainers_actions(runner))
    assert 1e-4 < rms(actions_of(release, ROWS) - expected) < 0.03
    assert callback.receipt.patch_bytes < sum(w.nbytes for w in release.weights.values()) / 5


def test_a_failure_is_logged_and_training_goes_on(fleet, no_broker, monkeypatch, caplog):
    runner = runner_of()
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        runner.iteration_callbacks.append(callback)
        with monkeypatch.context() as broken:
            broken.setattr(Publisher, "publish", lambda *_, **__: 1 / 0)
            runner.learn(3)
        assert callback.receipt is None and len(events_in(caplog, "publish_failed")) == 1
    assert callback.receipt.version == 1  # tried again at the end


def test_an_actor_that_does_more_than_it_shows_is_not_offered_as_runnable(fleet, no_broker, caplog):
    runner = runner_of()
    runner.alg.get_policy().mlp[3] = torch.nn.Tanh()
    with PublishCallback(fleet, no_broker) as callback:
        runner.iteration_callbacks.append(callback)
        runner.learn(1)
    with Publisher(fleet, no_broker) as publisher:
        assert "policy.json" not in publisher.latest.files
    assert events_in(caplog, "plain_tensors")


def test_wrong_settings_raise_at_once(tmp_path, fleet, no_broker):
    with pytest.raises(EdgePulseError, match="pass only one"):
        PublishCallback(fleet, no_broker, action_error=0.01, precision="bf16")
    with pytest.raises(EdgePulseError, match="fleet"), PublishCallback(tmp_path / "no", no_broker):
        pass
