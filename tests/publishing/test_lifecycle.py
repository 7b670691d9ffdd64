"""Exits, signals, forks and careless callers."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from support.models import model, same_bits, trained
from support.waiting import wait_until

PRELUDE = """
import os, signal, sys, time, numpy as np
from edge_pulse import Publisher
publisher = Publisher(sys.argv[1], sys.argv[2])
"""


def script(body, *arguments):
    return [sys.executable, "-c", PRELUDE + body, *arguments]


@pytest.mark.parametrize("values", [100, 500_000], ids=["pushed", "fetched"])
def test_a_script_that_publishes_and_exits_reaches_an_online_device(fleet, enroll, broker, values):
    body = f"publisher.publish({{'w': np.random.default_rng(0).random({values}, 'f4')}})"
    with Subscriber(enroll("r"), broker.url) as subscriber:
        wait_until(lambda: subscriber.stats.bytes_sent)
        subprocess.run(script(body, fleet, broker.url), check=True)
        assert subscriber.wait(timeout=30).weights["w"].size == values


def test_a_script_that_ctrl_c_ends_does_not_wait_for_a_slow_device(fleet, enroll, broker):
    body = "publisher.publish({'w': np.random.default_rng(0).random(500_000, 'f4')})\n"
    with Subscriber(enroll("r"), broker.url, max_bytes_per_second=1000) as subscriber:
        wait_until(lambda: subscriber.stats.bytes_sent)
        command = script(body + "raise KeyboardInterrupt", fleet, broker.url)
        assert subprocess.run(command, capture_output=True, timeout=60).returncode != 0


def test_closing_from_a_signal_handler_lets_the_release_finish(fleet, no_broker):
    body = """
from edge_pulse import codec
encode = codec.encode
def interrupted(*arguments, **options):
    signal.raise_signal(signal.SIGTERM)
    return encode(*arguments, **options)
codec.encode = interrupted
signal.signal(signal.SIGTERM, lambda *_: publisher.close())
publisher.publish({"w": np.ones(3)})
"""
    subprocess.run(script(body, fleet, no_broker), check=True, timeout=60)
    with Publisher(fleet, no_broker) as publisher:
        assert publisher.latest.version == 1


def test_a_forked_worker_does_not_keep_a_dead_trainers_lease(fleet, enroll, broker):
    body = "if os.fork() == 0: print(os.getpid(), flush=True)\ntime.sleep(120)"
    with subprocess.Popen(script(body, fleet, broker.url), stdout=subprocess.PIPE) as trainer:
        worker = int(trainer.stdout.readline())
        trainer.kill()
    try:
        with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("r"), broker.url) as sub:
            publisher.publish(model())
            assert sub.wait(timeout=30).version == 1
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_lease_holder_on_another_broker_is_reported(fleet, broker, no_broker, caplog):
    with Publisher(fleet, no_broker), Publisher(fleet, broker.url):
        assert f"process {os.getpid()} sends" in caplog.text
        assert f"but through {no_broker}" in caplog.text


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_writing_to_a_release_spoils_no_later_one(fleet, enroll, broker, no_broker):
    robot, weights, frozen = enroll("r"), model(), {"frozen": np.ones(50, "f4")}
    with Publisher(fleet, broker.url) as publisher, Subscriber(robot, broker.url) as subscriber:
        for version in range(1, 7):
            weights = trained(weights, share=1)
            publisher.publish(weights | frozen)
            release = subscriber.wait(version - 1, timeout=float("inf"))
            assert same_bits(release.weights, weights | frozen)
            for careless in (release, publisher.latest):
                torch.from_numpy(careless.weights["frozen"]).mul_(2)
        assert subscriber.stats.snapshots == 1
    with Subscriber(robot, no_broker) as reopened:
        assert same_bits(reopened.current.weights, weights | frozen)


@pytest.mark.parametrize(
    "wrong", [{"fleet": None}, {"history_bytes": float("inf")}, {"history": 0}, {"chunk_bytes": 5}]
)
def test_a_wrong_argument_is_named(fleet, no_broker, wrong):
    with pytest.raises(EdgePulseError, match=repr(*wrong.values())):
        Publisher(**{"fleet": fleet, "broker": no_broker} | wrong)


def test_a_device_enrolled_in_a_new_fleet_starts_from_its_versions(fleet, enroll, broker, tmp_path):
    robot = enroll("r")
    init_fleet(tmp_path / "new")
    for folder, releases in ((fleet, 3), (tmp_path / "new", 1)):
        with (
            Publisher(folder, broker.url) as publisher,
            Subscriber(robot, broker.url) as subscriber,
        ):
            for seed in range(releases):
                receipt = publisher.publish(model(seed=seed))
            assert subscriber.wait(releases - 1, 30).digest == receipt.digest
        if folder == fleet:
            (robot / "device.key").unlink()
            enroll_device(tmp_path / "new", "r", robot)
