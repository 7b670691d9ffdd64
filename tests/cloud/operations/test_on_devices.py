"""What pins and rollbacks do to real devices, through a real broker."""

import time
from contextlib import ExitStack

import pytest

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.keys.rotation import rotate_keys
from support.models import model, same_bits, trained
from support.tap import Tap
from support.waiting import wait_until

HEAD, ANSWER = 1, 8


class Rig:
    """Releases are known by their place in `weights`, from 1, whatever version they travel as."""

    def __init__(self, fleet, broker, enroll, exits):
        self._fleet, self._broker, self._enroll, self._exits = fleet, broker, enroll, exits
        self.weights, self.versions, self.taps, self._folders = {}, {}, {}, {}

    def serve(self, **options):
        self.publisher = self._exits.enter_context(
            Publisher(self._fleet, self._broker.url, **options)
        )

    def publish(self, weights=None):
        place = len(self.weights) + 1
        weights = weights or (trained(self.weights[place - 1]) if self.weights else model(20_000))
        self.weights[place] = weights
        self.versions[place] = self.publisher.publish(weights).version
        return place

    def start(self, name):
        if name not in self._folders:
            self._folders[name] = self._enroll(name)
            self.taps[name] = self._exits.enter_context(Tap(self._broker.port))
        link = Broker(self.taps[name].url, mqtt_version="3.1.1")
        return self._exits.enter_context(Subscriber(self._folders[name], link, report_every_s=0.5))

    def runs(self, device, place):
        return device.current and same_bits(device.current.weights, self.weights[place])

    def reach(self, place, *devices):
        # Well under the minute after which a device's routine Status would hide a lost head.
        wait_until(lambda: all(self.runs(device, place) for device in devices), 30)

    def steps_to(self, name):
        return [seen for seen in self.taps[name].down if seen.topic.endswith("step")]


@pytest.fixture
def rig(fleet, broker, enroll):
    with ExitStack() as exits:
        yield Rig(fleet, broker, enroll, exits)


def test_a_pin_holds_without_step_patches_and_across_restarts(rig, command):
    rig.serve()
    held, free = rig.start("held"), rig.start("free")
    rig.reach(rig.publish(), held, free)
    assert "Nothing is sending" not in command("pin --device held")
    wait_until(lambda: held.current.version > 1 and not held.stats.streaming)
    held.close()
    held = rig.start("held")
    assert rig.runs(held, 1)
    wait_until(lambda: held.stats.connected)
    rig.taps["held"].down.clear()
    rig.reach(rig.publish(), free)
    rig.publisher.close()
    rig.serve()
    rig.reach(rig.publish(), free)
    assert rig.runs(held, 1)
    assert rig.steps_to("free") and not rig.steps_to("held")

    command("unpin --device held")
    rig.reach(3, held)
    wait_until(lambda: held.stats.streaming)
    wait_until(lambda: rig.reach(rig.publish(), held, free) or rig.steps_to("held"))


def test_a_connected_device_leaves_the_step_patches_when_pinned(rig, command):
    rig.serve()
    held, free = rig.start("held"), rig.start("free")
    rig.reach(rig.publish(), held, free)
    command("pin --device held")
    wait_until(lambda: held.current.version > 1)
    time.sleep(0.2)  # unsubscriptions are gathered for half as long
    sent = len(rig.taps["held"].up)
    held.report_episode(held.current, 0.0)
    wait_until(lambda: len(rig.taps["held"].up) > sent)  # so its UNSUBSCRIBE has gone before
    rig.taps["held"].down.clear()
    for _ in range(3):
        rig.reach(rig.publish(), free)
    assert rig.runs(held, 1) and not rig.steps_to("held")


def test_a_device_that_was_offline_learns_of_its_pin_and_of_its_end(rig, command):
    rig.serve()
    device = rig.start("robot")
    rig.publish()
    rig.reach(rig.publish(), device)
    device.close()
    command("pin 1 --device robot")
    rig.publish()
    with rig.start("robot") as device:
        rig.reach(1, device)
        wait_until(lambda: not device.stats.streaming)
    command("unpin --device robot")
    device = rig.start("robot")
    rig.reach(3, device)
    rig.reach(rig.publish(), device)


def test_a_pin_made_while_nothing_sends_arrives_with_the_publisher(rig, command):
    rig.serve()
    device = rig.start("robot")
    rig.publish()
    rig.reach(rig.publish(), device)
    rig.publisher.close()
    assert "Nothing is sending" in command("pin 1 --device robot")
    rig.serve()
    rig.reach(1, device)


def test_joining_and_leaving_a_pinned_group(rig, command):
    rig.serve()
    member, joiner = rig.start("member"), rig.start("joiner")
    rig.reach(rig.publish(), member, joiner)
    command("group add lab member")
    command("pin --group lab")
    wait_until(lambda: not member.stats.streaming)
    rig.reach(rig.publish(), joiner)  # it is now above the version of the group's pin
    command("group add lab joiner")
    rig.reach(1, joiner, member)
    rig.publish()
    command("group remove lab member")
    rig.reach(3, member)
    assert rig.runs(joiner, 1)
    command("group remove lab")
    rig.reach(3, joiner)


