from types import SimpleNamespace

import ml_dtypes
import pytest
import torch
from lerobot.rl import actor, learner

from benchmarks.lerobot_sac import acted, new_algorithm, new_trainer, policy_config
from edge_pulse import EdgePulseError, Publisher, load_into
from edge_pulse_cloud.lerobot import ActorSubscriber, PublishCallback
from support.events import events_in
from support.waiting import wait_until


def small(seed=0, **options):
    return new_algorithm(policy_config(**{"latent_dim": 16, **options}), seed)


def train(algorithm, steps=3):
    trainer = new_trainer(algorithm)
    for _ in range(steps):
        trainer.training_step()
        learner.push_actor_policy_to_queue(parameters_queue=None, algorithm=algorithm)


def is_same(policy, other):
    ours, theirs = policy.state_dict(), other.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def latest(fleet, broker):
    with Publisher(fleet, broker) as publisher:
        return publisher.latest


@pytest.mark.parametrize(
    "options",
    [{}, {"shared_encoder": False}, {"num_discrete_actions": None}, {"image_size": 48}],
    ids=str,
)
def test_actors_hold_what_lerobots_own_transport_would_give(options, fleet, broker, enroll):
    algorithm, stock = small(**options), small(1, **options)
    with (
        ActorSubscriber(enroll("a"), broker.url) as first,
        ActorSubscriber(enroll("b"), broker.url) as second,
        PublishCallback(fleet, broker.url, every_s=0),
    ):
        train(algorithm)
        stock.load_weights(algorithm.get_weights())
        for subscriber in first, second:
            policy = small(1, **options).policy
            assert not torch.equal(acted(policy), acted(algorithm.policy))
            subscriber.wait(2, timeout=60)
            assert (subscriber.update(policy), subscriber.update(policy)) == (3, None)
            assert is_same(policy, stock.policy)
            assert torch.equal(acted(policy), acted(algorithm.policy))


def test_the_cloud_hears_what_an_actor_runs(fleet, broker, enroll):
    with (
        Publisher(fleet, broker.url) as publisher,
        ActorSubscriber(enroll("a"), broker.url) as subscriber,
        PublishCallback(fleet, broker.url) as callback,
    ):
        callback(small())
        subscriber.wait(timeout=60)
        assert not publisher.wait(callback.receipt, timeout=60).is_complete
        subscriber.update(small(1).policy)
        # Again and again, since an actor that is slow to answer counts as offline.
        wait_until(lambda: publisher.wait(callback.receipt, 60, until_running=True).is_complete)


def test_a_shared_encoder_is_sent_once_under_the_policys_names(fleet, no_broker):
    algorithm = small()
    with PublishCallback(fleet, no_broker) as callback:
        callback(algorithm)
    release = latest(fleet, no_broker)
    assert {name.partition(".encoder.")[0] for name in release.weights if "encoder" in name} == {
        "actor"
    }
    assert is_same(load_into(small(1).policy, release, strict=False), algorithm.policy)


def test_training_is_left_alone_and_the_last_policy_is_published(fleet, no_broker):
    trainer = new_trainer(plain := small())
    for _ in range(3):
        trainer.training_step()
    with PublishCallback(fleet, no_broker, every_s=3600, precision="bf16"):
        train(algorithm := small())
    release = latest(fleet, no_broker)
    assert is_same(algorithm.policy, plain.policy)
    assert (release.version, release.metadata["step"]) == (2, 3)
    assert release.weights["actor.mean_layer.weight"].dtype == ml_dtypes.bfloat16


def test_a_failure_to_publish_does_not_stop_training(fleet, no_broker, caplog):
    with PublishCallback(fleet, no_broker, every_s=0, max_release_bytes=1000):
        train(algorithm := small())
    assert algorithm.optimization_step == 3
    assert "max_release_bytes" in events_in(caplog, "publish_failed")[0].message


def test_an_update_that_raised_is_not_published(fleet, no_broker, monkeypatch):
    def failing(cfg):
        train(small())
        raise RuntimeError("in mid-update")

    monkeypatch.setattr(learner, "add_actor_information_and_train", failing)
    # LeRobot, too, catches it inside the block.
    with PublishCallback(fleet, no_broker, every_s=3600), pytest.raises(RuntimeError):
        learner.add_actor_information_and_train(cfg=SimpleNamespace(output_dir="job", resume=False))
    assert latest(fleet, no_broker).metadata["step"] == 1


@pytest.mark.parametrize(
    ("options", "robot", "reason"),
    [
        ({"num_discrete_actions": 2}, "arm", "discrete_critic.output_layer.weight"),
        ({"num_discrete_actions": None}, "arm", "the module lacks discrete_critic"),
        ({"shared_encoder": False}, "arm", "the release lacks discrete_critic.encoder"),
        ({}, "leg", "for the robot 'arm'"),
    ],
)
def test_a_release_that_does_not_fit_changes_nothing_and_the_next_loads(
    options, robot, reason, fleet, broker, enroll, caplog
):
    policy, fitting = small(1, **options).policy, small(2, **options)
    with ActorSubscriber(enroll("a"), broker.url, robot=robot) as subscriber:
        with PublishCallback(fleet, broker.url, robot="arm") as callback:
            callback(small())
            wait_until(lambda: subscriber.update(policy) or events_in(caplog, "rejected"))
        said = events_in(caplog, "rejected")[0].message
        assert reason in said and "strict=" not in said
        assert is_same(policy, small(1, **options).policy)
        with PublishCallback(fleet, broker.url, robot=robot) as callback:
            callback(fitting)
            assert wait_until(lambda: subscriber.update(policy)) == 2
    assert torch.equal(acted(policy), acted(fitting.policy))


def test_a_restarted_actor_begins_with_its_release_offline(fleet, broker, no_broker, enroll):
    device, algorithm, fresh = enroll("a"), small(), small(1)
    with ActorSubscriber(device, broker.url) as subscriber, PublishCallback(fleet, broker.url):
        train(algorithm, steps=1)
        subscriber.wait(timeout=60)
    with ActorSubscriber(device, no_broker):
        actor.make_algorithm(cfg=fresh.config, policy=fresh.policy)
    assert is_same(fresh.policy, algorithm.policy)


def test_lerobot_is_put_back(fleet, no_broker, enroll):
    before = dict(vars(learner)), dict(vars(actor))
    with PublishCallback(fleet, no_broker), ActorSubscriber(enroll("a"), no_broker):
        assert vars(learner) != before[0] and vars(actor) != before[1]
    assert (vars(learner), vars(actor)) == before


def test_another_policy_is_refused(no_broker, enroll):
    refusal = pytest.raises(EdgePulseError, match="gaussian_actor policy, not Linear")
    with ActorSubscriber(enroll("a"), no_broker) as subscriber, refusal:
        subscriber.update(torch.nn.Linear(1, 1))
