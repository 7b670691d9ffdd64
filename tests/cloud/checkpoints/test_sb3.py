import base64
import json
import os
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from edge_pulse import EdgePulseError
from edge_pulse_cloud.checkpoints import IncompleteError, ReadOptions, read_checkpoint
from edge_pulse_device.mlp import MlpPolicy

LOW, HIGH = np.float32([-0.3, 1.0, -4.0]), np.float32([2.0, 1.5, 0.1])
# The later rows lie far enough out to saturate the normaliser.
OBSERVATIONS = np.random.default_rng(0).normal(size=(200, 5)) * np.geomspace(1, 300, 200)[:, None]


class Task(gym.Env):
    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or Box(-np.inf, np.inf, (5,), np.float64)
        self.action_space = actions or Box(LOW, HIGH)
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def model_of(algorithm, task=None, policy="MlpPolicy", normalize=None, use_sde=False, **settings):
    env = DummyVecEnv([lambda: task or Task()])
    env = env if normalize is None else VecNormalize(env, **normalize)
    sizes = {PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, A2C: {}}
    options = sizes.get(algorithm, {"buffer_size": 16}) | ({"use_sde": True} if use_sde else {})
    settings = {"net_arch": [16, 8], **settings}
    return algorithm(policy, env, policy_kwargs=settings, seed=0, device="cpu", **options)


def assert_acts_like(model, checkpoint):
    observations = OBSERVATIONS.astype(np.float32)
    wrapper = model.get_vec_normalize_env()
    inputs = wrapper.normalize_obs(observations) if wrapper else observations
    expected = model.predict(inputs, deterministic=True)[0]
    policy = MlpPolicy(checkpoint)
    np.testing.assert_allclose([policy(row) for row in observations], expected, rtol=0, atol=1e-4)
    return expected


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((algorithm, {}) for algorithm in (PPO, A2C, SAC, TD3, DDPG)),
        (PPO, {"use_sde": True}),
        (PPO, {"use_sde": True, "squash_output": True}),
        (PPO, {"net_arch": {"pi": [], "vf": [4]}}),
        (A2C, {"activation_fn": torch.nn.GELU, "share_features_extractor": False}),
        (SAC, {"use_sde": True}),
        (SAC, {"use_sde": True, "clip_mean": 0.5}),
        (SAC, {"use_sde": True, "clip_mean": 0.0}),
        (TD3, {"activation_fn": torch.nn.LeakyReLU}),
    ],
)
@pytest.mark.parametrize("normalize", [None, {"clip_obs": 7.0, "epsilon": 1e-2}])
def test_device_actions_equal_sb3s(algorithm, settings, normalize, tmp_path):
    model = model_of(algorithm, normalize=normalize, **settings).learn(8)
    with torch.no_grad():  # A fresh actor stays near zero, and would never reach its limits.
        for parameter in model.policy.parameters():
            parameter.normal_(std=0.4)
    model.save(tmp_path / "model.zip")
    if normalize:
        model.env.save(tmp_path / "stats.pkl")
    checkpoint = read_checkpoint(tmp_path / "model.zip")
    actions = assert_acts_like(model, checkpoint)
    assert ((actions > LOW) & (actions < HIGH)).any()
    assert not any("critic" in name or "value" in name for name in checkpoint.weights)
    assert checkpoint.metadata == {"step": model.num_timesteps}


@pytest.fixture(scope="module")
def normalised():
    return model_of(PPO, normalize={}).learn(8)


@pytest.mark.parametrize(
    "place", ["Task-v0/vecnormalize.pkl", "vec_normalize.pkl", "Task-v0_vecnormalize.pkl"]
)
def test_the_normaliser_is_found_in_its_usual_places(place, normalised, tmp_path):
    normalised.save(tmp_path / "Task-v0.zip")
    (tmp_path / "other.zip").touch()
    (tmp_path / "other_vecnormalize.pkl").touch()
    with pytest.raises(IncompleteError, match="--normalizer"):
        read_checkpoint(tmp_path / "Task-v0.zip")
    (tmp_path / place).parent.mkdir(exist_ok=True)
    normalised.env.save(tmp_path / place)
    assert_acts_like(normalised, read_checkpoint(tmp_path / "Task-v0.zip"))


def test_two_possible_normalisers_are_not_guessed_between(normalised, tmp_path):
    path = tmp_path / "model.zip"
    normalised.save(path)
    normalised.env.save(tmp_path / "a.pkl")
    normalised.env.save(tmp_path / "b.pkl")
    with pytest.raises(EdgePulseError, match=r"a\.pkl, b\.pkl"):
        read_checkpoint(path)
    assert_acts_like(normalised, read_checkpoint(path, ReadOptions(normalizer=tmp_path / "b.pkl")))
    assert "obs_mean" not in read_checkpoint(path, ReadOptions(normalizer="none")).weights


