import ipaddress
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig

from edge_pulse import EdgePulseError
from edge_pulse_cloud.rllib import sync_with_patches
from support.rllib_configs import asynchronous, base, filtered, multi_agent, ppo, sac

pytestmark = pytest.mark.timeout(600)  # on a busy machine a runner takes a minute to start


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


def trained_beside_stock(config, build):
    stock = build(config)
    first = stock.get_weights()["default_policy"]["pi.net.mlp.0.weight"]
    assert not counts_after(stock, 5)
    theirs = stock.get_weights()
    stock.stop()
    ours = build(patched(config))
    sync_with_patches(ours)  # a second time, which changes nothing
    counts = counts_after(ours, 5)
    assert_same(ours.get_weights(), theirs)
    assert not np.array_equal(theirs["default_policy"]["pi.net.mlp.0.weight"], first)
    assert counts["whole_syncs"] == 1 and counts["patches"] >= 3
    assert counts["received_bytes"] < 0.85 * counts["dense_bytes"]
    return ours


def test_sac_is_bit_identical_to_stock(build):
    trained_beside_stock(sac(learns_after=4, runners=1), build)


def test_ppo_is_bit_identical_to_stock_and_its_runner_recovers(build, monkeypatch):
    config = ppo(lr=5e-5, runners=1, **filtered())
    config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    algorithm = trained_beside_stock(config, build)
    group = algorithm.env_runner_group

    def assert_recovered(whole_syncs):
        assert_runners_hold_the_learners_weights(algorithm)
        before, counts = counts_after(algorithm), counts_after(algorithm)
        assert (counts["whole_syncs"], counts["patches"]) == (whole_syncs, before["patches"] + 1)
        assert_runners_hold_the_learners_weights(algorithm)

    with monkeypatch.context() as missing:  # as when RLlib skips a busy runner
        missing.setattr(group._worker_manager, "foreach_actor_async", lambda *_, **__: 0)
        algorithm.train()
    with pytest.raises(AssertionError):
        assert_runners_hold_the_learners_weights(algorithm)
    algorithm.train()
    assert_recovered(whole_syncs=2)

    def pids():
        return group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)

    [killed] = pids()
    os.kill(killed, signal.SIGKILL)
    while not group.num_remote_worker_restarts():
        algorithm.train()
    assert killed not in pids()
    assert_recovered(whole_syncs=3)

    # A base that has gone bad passes the first check, since its digest is remembered.
    def damage(runner):
        weight = next(w for w in runner._edge_pulse_base.values() if w.size > 1000)
        weight.base[0, 0] += 1

    group.foreach_env_runner(damage, local_env_runner=False)
    algorithm.train()
    assert_recovered(whole_syncs=4)

    for process in psutil.Process().children(recursive=True):
        listening = [c for c in connections_of(process) if c.status == psutil.CONN_LISTEN]
        for address in (ipaddress.ip_address(c.laddr.ip) for c in listening):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process


def connections_of(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_several_modules_on_an_evaluation_runner(build):
    config = multi_agent().evaluation(evaluation_interval=1, evaluation_num_env_runners=1)
    config.evaluation(evaluation_duration=4, evaluation_duration_unit="timesteps")
    algorithm = build(patched(config))
    for _ in range(3):
        result = algorithm.train()
        assert_runners_hold_the_learners_weights(algorithm, algorithm.eval_env_runner_group)
    assert result["evaluation"]["env_runners"]["edge_pulse"]["patches"] >= 1


def test_appo_takes_patches_only_when_weights_are_pushed(build):
    algorithm = build(patched(asynchronous(APPOConfig(), runners=1)))
    while counts_after(algorithm).get("patches", 0) < 3:
        pass
    with pytest.raises(EdgePulseError, match="use_env_runner_state_server=False"):
        sync_with_patches(build(base(APPOConfig())))
