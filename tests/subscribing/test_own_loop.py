"""A Subscriber inside the user's own control loop."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Publisher, Release, Subscriber, load_into
from support.models import model, same_bits, trained
from support.waiting import wait_until

WAIT_S = 60


def rejections(caplog):
    return [r.fields for r in caplog.records if getattr(r, "event", "") == "device_rejected"]


def taken(publisher, subscriber, weights):
    version = publisher.publish(weights).version
    subscriber.wait(version - 1, WAIT_S)
    return subscriber.take()


def test_a_release_is_prepared_off_the_loop_and_taken_once(fleet, enroll, broker):
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("r"), broker.url, prepare=lambda _: threading.get_ident()) as subscriber,
    ):
        assert subscriber.take() is None
        release = taken(publisher, subscriber, model())
        assert release.prepared not in (None, threading.get_ident())
        assert subscriber.take() is None
        publisher.publish(model(seed=1))
        assert taken(publisher, subscriber, model(seed=2)).version == 3


def test_a_rejection_falls_back_reaches_the_cloud_and_outlasts_a_restart(
    fleet, enroll, broker, no_broker, caplog
):
    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher:
        with Subscriber(robot, broker.url) as subscriber:
            good = taken(publisher, subscriber, model())
            subscriber.reject(taken(publisher, subscriber, model(seed=1)), "it fell\x1b[2J")
            assert subscriber.take() is good
            wait_until(lambda: rejections(caplog))
        with Subscriber(robot, no_broker) as offline:
            assert same_bits(offline.current.weights, model())
        with Subscriber(robot, broker.url) as subscriber:
            publisher.publish(model(seed=1))  # the same content under another version
            wait_until(lambda: subscriber.stats.patches == 1)
            assert subscriber.current.version == 1
            assert taken(publisher, subscriber, trained(model(seed=1))).version == 4
            assert subscriber.stats.snapshots == 0
    assert rejections(caplog) == [{"device": "r", "version": 2, "reason": "it fell\x1b[2J"}]
    assert "\x1b" not in caplog.messages[-1] + "".join(caplog.messages)


def test_the_confirmed_release_is_the_fallback_however_old(fleet, enroll, broker, no_broker):
    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher, Subscriber(robot, broker.url) as subscriber:
        subscriber.confirm(taken(publisher, subscriber, model()))
        for seed in range(1, 9):  # enough whole new models to turn the store over
            taken(publisher, subscriber, model(seed=seed))
    with Subscriber(robot, no_broker) as offline:
        offline.reject(offline.take(), "too hot")
        assert same_bits(offline.wait(timeout=WAIT_S).weights, model())
    with Subscriber(robot, no_broker) as offline:
        assert offline.current.version == 1


def test_rejecting_the_only_release_leaves_none(fleet, enroll, broker):
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("r"), broker.url) as subscriber,
    ):
        subscriber.reject(taken(publisher, subscriber, model()), "no")
        assert subscriber.current is subscriber.take() is None
        assert taken(publisher, subscriber, model(seed=1)).version == 2


def test_a_refusal_made_offline_reaches_the_cloud_later(fleet, enroll, broker, no_broker, caplog):
    def refuse(_):
        raise ValueError("é" * 5000)

    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher:
        with Subscriber(robot, broker.url) as subscriber:
            taken(publisher, subscriber, model())
        Subscriber(robot, no_broker, prepare=refuse).close()
        with Subscriber(robot, broker.url):
            wait_until(lambda: rejections(caplog))
    assert rejections(caplog) == [{"device": "r", "version": 1, "reason": "é" * 300}]


def test_a_damaged_note_of_a_rejection_has_a_spare(fleet, enroll, broker, no_broker, caplog):
    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher, Subscriber(robot, broker.url) as subscriber:
        taken(publisher, subscriber, model())
        subscriber.reject(taken(publisher, subscriber, model(seed=1)), "no")
    next(robot.rglob("verdicts")).write_bytes(b"rot")
    with Subscriber(robot, no_broker) as offline:
        assert offline.current.version == 1
    assert "verdicts in" in caplog.text


def test_a_release_that_crashes_the_process_at_each_boot_is_given_up(
    fleet, enroll, broker, no_broker
):
    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher, Subscriber(robot, broker.url) as subscriber:
        taken(publisher, subscriber, model())
        taken(publisher, subscriber, model(seed=1))
    script = (
        "import os, sys, edge_pulse\n"
        "crash = lambda release: release.version == 2 and os._exit(99)\n"
        "with edge_pulse.Subscriber(*sys.argv[1:], prepare=crash) as subscriber:\n"
        "    sys.exit(subscriber.current.version)"
    )
    command = [sys.executable, "-c", script, robot, no_broker]
    assert [subprocess.run(command).returncode for _ in range(5)] == [99, 99, 99, 1, 1]


def test_a_rejection_is_stored_while_another_release_is_being_prepared(fleet, enroll, broker):
    robot, entered, may_finish = enroll("r"), threading.Event(), threading.Event()

    def prepare(release):
        if release.version == 2:
            entered.set()
            may_finish.wait()

    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(robot, broker.url, prepare=prepare) as subscriber,
    ):
        first = taken(publisher, subscriber, model())
        publisher.publish(model(seed=1))
        try:
            assert entered.wait(WAIT_S)
            subscriber.reject(first, "no")
            wait_until(lambda: list(robot.rglob("verdicts")))
        finally:
            may_finish.set()


def network(width=4):
    return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width)).eval()


@pytest.mark.parametrize(("precision", "prefix"), [("exact", ""), ("bf16", "module._orig_mod.")])
def test_a_release_loads_into_a_live_module(fleet, no_broker, precision, prefix):
    trainer, robot = network(), network()
    trainer[1].num_batches_tracked += 7
    parameter = robot[0].weight
    with Publisher(fleet, no_broker, precision=precision) as publisher:
        publisher.publish({prefix + name: value for name, value in trainer.state_dict().items()})
        load_into(robot, publisher.latest)
    expected = trainer[0].weight if precision == "exact" else trainer[0].weight.bfloat16().float()
    assert robot[0].weight is parameter
    assert torch.equal(parameter, expected)
    assert robot[1].num_batches_tracked == 7
    robot(torch.ones(2, 3)).sum().backward()  # still a module that can be trained


def test_a_release_that_does_not_fit_changes_nothing():
    robot = network()
    before = {name: value.clone() for name, value in robot.state_dict().items()}
    weights = {"0.weight": np.ones((4, 3), "f4"), "0.bias": np.ones(5, "f4")}
    with pytest.raises(EdgePulseError, match=r"0.bias is \(5,\) in the release and \(4,\) here"):
        load_into(robot, Release(1, "", weights, {}, {}), strict=False)
    del weights["0.bias"]
    with pytest.raises(EdgePulseError, match=r"the release lacks 0\.bias"):
        load_into(robot, Release(1, "", weights, {}, {}))
    assert all(torch.equal(value, before[name]) for name, value in robot.state_dict().items())
    load_into(robot, Release(1, "", weights, {}, {}), strict=False)
    assert robot[0].weight.eq(1).all()