def test_each_numbered_checkpoint_gets_its_own_normaliser(tmp_path):
    model = model_of(TD3, normalize={})
    model.learn(8, CheckpointCallback(4, str(tmp_path), save_vecnormalize=True))
    first = VecNormalize.load(tmp_path / "rl_model_vecnormalize_4_steps.pkl", model.env.venv)
    weights = read_checkpoint(tmp_path / "rl_model_4_steps.zip").weights
    assert (weights["obs_mean"] == first.obs_rms.mean).all()
    (tmp_path / "rl_model_vecnormalize_8_steps.pkl").unlink()
    with pytest.raises(IncompleteError, match="vecnormalize_8_steps"):
        read_checkpoint(tmp_path / "rl_model_8_steps.zip")


@pytest.mark.parametrize("normalize", [None, {"norm_obs": False}])
def test_raw_observations_stay_raw_despite_a_file_beside_them(normalize, normalised, tmp_path):
    model = model_of(PPO, normalize=normalize).learn(8)
    model.save(tmp_path / "model.zip")
    (model if normalize else normalised).env.save(tmp_path / "vecnormalize.pkl")
    assert_acts_like(model, read_checkpoint(tmp_path / "model.zip"))


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


class Swish(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"task": Task(actions=Discrete(3))}, "discrete"),
        ({"task": Task(Dict(a=Box(0, 1, (2,)))), "policy": "MultiInputPolicy"}, "Dict"),
        ({"task": Task(Box(0, 255, (1, 36, 36), np.uint8)), "policy": "CnnPolicy"}, "images"),
        ({"features_extractor_class": Doubling}, "custom features extractor"),
        ({"activation_fn": Swish}, "activation"),
        ({"activation_fn": lambda: torch.nn.LeakyReLU(0.2)}, "activation"),
    ],
)
def test_what_cannot_be_run_ships_as_plain_tensors_with_the_reason(settings, reason, tmp_path):
    model_of(PPO, **settings).save(tmp_path / "model.zip")
    checkpoint = read_checkpoint(tmp_path / "model.zip")
    assert not checkpoint.files
    assert reason in checkpoint.notes[-1]
    assert "action_net.weight" in checkpoint.weights
    assert "value_net.weight" not in checkpoint.weights


def test_a_goal_conditioned_model_is_named_as_one(tmp_path):
    env = BitFlippingEnv(4, continuous=True)
    model = SAC("MultiInputPolicy", env, buffer_size=16, replay_buffer_class=HerReplayBuffer)
    model.save(tmp_path / "model.zip")
    checkpoint = read_checkpoint(tmp_path / "model.zip")
    assert not checkpoint.files
    assert "goal-conditioned" in checkpoint.notes[-1] and "desired_goal" in checkpoint.notes[-1]


def test_so_is_one_of_sb3_1_0_whose_space_is_a_box_and_whose_normaliser_a_dict(tmp_path):
    model, path = model_of(SAC), tmp_path / "model.zip"
    model.goal_selection_strategy = "future"  # as HER.save sets it
    model.save(path)
    assert any("goal-conditioned" in note for note in read_checkpoint(path).notes)
    goal = Box(-1, 1, (2,))
    space = Dict(observation=Box(-1, 1, (3,)), achieved_goal=goal, desired_goal=goal)
    VecNormalize(DummyVecEnv([lambda: Task(space)])).save(tmp_path / "vecnormalize.pkl")
    checkpoint = read_checkpoint(path)
    assert not checkpoint.files and "goal-conditioned" in checkpoint.notes[-1]
    assert "obs_mean.desired_goal" in checkpoint.weights


def test_an_off_policy_model_of_images_is_not_called_damaged(tmp_path):
    task = Task(Box(0, 255, (36, 36, 3), np.uint8))
    model_of(SAC, task, "CnnPolicy").learn(2).save(tmp_path / "model.zip")
    assert "images" in read_checkpoint(tmp_path / "model.zip").notes[-1]


def test_frames_stacked_after_the_normaliser_get_their_own_remedy(tmp_path):
    env = VecNormalize(DummyVecEnv([Task]))
    PPO("MlpPolicy", VecFrameStack(env, 3)).save(tmp_path / "model.zip")
    env.save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(EdgePulseError, match="stacks 3 normalised frames, pass --normalizer none"):
        read_checkpoint(tmp_path / "model.zip")


