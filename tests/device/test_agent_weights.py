"""Real agent processes drive HalfCheetah while releases arrive."""

import copy
import itertools
from contextlib import contextmanager

import numpy as np
import paho.mqtt.client as mqtt
import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError, Publisher
from edge_pulse.bundle.policy import Linear, Normalize, PolicyDescription, Tanh
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse.keys.folders import load_fleet
from support.waiting import wait_until

CHEETAH = ("--robot", "traced:cheetah", "--speed", "5")


class Actor(nn.Module):
    def __init__(self, seed, inputs=17):
        super().__init__()
        torch.manual_seed(seed)
        self.register_buffer("obs_mean", torch.randn(inputs))
        self.register_buffer("obs_var", torch.rand(inputs) + 1)
        self.register_buffer("obs_count", torch.tensor(0))
        self.hidden, self.out = nn.Linear(inputs, 32), nn.Linear(32, 6)
        self.requires_grad_(False)

    def forward(self, x):
        x = (x - self.obs_mean) / torch.sqrt(self.obs_var + 1e-8)
        return self.out(torch.tanh(self.hidden(x)))

    def publish(self, publisher):
        steps = (
            Normalize("obs_mean", "obs_var"),
            Linear("hidden.weight", "hidden.bias"),
            Tanh(),
            Linear("out.weight", "out.bias"),
        )
        description = PolicyDescription(len(self.obs_mean), 6, steps).to_json()
        return publisher.publish(self.state_dict(), files={"policy.json": description}).version

    def took(self, steps):
        """For each recorded step, whether its action is this actor's."""
        expected = self(torch.tensor([step["observation"] for step in steps])).numpy()
        return np.isclose([step["action"] for step in steps], expected, atol=1e-5).all(axis=1)


@pytest.fixture
def actor():
    return Actor(seed=0)


@pytest.fixture
def agent(start_agent, publisher, actor):
    """Already driving with `actor`."""
    actor.publish(publisher)
    agent = start_agent(*CHEETAH)
    assert actor.took(agent.next_steps()).all()
    return agent


@contextmanager
def listening(broker, topic):
    """A plain MQTT client, and the messages that it has heard."""
    heard, subscribed = [], []
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda _client, _data, message: heard.append(message)
    client.on_subscribe = lambda *_: subscribed.append(True)
    client.on_connect = lambda *_: client.subscribe(topic, qos=1)
    client.connect("127.0.0.1", broker.port)
    client.loop_start()
    try:
        wait_until(lambda: subscribed)
        yield client, heard
    finally:
        client.disconnect()
        client.loop_stop()


def test_a_change_of_buffers_alone_arrives(agent, publisher, actor):
    before = copy.deepcopy(actor)
    actor.obs_mean += 0.5
    agent.wait_for("activated", version=actor.publish(publisher))
    steps = agent.next_steps()
    assert actor.took(steps).all()
    assert not before.took(steps).any()

    actor.obs_count += 1
    agent.wait_for("activated", version=actor.publish(publisher), digest=publisher.latest.digest)
    assert len({event["digest"] for event in agent.events("activated")}) == 3
    assert actor.took(agent.next_steps()).all()


@pytest.mark.parametrize("swap", ["step", "episode"])
def test_each_action_comes_from_one_whole_version(start_agent, publisher, swap):
    actors = [Actor(seed) for seed in range(13)]
    versions = [actors[0].publish(publisher)]
    agent = start_agent(*CHEETAH, "--swap", swap)
    agent.next_steps()
    for burst in (actors[1:5], actors[5:9], actors[9:]):
        versions += [actor.publish(publisher) for actor in burst]
        agent.wait_for("stats", version=versions[-1])
        agent.next_steps()
    episode = agent.end_episode()
    agent.next_steps()
    assert agent.stop() == 0

    steps = agent.calls("step")
    matches = np.array([actor.took(steps) for actor in actors])
    assert (matches.sum(axis=0) == 1).all()
    by_step = [versions[index] for index in matches.argmax(axis=0)]
    assert by_step == sorted(by_step)
    driven = [version for version, _ in itertools.groupby(by_step)]
    assert driven == [event["version"] for event in agent.events("activated")]

    first, second = by_step[: episode["steps"]], by_step[episode["steps"] :]
    assert (episode["first_version"], episode["version"]) == (first[0], first[-1])
    assert set(second) == {versions[-1]}
    if swap == "step":
        assert set(first) >= set(versions[::4])
    else:
        assert set(first) == {versions[0]}


