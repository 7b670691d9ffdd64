from benchmarks import recovery, rig
from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site
from support.waiting import wait_until

FAST = LinkProfile("fast", 50e6, 10e6, delay_s=0.005)


def test_a_snapshot_over_a_link_that_keeps_being_cut_costs_few_extra_bytes(mosquitto):
    cost = recovery.first_snapshot(mosquitto, seed=0, profile=FAST)
    assert 3_000_000 < cost.payload_bytes < cost.link_bytes <= 1.25 * cost.payload_bytes


def test_twenty_missed_small_releases_cost_under_100_kb(mosquitto):
    assert recovery.missed_releases(mosquitto, seed=0, profile=FAST).link_bytes < 100_000


def test_an_agent_killed_in_mid_snapshot_fetches_only_the_rest(mosquitto):
    weights = rig.weights_for_snapshot_of(1_000_000, seed=0)
    slow = LinkProfile("slow", 2e6, 1e6)
    with (
        new_site() as site,
        Publisher(site.fleet, mosquitto.url) as publisher,
        FaultyLink("127.0.0.1", mosquitto.port, slow) as link,
    ):
        receipt = publisher.publish(weights)
        download = rig.store_of(site) / "download"
        with rig.start(rig.agent_command(site, link.url), site.folder) as agent:
            wait_until(lambda: download.exists() and download.stat().st_size > 400_000, 60)
            agent.kill()
            assert not agent.events("received")
        kept_bytes = download.stat().st_size

        with (
            FaultyLink("127.0.0.1", mosquitto.port, FAST) as link_after,
            rig.start(rig.agent_command(site, link_after.url), site.folder) as agent,
        ):
            agent.wait_for("received", kind="snapshot", digest=receipt.digest)
        assert link_after.bytes_down < 1.25 * receipt.patch_bytes - kept_bytes

        with Subscriber(site.device, mosquitto.url) as subscriber:
            assert rig.fingerprint(subscriber.current.weights) == rig.fingerprint(weights)