def test_a_channel_pin_outlives_a_short_history(rig, command, fleet):
    rig.serve(history=2)
    old = rig.start("old")
    rig.reach(rig.publish(), old)
    command("pin")
    for _ in range(10):
        rig.publish()
    with Catalogue.open(fleet) as catalogue:
        assert Channel(catalogue, "default").releases.oldest().version > 5
    assert "no longer keeps" in command(f"pin {rig.versions[2]}", exit_code=1)
    rig.publisher.close()
    rig.serve(history=2)  # with nothing in memory
    new = rig.start("new")
    rig.reach(1, new, old)
    assert not rig.steps_to("new")
    command("unpin")
    rig.reach(11, new, old)


@pytest.mark.parametrize(("target", "topic"), [("", "head"), ("--device robot", "to/robot")])
def test_a_rollback_to_a_release_that_is_held_costs_one_small_message(rig, command, target, topic):
    rig.serve()
    device, tap = rig.start("robot"), rig.taps["robot"]
    rig.reach(rig.publish(), device)
    heads = len([seen for seen in tap.down if seen.topic == "head"])
    rig.reach(rig.publish(model(20_000, seed=1)), device)
    wait_until(lambda: any(seen.kind == ANSWER for seen in tap.down))
    rig.publisher.close()  # it hands over the last head
    wait_until(lambda: len([seen for seen in tap.down if seen.topic == "head"]) > heads)
    heads = len([seen for seen in tap.down if seen.topic == "head"])
    rig.serve()
    wait_until(lambda: len([seen for seen in tap.down if seen.topic == "head"]) > heads)
    before, sent = len(tap.down), len(tap.up)

    command(f"rollback {target}")
    rig.reach(1, device)
    wait_until(lambda: len(tap.up) > sent)  # its report
    [message] = [seen for seen in tap.down[before:] if seen.kind != ANSWER]
    print(f"down: {tap.down[before:]}, up: {tap.up[sent:]}")
    assert (message.topic, message.kind) == (topic, HEAD)
    assert message.packet_bytes < 200


def test_a_rollback_to_a_release_that_is_no_longer_held_is_fetched(rig, command):
    rig.serve()
    device = rig.start("robot")
    for seed in range(8):  # each is so different that the device soon starts a new chain
        rig.reach(rig.publish(model(20_000, seed)), device)
    before = device.stats.bytes_received
    command("rollback --to 1")
    rig.reach(1, device)
    assert device.stats.bytes_received - before > 50_000
    rig.reach(rig.publish(), device)


def test_only_a_later_pin_overrules_a_rejection(rig, command):
    rig.serve()
    device = rig.start("robot")
    rig.reach(rig.publish(), device)
    device.confirm(device.take())
    rig.reach(rig.publish(), device)
    device.reject(device.take(), "it fell")
    rig.reach(1, device)
    device.take()
    wait_until(lambda: "robot rejected version 2 (it fell)" in command("unpin"))

    assert "it runs another until you pin it with --device" in command("pin 2")
    assert "this pin makes it try again" in command("pin 2 --device robot")
    rig.reach(2, device)
    device.reject(device.take(), "it fell again")
    device.close()
    device = rig.start("robot")
    assert rig.runs(device, 1)  # the pin that it has tried does not insist
    command("pin 2 --device robot")
    rig.reach(2, device)


def test_a_change_of_keys_does_not_make_a_pin_insist_again(rig, command, fleet):
    rig.serve()
    device = rig.start("robot")
    rig.reach(rig.publish(), device)
    device.confirm(device.take())
    rig.reach(rig.publish(), device)
    bad = device.take()
    command("pin --device robot")
    pinned = device.wait(bad.version, 30)
    device.reject(bad, "it fell")
    rotate_keys(fleet)
    stored = f"*/releases/*/default/2-{pinned.version:09d}-*"
    wait_until(lambda: list(fleet.parent.rglob(stored)))
    device.close()
    device = rig.start("robot")
    assert rig.runs(device, 1)
    command("pin 2 --device robot")
    rig.reach(2, device)


def test_a_device_that_was_unpinned_while_nothing_served_asks_the_next_publisher(rig, command):
    rig.serve()
    device = rig.start("robot")
    rig.reach(rig.publish(), device)
    command("pin --device robot")
    device.wait(1, 30)
    rig.publisher.close()
    command("unpin --device robot")
    rig.serve()
    wait_until(lambda: device.stats.streaming, 30)


def test_a_rollback_stops_a_rollout_and_later_ones_pass_over_its_candidate(rig, command):
    rig.serve()
    canary, other = rig.start("canary"), rig.start("other")
    rig.reach(rig.publish(), canary, other)
    command("group add first canary")
    command("rollout enable --canary-group first --soak 1h --stage-timeout 2h")
    rig.reach(rig.publish(), canary)
    assert "took it from its canaries: canary" in command("rollback")
    assert "aborted" in command("rollout status")
    rig.reach(1, canary, other)

    command("rollout disable")
    rig.reach(rig.publish(), canary, other)
    command("rollback")
    rig.reach(1, canary, other)
