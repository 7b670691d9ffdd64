"""Bad links, with the production state machines in simulated time."""

from dataclasses import replace
from itertools import pairwise

import pytest

from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import CHUNK_BYTES, Chunk
from edge_pulse.protocol.wire import kind_of
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.network import Faults
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World

WIFI, LTE, NARROW = PROFILES["wifi"], PROFILES["lte"], PROFILES["narrowband"]


def started(world, training, *profiles):
    """Devices that hold the first release, which takes the returned number of bytes."""
    snapshot_bytes = world.publisher.publish(training.update()).patch_bytes
    world.clock.run(1)
    devices = [world.add_device(profile) for profile in profiles]
    world.converge()
    world.clock.run(5)
    return snapshot_bytes, *devices


def train(world, training, releases, every_s):
    published_at = {}
    for _ in range(releases):
        published_at[world.publisher.publish(training.update()).version] = world.clock.now
        world.clock.run(every_s)
    return published_at


def worst_lag_s(device, published_at):
    return max(
        next(at for at, run in device.activations if run >= version) - since
        for version, since in published_at.items()
    )


def test_the_head_reveals_a_lost_last_patch(world):
    training = Training(0, 2000, 0.1)
    _, device = started(world, training, LTE)
    device.link.drop = lambda topic, _: topic.endswith("/step")
    world.publisher.publish(training.update())
    assert world.converge() < 5
    assert device.core.sync.snapshots == 1


def test_a_lost_last_patch_and_head_are_revealed_by_the_next_head(world):
    training = Training(0, 2000, 0.1)
    _, device = started(world, training, LTE)
    device.link.faults = Faults(loss=1)
    train(world, training, 1, every_s=10)
    device.link.faults = Faults()
    assert world.converge() < 30


def test_replayed_heads_and_patches_change_nothing(world):
    training, seen = Training(0, 2000, 0.1), []
    device = world.add_device(WIFI)
    device.link.drop = lambda topic, payload: seen.append(Publish(topic, payload, retain=True))
    train(world, training, 4, every_s=5)
    device.link.drop = lambda *_: False
    activations, written = list(device.activations), device.disk.bytes_written
    for message in reversed(seen):  # which leaves the oldest head retained
        world.broker.publish(message)
    device.link.cut()
    world.clock.run(100)
    assert [version for _, version in activations] == [1, 2, 3, 4]
    assert (device.activations, device.disk.bytes_written) == (activations, written)


def test_the_broker_restarts_empty_under_50_devices(world):
    training = Training(0, 30_000, 1)
    world.publisher.kill()
    devices = [world.add_device(LTE) for _ in range(50)]
    world.clock.run(15)
    world.broker.crash()
    world.publisher.start()
    snapshot_bytes = world.publisher.publish(training.update()).patch_bytes
    world.publisher.kill()  # so that nothing is pushed, and every device has to ask
    world.publisher.start()
    world.broker.is_up = True
    world.converge(within_s=60)
    assert [topic.rpartition("/")[2] for topic in world.broker.retained] == ["head"]
    reconnects = sorted(device.link.connected_at[-1] for device in devices)
    assert max(sum(at <= other < at + 0.1 for other in reconnects) for at in reconnects) <= 20
    assert world.publisher.link.bytes_up < 5 * snapshot_bytes


@pytest.mark.parametrize("changed_share", [0.01, 1])
def test_a_snapshot_that_outlasts_many_releases_finishes(changed_share):
    with World(seed=0, history=4) as world:
        training = Training(0, 60_000, changed_share)
        train(world, training, 1, every_s=1)
        device = world.add_device(NARROW)
        train(world, training, 90, every_s=1)
        assert device.activations, "it should run something while releases keep coming"
        assert world.converge() < 90


def test_a_slow_link_skips_versions_holds_up_nobody_and_returns_to_step_patches(world):
    training = Training(0, 15_000, 1)  # each patch takes the slow link about 6 s
    _, slow, fast = started(world, training, NARROW, WIFI)
    published_at = train(world, training, 300, every_s=1)
    assert not slow.core.receiver.streaming
    assert len(slow.activations) < 100
    assert slow.link.most_queued < 60

    slow.link.profile = WIFI
    train(world, training, 60, every_s=1)
    assert slow.core.receiver.streaming
    assert worst_lag_s(slow, published_at) < 40  # every patch in turn would take 1,500 s
    assert worst_lag_s(fast, published_at) < 0.2
    before = len(slow.activations)
    train(world, training, 10, every_s=1)
    assert len(slow.activations) == before + 10


def test_chunks_of_two_snapshots_and_late_patches_never_mix():
    with World(seed=0, history=1, chunk_bytes=512) as source:
        seen = []
        tap = source.add_device(WIFI)
        tap.link.drop = lambda topic, payload: seen.append((topic, payload))
        source.clock.run(1)
        train(source, Training(0, 1000, 0.5), 3, every_s=5)
        tap.kill()
        train(source, Training(1, 1000, 0.5), 4, every_s=5)
        tap.start()
        source.converge()
        train(source, Training(1, 1000, 0.5), 2, every_s=5)
        assert tap.core.sync.snapshots == 1  # besides the first, before it was killed
        source.publisher.kill()
        for _ in range(20):
            device = source.add_device(WIFI)
            for topic, payload in source.rng.sample(seen, len(seen)):
                device.on_message(topic, payload)  # the referee judges every activation
            source.clock.run(1)
            assert device.current.version >= 7