def test_all_zero_weights_really_change_the_output(agent, publisher, actor):
    assert np.all([step["action"] for step in agent.next_steps()])
    for tensor in actor.state_dict().values():
        tensor.zero_()
    agent.wait_for("activated", version=actor.publish(publisher))
    assert not np.any([step["action"] for step in agent.next_steps()])


def test_a_nan_in_training_leaves_the_robot_on_its_policy(agent, publisher, actor):
    diverged = copy.deepcopy(actor)
    diverged.hidden.weight[3, 4] = torch.nan
    with pytest.raises(EdgePulseError, match=r"hidden\.weight"):
        diverged.publish(publisher)
    assert actor.took(agent.next_steps()).all()

    recovered = Actor(seed=1)
    agent.wait_for("activated", version=recovered.publish(publisher))
    assert recovered.took(agent.next_steps()).all()
    assert len(agent.events("activated")) == len(agent.events("received")) == 2


def test_a_policy_for_another_robot_is_refused(agent, start_agent, publisher, broker, actor):
    good = publisher.latest.version
    misfit = Actor(seed=1, inputs=47).publish(publisher)
    reason = agent.wait_for("rejected", version=misfit)["reason"]
    assert "wants 47 inputs and the robot has 17" in reason

    settled = agent.next_stats(skip=3)
    later = agent.next_stats(skip=30)
    for field in ("patches", "snapshots"):
        assert later[field] == settled[field]
    assert (
        later["bytes_sent"] - settled["bytes_sent"] < 1500
    )  # the rejection's reports, and no loop
    assert (later["version"], later["rejected"]) == (good, 1)
    assert actor.took(agent.calls("step")).all()
    assert agent.stop() == 0

    rebooted = start_agent(*CHEETAH)
    assert actor.took(rebooted.next_steps()).all()
    rebooted.wait_for("stats", connected=True)
    assert not rebooted.events("received")

    fitting = Actor(seed=2)
    rebooted.wait_for("activated", version=fitting.publish(publisher))
    assert fitting.took(rebooted.next_steps()).all()


def test_altered_foreign_and_moved_messages_are_dropped(start_agent, fleet, broker, tmp_path):
    old, new = Actor(seed=0), Actor(seed=1)
    other_fleet = tmp_path / "other fleet"
    init_fleet(other_fleet)

    def capture(folder, channel, publisher):
        """The messages that take a device from `old` to `new`, by topic."""
        prefix = f"ep/{load_fleet(folder).id}/{channel}/"
        with listening(broker, f"{prefix}#") as (_, heard):
            wait_until(lambda: any(message.topic == f"{prefix}head" for message in heard))
            heard.clear()
            new.publish(publisher)
            wait_until(lambda: any(message.topic.endswith("/step") for message in heard))
            return [message.payload for message in heard if message.topic.endswith("/step")]

    with Publisher(fleet, broker=broker.url) as publisher:
        version = old.publish(publisher)
        agent = start_agent(*CHEETAH)
        agent.wait_for("activated", version=version)
        assert agent.stop() == 0
        (genuine,) = capture(fleet, "default", publisher)
    # These carry the very patch that the device needs, so only their origin can get them dropped.
    with Publisher(other_fleet, broker=broker.url) as publisher:
        old.publish(publisher)
        (foreign,) = capture(other_fleet, "default", publisher)
    with Publisher(fleet, broker=broker.url, channel="other") as publisher:
        old.publish(publisher)
        (moved,) = capture(fleet, "other", publisher)
    flips = (0, 8, len(genuine) // 2, len(genuine) - 1)
    altered = [genuine[:at] + bytes([genuine[at] ^ 1]) + genuine[at + 1 :] for at in flips]

    agent = start_agent(*CHEETAH)
    # The retained head shows that its subscriptions are in place.
    agent.wait(lambda: any(stats["bytes_received"] for stats in agent.events("stats")))
    before = agent.next_stats()["dropped"]
    topic = f"ep/{load_fleet(fleet).id}/default/chunk/3/step"
    with listening(broker, topic) as (client, _):
        for count, payload in enumerate([*altered, genuine[:-1], foreign, moved], start=1):
            client.publish(topic, payload, qos=1)
            agent.wait_for("stats", dropped=before + count, version=version)
        assert old.took(agent.next_steps()).all()
        assert not agent.events("received")

        client.publish(topic, genuine, qos=1)
        agent.wait_for("activated", version=version + 1)
    assert new.took(agent.next_steps()).all()
