import pytest

from benchmarks import kill_storm, rig
from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.sites import new_site


def test_twelve_kills_lose_no_acknowledged_release_and_damage_no_store(mosquitto_binary):
    tally = kill_storm.storm(kills=12, seed=0)
    assert [tally[f"{victim} kills"] for victim in ("agent", "publisher", "broker")] == [4, 4, 4]


def test_the_storm_notices_a_torn_file_even_behind_a_good_one(broker):
    with new_site() as site:
        with Publisher(site.fleet, broker.url) as publisher:
            publisher.publish(rig.random_weights(1000, seed=0))
            with Subscriber(site.device, broker.url) as subscriber:
                subscriber.wait(timeout=60)
        assert kill_storm.device_releases(site, site.folder / "copy")
        (spare,) = site.device.rglob("*.spare")
        spare.write_bytes(spare.read_bytes()[:-1])
        with pytest.raises(rig.CheckFailed, match="damaged"):
            kill_storm.device_releases(site, site.folder / "copy")
