import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from edge_pulse import EdgePulseError, Publisher, load_into
from edge_pulse.keys.enrolment import enroll_trainer
from edge_pulse_cloud.rllib import PublishCallback
from support.events import events_in
from support.following import actions_of, following, rms
from support.history import last_source
from support.rllib_configs import SMALL, asynchronous, base, filtered, multi_agent, ppo, sac

pytestmark = pytest.mark.timeout(600)  # on a busy machine a runner takes a minute to start


def trained(algorithm, iterations=2):
    for _ in range(iterations):
        algorithm.train()
    return algorithm


def latest(fleet, broker, channel="default"):
    with Publisher(fleet, broker, channel) as publisher:
        return publisher.latest


class Recorded(gym.Wrapper):
    """Notes what passes between a runner and its environment."""

    def __init__(self, env, seen, sent):
        super().__init__(env)
        self.seen, self.sent = seen, sent

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        self.seen.append(self.observation.copy())
        self.sent.append(np.copy(action))
        self.observation, *rest = self.env.step(action)
        return self.observation, *rest


def played(algorithm, release=None):
    """An episode's start on a stock EnvRunner with the learner's weights, or a release's."""
    seen, sent = [], []
    config = algorithm.config.copy(copy_frozen=False).env_runners(num_env_runners=0)
    runner = SingleAgentEnvRunner(config=config.callbacks(None))
    runner.env.unwrapped.envs[0] = Recorded(runner.env.unwrapped.envs[0], seen, sent)
    state = algorithm.get_state(not_components="learner_group")
    runner.set_state(state.get("env_runner", state))
    runner.set_state({"rl_module": algorithm.get_weights()})
    if release:
        load_into(runner.module, release, strict=False)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    runner.sample(num_timesteps=40, explore=False)
    assert np.std(sent) > 1e-3
    return np.array(seen), np.array(sent)


def test_with_a_remote_runner_a_device_acts_as_it_does_exactly_or_within_a_budget(
    fleet, broker, enroll, build, tmp_path
):
    exact = PublishCallback(fleet, broker.url, every_s=3600)
    rounded = PublishCallback(fleet, broker.url, "rounded", every_s=0, action_error=0.02)
    runner = {"runners": 1, "create_local_env_runner": False, **filtered(clip_by_value=1.5)}
    config = ppo(lr=1e-4, batch=128, model={"fcnet_hiddens": [96, 96]}, **runner)
    with following(fleet, broker, enroll("robot")) as held:
        algorithm = trained(build(config.callbacks([exact, rounded])), 4)
        seen, sent = played(algorithm)
        algorithm.save_to_path(tmp_path / "checkpoint")
        on_runners = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: [hasattr(each, "receipt") for each in runner._callbacks]
        )
        algorithm.stop()
        release = held(exact)
    assert release.version == 2
    assert last_source(fleet) == ("RLlib PPO", 4, Path(algorithm.logdir).name)
    assert np.abs(actions_of(release, seen) - sent).max() < 1e-5

    release = latest(fleet, broker.url, "rounded")
    assert 1e-4 < rms(actions_of(release, seen) - sent) < 0.04
    assert rounded.receipt.patch_bytes < sum(w.nbytes for w in release.weights.values()) / 10

    assert on_runners == [[False, False]]  # so no copy can publish
    stored = [path.read_bytes() for path in (tmp_path / "checkpoint").rglob("*.pkl")]
    assert stored and not any(broker.url.encode() in data for data in stored)


def test_a_checkpoint_trains_on_and_publishes_only_with_the_config(
    fleet, no_broker, build, tmp_path, caplog
):
    with PublishCallback(fleet, no_broker) as callback:
        config = ppo().callbacks(callback)
        trained(build(config), 1).save_to_path(tmp_path / "checkpoint")
    trained(Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))).stop()
    assert len(events_in(caplog, "not_publishing")) == 1 and latest(fleet, no_broker).version == 1
    with callback:
        resumed = build(config)
        resumed.restore_from_path(tmp_path / "checkpoint")
        resumed.train()
    assert latest(fleet, no_broker).metadata["step"] == 2


def test_a_trials_last_policy_reaches_the_fleet_from_a_trainers_folder(fleet, broker, tmp_path):
    enroll_trainer(fleet, "gpu", folder := tmp_path / "gpu")
    url = broker.url
    config = ppo().callbacks(lambda: PublishCallback(folder, url, every_s=3600))
    run = tune.RunConfig(stop={"training_iteration": 3}, storage_path=str(tmp_path), verbose=0)
    with Publisher(fleet, url):
        [result] = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert last_source(fleet) == ("RLlib PPO", 3, Path(result.path).name)


def test_a_stop_after_an_exception_publishes_nothing_more(fleet, no_broker, build):
    algorithm = trained(build(ppo().callbacks(PublishCallback(fleet, no_broker, every_s=3600))))
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        algorithm.stop()
    assert latest(fleet, no_broker).metadata["step"] == 1


class Lopsided(gym.Wrapper):
    """Its actions are smaller than a policy's outputs, so that their limits matter."""

    def __init__(self, _=None):
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(np.float32([-0.05]), np.float32([0.1]))


RUNNABLE = {
    "sac": lambda: sac(learns_after=6, **filtered()),
    "rescaled": lambda: ppo(env=Lopsided, **filtered(de_mean_to_zero=False)),
    "clipped": lambda: ppo(env=Lopsided).environment(normalize_actions=False, clip_actions=True),
    "unlimited": lambda: ppo(env=Lopsided).environment(normalize_actions=False),
    "shared": lambda: ppo(
        model=SMALL
        | {"vf_share_layers": True, "free_log_std": True, "fcnet_activation": "swish"}
        | {"head_fcnet_hiddens": [16]}
    ),
    "lstm": lambda: ppo(model=SMALL | {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 8}),
}


