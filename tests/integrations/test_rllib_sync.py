from benchmarks.rllib_sync import loopback_ray  # first, since Ray reads its settings on import

# isort: split
import ipaddress
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_env import make_multi_agent

from edge_pulse import EdgePulseError
from edge_pulse_cloud.rllib import sync_with_patches


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with loopback_ray():
        yield


@pytest.fixture
def build():
    built = []

    def build(config):
        built.append(config.build_algo())
        if built[-1].local_replay_buffer is not None:  # which RLlib leaves unseeded
            built[-1].local_replay_buffer.rng = np.random.default_rng(0)
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


def base(config, env="Pendulum-v1", runners=1):
    config = config.environment(env).env_runners(num_env_runners=runners)
    config = config.reporting(min_time_s_per_iteration=0)
    return config.rl_module(model_config={"fcnet_hiddens": [64, 64]}).debugging(seed=0)


def ppo(**settings):
    sizes = {"train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 2}
    return base(PPOConfig(), **settings).training(**sizes)


def patched(config):
    return config.copy(copy_frozen=False).callbacks(on_algorithm_init=sync_with_patches)


def counts_after(algorithm, iterations=1):
    """Runners report with their samples, so the last sync is not counted yet."""
    return [algorithm.train() for _ in range(iterations)][-1]["env_runners"].get("edge_pulse", {})


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_runners_hold_the_learners_weights(algorithm, group=None):
    group = group or algorithm.env_runner_group
    state = algorithm.learner_group.get_state(components="learner/rl_module", inference_only=True)
    learners = state["learner"]["rl_module"]
    held = group.foreach_env_runner(
        lambda runner: runner.module.get_state(inference_only=True), local_env_runner=False
    )
    assert len(held) == group.num_remote_workers()
    for weights in held:
        assert_same(weights, learners.get("default_policy", learners))


def filtered_ppo():
    return ppo().env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def sac():
    config = base(SACConfig()).reporting(min_sample_timesteps_per_iteration=8)
    return config.training(
        num_steps_sampled_before_learning_starts=4, train_batch_size_per_learner=8
    )


@pytest.mark.parametrize("config", [filtered_ppo, sac])
def test_training_is_bit_identical_to_stock(config, build):
    stock = build(config())
    first = stock.get_weights()["default_policy"]["pi.net.mlp.0.weight"]
    assert not counts_after(stock, 5)
    ours = build(patched(config()))
    counts = counts_after(ours, 5)
    assert_same(ours.get_weights(), stock.get_weights())
    assert not np.array_equal(ours.get_weights()["default_policy"]["pi.net.mlp.0.weight"], first)
    assert counts["whole_syncs"] == 1 and counts["patches"] >= 3
    assert counts["received_bytes"] < 0.85 * counts["dense_bytes"]


def test_runners_recover_from_a_missed_sync_and_from_a_kill(build):
    config = ppo(runners=2).fault_tolerance(delay_between_env_runner_restarts_s=0)
    algorithm = build(config)
    sync_with_patches(algorithm)
    sync_with_patches(algorithm)  # which changes nothing
    group = algorithm.env_runner_group
    counts = counts_after(algorithm, 3)
    assert (counts["whole_syncs"], counts["patches"]) == (2, 2)

    sync = group.sync_weights
    group.sync_weights = lambda **options: sync(**options, to_worker_indices=[1])
    algorithm.train()
    del group.sync_weights
    with pytest.raises(AssertionError):
        assert_runners_hold_the_learners_weights(algorithm)
    algorithm.train()
    assert_runners_hold_the_learners_weights(algorithm)
    counts = counts_after(algorithm)
    assert (counts["whole_syncs"], counts["patches"]) == (3, 6)

    def pids():
        return group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)

    killed, _ = pids()
    os.kill(killed, signal.SIGKILL)
    while not group.num_remote_worker_restarts():
        algorithm.train()
    assert killed not in pids()
    assert_runners_hold_the_learners_weights(algorithm)
    before = counts_after(algorithm)
    counts = counts_after(algorithm)
    assert (counts["whole_syncs"], counts["patches"]) == (4, before["patches"] + 2)
    assert_runners_hold_the_learners_weights(algorithm)

    # A base that has gone bad passes the first check, since its digest is remembered.
    def damage(runner):
        weight = next(w for w in runner._edge_pulse_base.values() if w.size > 1000)
        weight.base[0, 0] += 1

    group.foreach_env_runner(damage, local_env_runner=False, remote_worker_ids=[2])
    algorithm.train()
    assert_runners_hold_the_learners_weights(algorithm)
    assert counts_after(algorithm)["whole_syncs"] == 5

    for process in psutil.Process().children(recursive=True):
        listening = [c for c in connections_of(process) if c.status == psutil.CONN_LISTEN]
        for address in (ipaddress.ip_address(c.laddr.ip) for c in listening):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process


def connections_of(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_several_modules_and_evaluation_runners(build):
    config = ppo(env=make_multi_agent("Pendulum-v1")).environment(env_config={"num_agents": 2})
    config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda a, *_, **__: f"p{a}")
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1, evaluation_duration=1)
    algorithm = build(patched(config))
    for _ in range(3):
        result = algorithm.train()
        assert_runners_hold_the_learners_weights(algorithm)
        assert_runners_hold_the_learners_weights(algorithm, algorithm.eval_env_runner_group)
    for counted in result, result["evaluation"]:
        assert counted["env_runners"]["edge_pulse"]["patches"] == 1


def test_appo_takes_patches_only_when_weights_are_pushed(build):
    config = base(APPOConfig()).training(train_batch_size_per_learner=50)
    config.learners(num_learners=0, num_aggregator_actors_per_learner=0)
    algorithm = build(patched(config.copy().env_runners(use_env_runner_state_server=False)))
    while counts_after(algorithm).get("patches", 0) < 3:
        pass
    with pytest.raises(EdgePulseError, match="use_env_runner_state_server=False"):
        sync_with_patches(build(config.env_runners(num_env_runners=0)))
