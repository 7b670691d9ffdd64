from benchmarks.rllib_sync import loopback_ray  # first, since Ray reads its settings on import

# isort: split
import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from edge_pulse import EdgePulseError, Publisher, load_into
from edge_pulse_cloud.rllib import PublishCallback
from support.events import events_in
from support.following import actions_of, following, rms

SMALL = {"fcnet_hiddens": [32, 32]}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with loopback_ray():
        yield


@pytest.fixture
def build():
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


def base(config, env="Pendulum-v1", model=SMALL, **runners):
    config = config.environment(env).env_runners(**{"num_env_runners": 0} | runners)
    config = config.reporting(min_time_s_per_iteration=0)
    return config.rl_module(model_config=model).debugging(seed=0)


def ppo(**settings):
    sizes = {"train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 2}
    return base(PPOConfig(), **settings).training(**sizes, lr=0.003)


def filtered(**options):
    return {"env_to_module_connector": lambda *_: MeanStdFilter(**options)}


def trained(algorithm, iterations=2):
    for _ in range(iterations):
        algorithm.train()
    return algorithm


def latest(fleet, broker):
    with Publisher(fleet, broker) as publisher:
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
    runner.sample(num_timesteps=150, explore=False)
    assert np.std(sent) > 1e-3
    return np.array(seen), np.array(sent)


def errors_of(release, algorithm):
    seen, sent = played(algorithm)
    return actions_of(release, seen) - sent


def test_a_device_acts_as_a_runner_does_and_copies_do_not_publish(
    fleet, broker, enroll, build, tmp_path
):
    callback = PublishCallback(fleet, broker.url, every_s=3600)
    config = ppo(num_env_runners=1, create_local_env_runner=False, **filtered(clip_by_value=1.5))
    with following(fleet, broker, enroll("robot")) as held:
        algorithm = trained(build(config.callbacks(callback)), 3)
        seen, sent = played(algorithm)
        algorithm.save_to_path(tmp_path / "checkpoint")
        on_runners = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: [hasattr(each, "receipt") for each in runner._callbacks]
        )
        algorithm.stop()
        callback.close()
        release = held(callback)
    assert (release.version, release.metadata["step"]) == (2, 3)
    assert np.abs(actions_of(release, seen) - sent).max() < 1e-5
    assert on_runners == [[False]]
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


def test_a_function_makes_it_where_tune_runs_the_algorithm(fleet, no_broker, build):
    config = ppo().callbacks(lambda: PublishCallback(fleet, no_broker, every_s=0))
    algorithm = trained(build(cloudpickle.loads(cloudpickle.dumps(config))))
    algorithm.callbacks[0].close()
    assert latest(fleet, no_broker).version == 2


def sac():
    config = base(SACConfig(), **filtered())
    return config.training(
        num_steps_sampled_before_learning_starts=150, train_batch_size_per_learner=16
    )


class Lopsided(gym.Wrapper):
    """Its actions are smaller than a policy's outputs, so that their limits matter."""

    def __init__(self, _=None):
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(np.float32([-0.05]), np.float32([0.1]))


RUNNABLE = {
    "sac": sac,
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
    release = latest(fleet, no_broker)
    assert np.abs(errors_of(release, algorithm)).max() < 1e-5
    # SAC has not learnt anything after its first iteration.
    assert release.version == (1 if kind == "sac" else 2)


@pytest.mark.parametrize("kind", [APPOConfig, IMPALAConfig])
def test_asynchronous_algorithms_ship_the_learners_weights(kind, fleet, no_broker, build):
    with PublishCallback(fleet, no_broker, every_s=0) as callback:
        config = base(kind(), use_env_runner_state_server=False).callbacks(callback)
        config.learners(num_learners=0, num_aggregator_actors_per_learner=0)
        algorithm = build(config.training(train_batch_size_per_learner=50))
        first = algorithm.get_weights()["default_policy"]["pi.net.mlp.0.weight"]
        while callback.receipt is None or callback.receipt.version < 2:
            algorithm.train()
    release = latest(fleet, no_broker)
    assert not np.array_equal(release.weights["pi.net.mlp.0.weight"], first)
    seen, sent = played(algorithm, release)  # since the learner's thread has gone on meanwhile
    assert np.abs(actions_of(release, seen) - sent).max() < 1e-5


def test_a_budget_on_a_remote_runners_observations(fleet, no_broker, build):
    with PublishCallback(fleet, no_broker, every_s=0, action_error=0.02) as callback:
        model = {"fcnet_hiddens": [96, 96]}
        config = ppo(model=model, num_env_runners=1, **filtered()).training(lr=1e-4)
        algorithm = trained(build(config.callbacks(callback)), 4)
    release = latest(fleet, no_broker)
    assert 1e-4 < rms(errors_of(release, algorithm)) < 0.04
    assert callback.receipt.patch_bytes < sum(w.nbytes for w in release.weights.values()) / 10


class Clamped(DefaultPPOTorchRLModule):
    def _forward(self, batch, **options):
        return super()._forward({**batch, "obs": batch["obs"].clamp(-100, 100)}, **options)


def multi_agent():
    config = ppo(env=make_multi_agent("Pendulum-v1")).environment(env_config={"num_agents": 2})
    return config.multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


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
    plain = trained(build(ppo(**filtered()))).get_weights()
    with PublishCallback(fleet, no_broker, every_s=0, action_error=0.01) as callback:
        weights = trained(build(ppo(**filtered()).callbacks(callback))).get_weights()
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