@pytest.mark.parametrize("kind", RUNNABLE)
def test_default_modules_run_on_a_device(kind, fleet, no_broker, build):
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        algorithm = trained(build(RUNNABLE[kind]().callbacks(callback)))
    release, (seen, sent) = latest(fleet, no_broker), played(algorithm)
    assert np.abs(actions_of(release, seen) - sent).max() < 1e-5
    # SAC has not learnt anything after its first iteration.
    assert release.version == (1 if kind == "sac" else 2)


@pytest.mark.parametrize("kind", [APPOConfig, IMPALAConfig])
def test_asynchronous_algorithms_ship_the_learners_weights(kind, fleet, no_broker, build):
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        algorithm = build(asynchronous(kind()).callbacks(callback))
        first = algorithm.get_weights()["default_policy"]["pi.net.mlp.0.weight"]
        while callback.receipt is None or callback.receipt.version < 2:
            algorithm.train()
    release = latest(fleet, no_broker)
    assert not np.array_equal(release.weights["pi.net.mlp.0.weight"], first)
    seen, sent = played(algorithm, release)  # since the learner's thread has gone on meanwhile
    assert np.abs(actions_of(release, seen) - sent).max() < 1e-5


def test_a_first_update_that_is_under_way_does_not_count_as_training(fleet, no_broker, build):
    has_begun, may_go_on = threading.Event(), threading.Event()
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        config = asynchronous(APPOConfig()).training(broadcast_interval=100)  # so nothing waits
        algorithm = build(config.callbacks(callback))
        learner = algorithm.learner_group._learner
        learner.before_gradient_based_update = lambda **_: (has_begun.set(), may_go_on.wait())
        try:
            algorithm.train()
            assert has_begun.wait(60)
            algorithm.train()
        finally:
            may_go_on.set()
    assert callback.receipt is None


def test_weights_are_not_taken_in_the_middle_of_an_update(fleet, no_broker, build):
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        algorithm = build(asynchronous(APPOConfig()).callbacks(callback))
        learner, is_halfway = algorithm.learner_group._learner, threading.Event()
        learner.set_state({"weights_seq_no": 2})

        def update(*_):
            for tensor in learner.module["default_policy"].parameters():
                tensor.data.fill_(0.5)
                if not is_halfway.is_set():
                    is_halfway.set()
                    time.sleep(0.3)

        learner.get_optimizer().register_step_pre_hook(update)
        (thread := threading.Thread(target=learner.apply_gradients, args=({},))).start()
        assert is_halfway.wait(60)
        callback.on_train_result(algorithm=algorithm)
        thread.join()
    layers = [w for name, w in latest(fleet, no_broker).weights.items() if "mlp" in name]
    assert layers and all((w == 0.5).all() for w in layers)


class Clamped(DefaultPPOTorchRLModule):
    def _forward(self, batch, **options):
        return super()._forward({**batch, "obs": batch["obs"].clamp(-100, 100)}, **options)


PLAIN = {
    "Discrete": lambda: ppo(env="CartPole-v1"),
    "Clamped": lambda: ppo().rl_module(rl_module_spec=RLModuleSpec(Clamped)),
    "FlattenObservations": lambda: ppo(env_to_module_connector=lambda *_: FlattenObservations()),
    "LayerNorm": lambda: ppo(model=SMALL | {"fcnet_use_layernorm": True}),
    "multi-agent": multi_agent,
}


@pytest.mark.parametrize("reason", PLAIN)
def test_others_ship_as_plain_tensors(reason, fleet, no_broker, build, caplog):
    with PublishCallback(fleet, no_broker, action_error=0.01) as callback:
        algorithm = trained(build(PLAIN[reason]().callbacks(callback)))
    release, (warning,) = latest(fleet, no_broker), events_in(caplog, "plain_tensors")
    assert reason in warning.message and "policy.json" not in release.files
    for module, weights in algorithm.get_weights().items():
        name = "pi.net.mlp.0.weight"
        shipped = name if module == "default_policy" else f"{module}.{name}"
        assert np.array_equal(release.weights[shipped], weights[name])


def test_training_is_left_alone(fleet, no_broker, build):
    plain = trained(build(ppo(batch=64, **filtered()))).get_weights()
    with PublishCallback(fleet, no_broker, every_s=0, action_error=0.01) as callback:
        weights = trained(build(ppo(batch=64, **filtered()).callbacks(callback))).get_weights()
    assert callback.receipt.version == 2
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)


def test_a_failure_does_not_stop_training(fleet, no_broker, build, caplog, monkeypatch):
    with PublishCallback(fleet, no_broker, every_s=0, joints=["hip", "knee"]) as callback:
        trained(build(ppo().callbacks(callback)))
    assert "2 joints" in events_in(caplog, "publish_failed")[0].message and not callback.receipt
    caplog.clear()
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        algorithm = build(ppo().callbacks(callback))
        with monkeypatch.context() as broken:
            broken.setattr(algorithm, "get_module", lambda: 1 / 0)
            algorithm.train()
        algorithm.train()
    assert "ZeroDivisionError" in events_in(caplog, "publish_failed")[0].message
    assert latest(fleet, no_broker).metadata["step"] == 2


def test_a_wrong_fleet_raises(tmp_path, no_broker, build):
    with pytest.raises(EdgePulseError):
        build(ppo().callbacks(PublishCallback(tmp_path / "missing", no_broker))).train()


def test_the_old_api_stack_is_refused(fleet, no_broker, build):
    config = base(PPOConfig()).api_stack(False, False)
    with pytest.raises(EdgePulseError, match="old API stack"):
        build(config.callbacks(PublishCallback(fleet, no_broker)))
