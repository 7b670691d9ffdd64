"""What catching up costs over real Mosquitto, on an LTE link that is cut every 200 to 500 KB.

    python -m benchmarks.recovery [--seeds 5]

Bytes are TCP payload that crossed the device's link, both ways, so MQTT's own are included.
"""

import argparse
import logging
import math
import time
from dataclasses import replace
from typing import NamedTuple

from benchmarks import rig
from benchmarks.rig import require
from edge_pulse import Publisher, Subscriber, encode_patch
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import CLEAR, PROFILES, LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import Site, new_site

LTE = replace(PROFILES["lte"], mean_s_between_cuts=math.inf)  # cut by bytes alone
CUT_EVERY_BYTES = 200_000, 500_000
SNAPSHOT_BYTES = 3_030_000  # aims high, so that it is never under 3 MB
MOST_SNAPSHOT_S = 50
MOST_OVERHEAD = 1.25
MODEL_VALUES = 500_000  # 2 MB of float32
MISSED_RELEASES = 20
SMALL_SHARE = 0.001
MOST_CATCH_UP_BYTES = 100_000


class Cost(NamedTuple):
    seconds: float
    link_bytes: int
    payload_bytes: int  # of the snapshot, or of all the missed patches
    publisher_bytes: int  # to the broker; it includes what a cut destroyed before the link


def first_snapshot(broker: LocalBroker, seed: int, profile: LinkProfile = LTE) -> Cost:
    weights = rig.weights_for_snapshot_of(SNAPSHOT_BYTES, seed)
    with new_site() as site:
        with Publisher(site.fleet, broker.url) as publisher:
            snapshot_bytes = publisher.publish(weights).patch_bytes
        return _catch_up(site, broker, seed, profile, weights, snapshot_bytes)


def missed_releases(broker: LocalBroker, seed: int, profile: LinkProfile = LTE) -> Cost:
    weights, patch_bytes = rig.random_weights(MODEL_VALUES, seed), 0
    with new_site() as site:
        with Publisher(site.fleet, broker.url) as publisher:
            publisher.publish(weights)
            with Subscriber(site.device, broker.url) as subscriber:
                subscriber.wait(timeout=120)
            for step in range(MISSED_RELEASES):
                weights = rig.nudged(weights, SMALL_SHARE, seed * MISSED_RELEASES + step)
                patch_bytes += publisher.publish(weights).patch_bytes
        return _catch_up(site, broker, seed, profile, weights, patch_bytes)


def _catch_up(
    site: Site,
    broker: LocalBroker,
    seed: int,
    profile: LinkProfile,
    weights: rig.Weights,
    payload_bytes: int,
) -> Cost:
    with (
        FaultyLink("127.0.0.1", broker.port, CLEAR) as meter,
        Publisher(site.fleet, meter.url),
        FaultyLink("127.0.0.1", broker.port, profile, seed, CUT_EVERY_BYTES) as link,
    ):
        started = time.monotonic()
        with Subscriber(site.device, link.url) as subscriber:
            held = subscriber.current
            release = subscriber.wait(newer_than=held.version if held else 0, timeout=150)
            seconds = time.monotonic() - started
        require(rig.fingerprint(release.weights) == rig.fingerprint(weights), "the bytes differ")
        return Cost(seconds, link.bytes_down + link.bytes_up, payload_bytes, meter.bytes_up)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    logging.getLogger("edge_pulse").setLevel(logging.ERROR)  # every cut is a warning
    misses = []
    with LocalBroker("mosquitto") as broker:
        for seed in seeds:
            cost = first_snapshot(broker, seed)
            overhead = cost.link_bytes / cost.payload_bytes
            print(
                f"seed {seed}: a snapshot of {cost.payload_bytes:,} bytes took "
                f"{cost.seconds:.1f} s and {cost.link_bytes:,} bytes ({overhead:.3f}x); "
                f"the publisher sent {cost.publisher_bytes / cost.payload_bytes:.2f}x",
                flush=True,
            )
            if cost.seconds > MOST_SNAPSHOT_S or overhead > MOST_OVERHEAD:
                misses.append(f"seed {seed} is over {MOST_SNAPSHOT_S} s or {MOST_OVERHEAD}x")
        for seed in seeds:
            cost = missed_releases(broker, seed)
            snapshot_bytes = len(encode_patch({}, rig.random_weights(MODEL_VALUES, seed)))
            print(
                f"seed {seed}: {MISSED_RELEASES} missed releases took {cost.seconds:.1f} s and "
                f"{cost.link_bytes:,} bytes; their patches have {cost.payload_bytes:,}, "
                f"a snapshot {snapshot_bytes:,}",
                flush=True,
            )
            if cost.link_bytes >= MOST_CATCH_UP_BYTES:
                misses.append(f"seed {seed} is not under {MOST_CATCH_UP_BYTES:,} bytes")
    require(not misses, "; ".join(misses))


if __name__ == "__main__":
    rig.run(main)