class Joints(Box):
    pass


def test_a_subclass_of_box_is_not_called_discrete(tmp_path):
    model = model_of(PPO, Task(actions=Joints(LOW, HIGH)))
    model.save(tmp_path / "model.zip")
    assert_acts_like(model, read_checkpoint(tmp_path / "model.zip"))


def test_the_default_activation_of_a_dict_policy_is_known(tmp_path):
    model_of(PPO, Task(Dict(a=Box(0, 1, (2,)))), "MultiInputPolicy").save(tmp_path / "model.zip")
    assert read_checkpoint(tmp_path / "model.zip", ReadOptions(activation="tanh")).weights


def test_the_activation_option_names_a_custom_class_and_overrules_no_other(tmp_path):
    path, options = tmp_path / "model.zip", ReadOptions(activation="swish")
    model = model_of(PPO, activation_fn=Swish)
    model.save(path)
    assert_acts_like(model, read_checkpoint(path, options))
    model_of(PPO).save(path)
    with pytest.raises(EdgePulseError, match="trained with tanh"):
        read_checkpoint(path, options)


def test_payloads_in_the_zip_and_the_normaliser_are_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = model_of(PPO, normalize={})
    model.env.extra = Payload()
    model.env.save(tmp_path / "vecnormalize.pkl")
    model.save(tmp_path / "clean.zip")
    with (
        zipfile.ZipFile(tmp_path / "clean.zip") as clean,
        zipfile.ZipFile(tmp_path / "model.zip", "w") as changed,
    ):
        data = json.loads(clean.read("data"))
        pickled = pickle.dumps({"optimizer_class": Payload()})
        data["policy_kwargs"] = {":serialized:": base64.b64encode(pickled).decode()}
        changed.writestr("data", json.dumps(data))
        changed.writestr("policy.pth", clean.read("policy.pth"))
    assert_acts_like(model, read_checkpoint(tmp_path / "model.zip"))
    assert not (tmp_path / "ran").exists()


def test_a_zip_cut_after_one_of_its_inner_zips_is_incomplete(normalised, tmp_path):
    path = tmp_path / "model.zip"
    normalised.save(path)
    with zipfile.ZipFile(path) as archive:
        end = archive.getinfo("policy.optimizer.pth").header_offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(IncompleteError):
        read_checkpoint(path)


def float32_task(low, high):
    """Its normalised observations have the dtype of its raw ones."""
    return Task(Box(low, high, (5,), np.float32))


def test_an_off_policy_model_that_saw_values_outside_its_space_needs_a_normaliser(tmp_path):
    model_of(SAC, float32_task(50, 60), normalize={}).learn(8).save(tmp_path / "model.zip")
    with pytest.raises(IncompleteError, match="trained under VecNormalize"):
        read_checkpoint(tmp_path / "model.zip")


@pytest.mark.parametrize("name", ["final.zip", "best/best_model.zip"])
def test_an_off_policy_model_is_not_shipped_bare_from_a_normalised_run(name, tmp_path):
    model = model_of(SAC, float32_task(-20, 20), normalize={})
    model.learn(8, CheckpointCallback(4, str(tmp_path), save_vecnormalize=True))
    (tmp_path / "best").mkdir()
    model.save(tmp_path / name)
    with pytest.raises(IncompleteError, match=r"no normaliser of its own.*--normalizer"):
        read_checkpoint(tmp_path / name)
    model.env.save((tmp_path / name).with_name("vecnormalize.pkl"))
    assert_acts_like(model, read_checkpoint(tmp_path / name))


def test_an_off_policy_model_does_not_take_another_runs_normaliser(tmp_path):
    model_of(SAC, float32_task(50, 60), normalize={}).learn(8).env.save(tmp_path / "stats.pkl")
    model_of(SAC, float32_task(50, 60)).learn(8).save(tmp_path / "model.zip")
    with pytest.raises(EdgePulseError, match="another run's"):
        read_checkpoint(tmp_path / "model.zip")


def test_a_normaliser_from_later_in_the_run_is_warned_of(tmp_path):
    model, path = model_of(PPO, normalize={}).learn(32), tmp_path / "best_model.zip"
    model.save(path)
    model.env.save(tmp_path / "vecnormalize.pkl")
    assert "warning" not in read_checkpoint(path).notes[1]
    model.learn(32, reset_num_timesteps=False).env.save(tmp_path / "vecnormalize.pkl")
    assert "it has seen 65 observations and the model 32" in read_checkpoint(path).notes[1]
