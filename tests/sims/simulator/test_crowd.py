"""Many first boots at once, with the production state machines in simulated time."""

from edge_pulse.protocol.messages import CrowdOffer, Offer
from edge_pulse.protocol.wire import kind_of
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.network import Faults
from edge_pulse_sims.simulator.workload import Training


def crowd_of(world, count):
    world.publisher.publish(Training(0, 15_000, 1).update())
    world.clock.run(1)
    return [world.add_device(PROFILES["wifi"]) for _ in range(count)]


def test_a_crowd_shares_its_offers(world):
    seen = []
    for device in crowd_of(world, 100):
        device.link.drop = lambda _, payload: seen.append(payload)
    assert world.converge() < 5
    assert sum(kind_of(payload) is Offer for payload in seen) < 30
    assert 0 < sum(len(payload) for payload in set(seen) if kind_of(payload) is CrowdOffer) < 1500


def test_a_shared_offer_is_only_for_those_that_were_heard(world):
    """Any other may be pinned to another release, and not know yet."""
    unheard, *others = crowd_of(world, 40)
    seen = []
    unheard.link.drop = lambda topic, _: seen.append(topic)
    world.publisher.link.drop = lambda topic, _: topic.endswith(f"/from/{unheard.name}")
    world.clock.run(10)
    assert any(topic.endswith("/crowd/offer") for topic in seen)
    assert all(device.current for device in others)
    assert not any("/chunk/" in topic and "/crowd/" not in topic for topic in seen)
    world.publisher.link.drop = lambda *_: False
    world.converge()


def test_a_crowd_boots_through_loss_new_releases_and_a_restart(world):
    training = Training(1, 15_000, 0.1)
    for device in crowd_of(world, 60):
        device.link.faults = Faults(loss=0.3)
    for _ in range(4):
        world.clock.run(0.3)
        world.publisher.publish(training.update())
    world.publisher.kill()
    world.publisher.start()
    assert world.converge() < 180  # 50 to 150 s, by the seed
