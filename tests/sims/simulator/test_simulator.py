"""The simulator itself: it passes the real code, and catches broken code."""

import json
import os
import subprocess
import sys
from math import inf

import pytest

from edge_pulse import Publisher
from edge_pulse.cli.main import main
from edge_pulse.disk import FileLock
from edge_pulse.protocol import download
from edge_pulse.protocol.device import heads as heads
from edge_pulse.protocol.device import receiver
from edge_pulse.publishing.core import PublisherCore
from edge_pulse.publishing.service import Service
from edge_pulse.rollouts.comparison import Comparison
from edge_pulse.rollouts.stages import Step
from edge_pulse.subscribing import release_store as device
from edge_pulse.subscribing import sync
from edge_pulse_sims.simulator.chaos import run_seed
from edge_pulse_sims.simulator.disk import SimulatedDisk
from support.models import model, trained


def simulate(*arguments, **environment):
    command = [sys.executable, "-m", "edge_pulse", "simulate", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, env=os.environ | environment, check=True)
    return json.loads(done.stdout)


@pytest.mark.timeout(400)
def test_150_seeds_pass_and_exercise_the_recovery_paths():
    result = simulate("--seeds", "150")
    assert result["failed"] == {}
    for event in (
        *("link_slow", "link_recovered", "store_error", "store_damaged", "foreign_head", "unsent"),
        *("rollout_promoted", "rollout_rolled_back", "trust_changed", "foreign_trust"),
        "reports_damaged",
    ):
        assert result["counts"][event] > 0


@pytest.mark.parametrize("seed", [366, 945])
def test_a_seed_that_once_failed_passes(seed):
    first, second = run_seed(seed), run_seed(seed)
    assert (first.violation, first.trace) == (None, second.trace)


def test_a_seed_replays_exactly_in_another_process():
    assert simulate("--seed", "7", PYTHONHASHSEED="1")["trace"] == run_seed(7).trace
    assert run_seed(7).trace != run_seed(8).trace


def no_base_check(patch):
    def any_download(self):
        return min(self._downloads.values(), key=lambda d: d.missing_bytes, default=None)

    patch.setattr(receiver.Receiver, "_best_download", any_download)


def no_fsync(patch):
    patch.setattr(SimulatedDisk, "sync", lambda *_: None)


def no_fsync_of_the_folder(patch):
    patch.setattr(SimulatedDisk, "sync_names", lambda *_: None)


def no_retry(patch):
    patch.setattr(download.FetchWindow, "_silent_at", inf)


def no_result_check(patch):
    patch.setattr(sync, "apply_all", lambda base, *rest: base or device.apply_all(base, *rest))


def no_order_check(patch):
    patch.setattr(heads.Heads, "is_new", lambda self, head: head != self.accepted)


def lease_for_everyone(patch):
    patch.setattr(FileLock, "acquire", lambda *_: True)


def standby_leaves_at_once(patch):
    leave = PublisherCore.leave
    patch.setattr(
        PublisherCore, "leave", lambda core, *rest: not core.service or leave(core, *rest)
    )


def promotes_without_episodes(patch):
    patch.setattr(Step, "_lack", lambda _: None)
    patch.setattr("edge_pulse.rollouts.stages._returns", str)


def blind_to_worse_returns(patch):
    patch.setattr(Comparison, "log_odds", lambda *_, **__: inf)


def blind_to_new_keys(patch):
    patch.setattr(Service, "_has_current_keys", True)


def adopts_no_trust_list(patch):
    patch.setattr(Service, "_adopt", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (no_base_check, "cannot apply"),
        (no_fsync, "booted without"),
        (no_fsync_of_the_folder, "booted without"),
        (no_retry, "did not converge"),
        (no_result_check, "never published"),
        (no_order_check, "accepted head fell"),
        (lease_for_everyone, "both send"),
        (standby_leaves_at_once, "was never sent"),
        (promotes_without_episodes, "no device had tried it"),
        (blind_to_worse_returns, "it does worse"),
        (blind_to_new_keys, "keys that have been replaced"),
        (adopts_no_trust_list, "did not adopt"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    first = {no_retry: 100, standby_leaves_at_once: 50}.get(plant, 0)  # few seeds catch these
    violations = (run_seed(seed).violation or "" for seed in range(first, first + 300))
    assert any(symptom in violation for violation in violations)


def test_the_cost_of_a_fleets_own_releases(fleet, no_broker, capsys):
    weights, sizes = model(50_000), []
    with Publisher(fleet, no_broker) as publisher:
        for _ in range(11):
            sizes.append(publisher.publish(weights := trained(weights, share=0.1)).patch_bytes)
    assert main(["simulate", "--link", "all", "--fleet", str(fleet), "--json"]) == 0
    costs = {c["link"]: c for c in map(json.loads, capsys.readouterr().out.splitlines())}
    assert costs["wifi"]["releases"] == 10
    assert costs["wifi"]["bytes_down_per_release"] == pytest.approx(sum(sizes[1:]) / 10, rel=0.1)
    assert costs["narrowband"]["first_boot_s"] > 8 * sizes[0] / 64e3 > costs["wifi"]["first_boot_s"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--loss 0.3", "add --link"),
        ("--seeds 0", "--seeds"),
        ("--link LTE --loss 30", "--loss"),
        ("--link lte --parameters -5", "--parameters"),
        ("--link lte --fleet nowhere", "edge-pulse init"),
    ],
)
def test_bad_options_are_explained(arguments, complaint):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        simulate(*arguments.split())
    assert complaint in raised.value.stderr.decode().splitlines()[-1]