def test_a_device_that_is_behind_gets_the_cheapest_route(world):
    training = Training(0, 100_000, 0.001)
    snapshot_bytes, device = started(world, training, LTE)

    def bytes_to_catch_up(releases):
        device.kill()
        stored = sum(world.publisher.publish(weights).patch_bytes for weights in releases)
        world.clock.run(5)
        device.start()
        world.converge()
        return world.notices("received")[-1].fields["bytes"], stored

    got, stored = bytes_to_catch_up([training.update() for _ in range(20)])
    assert got <= stored < snapshot_bytes / 10
    there_and_back = [Training(1, 100_000, 1).update(), training.update()]
    got, stored = bytes_to_catch_up(there_and_back)
    assert got < stored / 100
    got, _ = bytes_to_catch_up([training.update() for _ in range(65)])
    assert got > 0.9 * snapshot_bytes


def test_a_transfer_resumes_across_cuts_and_a_publisher_restart(world):
    snapshot_bytes = world.publisher.publish(Training(0, 300_000, 1).update()).patch_bytes
    world.clock.run(1)
    device = world.add_device(replace(LTE, down_bits_per_s=1e6))
    for interrupt in (device.link.cut, world.publisher.kill, device.link.cut):
        goal = device.link.bytes_down + snapshot_bytes / 5
        world.clock.run(60, until=lambda goal=goal: device.link.bytes_down > goal)
        interrupt()
        world.publisher.start()
    world.converge()
    assert device.link.bytes_down < 1.1 * snapshot_bytes


def test_the_download_rate_can_be_capped(world):
    training = Training(0, 100_000, 1)
    device = world.add_device(WIFI, max_bytes_per_s=20_000)
    totals = []
    for _ in range(12):
        totals.append(device.link.bytes_down)
        train(world, training, 2, every_s=5)
    spent = [after - before for before, after in pairwise(totals)]
    assert max(spent) < 10 * 20_000 + 2 * CHUNK_BYTES
    assert sum(spent) > 0.8 * 110 * 20_000
    world.converge()


def test_heads_and_requests_do_not_swamp_a_small_patch(world):
    training = Training(0, 72_000, 0.01)
    _, device = started(world, training, LTE)
    device.link.bytes_down = device.link.bytes_up = 0
    train(world, training, 120, every_s=1)
    patch_bytes = sum(notice.fields["bytes"] for notice in world.notices("received")[1:])
    assert (device.link.bytes_down + device.link.bytes_up - patch_bytes) / 120 < 450


def test_a_chatty_device_is_answered_at_a_limited_rate(world):
    training, requests = Training(0, 10_000, 1), []
    world.publisher.link.drop = lambda topic, payload: requests.append(Publish(topic, payload))
    _, device = started(world, training, WIFI)
    world.publisher.link.drop = lambda *_: False
    before = world.publisher.link.bytes_up
    for _ in range(500):
        for request in requests:
            world.broker.publish(request)
        world.clock.run(0.02)
    assert world.publisher.link.bytes_up - before < 8 * device.link.bytes_down


@pytest.mark.parametrize(
    ("parameters", "changed_share", "releases"),
    [(500_000, 1, 0), (20_000, 1, 20), (72_000, 0.01, 100)],
    ids=["snapshot", "dense patches", "small patches"],
)
def test_30_percent_loss_costs_at_most_70_percent_more_bytes(parameters, changed_share, releases):
    def bytes_sent(seed, loss):
        with World(seed) as world:
            training = Training(0, parameters, changed_share)
            world.publisher.link.faults = Faults(loss)
            train(world, training, 1, every_s=1)
            device = world.add_device(LTE)
            device.link.faults = Faults(loss)
            world.converge()
            train(world, training, releases, every_s=5)
            world.converge()
            return world.publisher.link.bytes_up + device.link.bytes_up

    ratios = [bytes_sent(seed, 0.3) / bytes_sent(0, 0) for seed in range(3)]
    print("bytes sent over loss-free:", [round(ratio, 2) for ratio in ratios])
    assert 1 < sum(ratios) / len(ratios) <= 1.7


def test_a_running_publisher_puts_the_head_back_on_an_emptied_broker(world):
    started(world, Training(0, 2000, 1), LTE)
    retained = dict(world.broker.retained)
    world.broker.crash()
    world.broker.is_up = True
    world.clock.run(3)
    assert world.broker.retained == retained != {}


def test_heads_get_through_a_saturated_uplink(world):
    training = Training(0, 15_000, 1)
    _, device = started(world, training, WIFI)
    heads = []
    device.link.drop = lambda topic, payload: topic.endswith("/head") and heads.append(payload)
    world.publisher.link.profile = replace(WIFI, up_bits_per_s=200e3)
    train(world, training, 150, every_s=1)
    assert len(set(heads)) >= 5


def test_a_periodic_status_does_not_fetch_a_release_that_is_on_its_way(world):
    training = Training(0, 2000, 0.1)
    world.publisher.publish(training.update())
    devices = [world.add_device(PROFILES["satellite"]) for _ in range(10)]
    world.converge()
    own_chunks = []

    def note(topic, payload):
        if "/to/" in topic and issubclass(kind_of(payload), Chunk):
            own_chunks.append(topic)
        return False

    for device in devices:
        device.link.drop = note
    for _ in range(150):
        world.publisher.publish(training.update())
        world.clock.run(1)
    world.converge()
    assert not own_chunks
