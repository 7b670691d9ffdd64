"""CPU time for each tensor of a release of many small ones, from `publish` to a robot."""

import argparse
import logging
import time

import numpy as np

from benchmarks import rig
from edge_pulse import Publisher, Subscriber
from edge_pulse_sims.bench import tables
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.sites import new_site

MOST_GROWTH = 2  # of the time for each tensor, from the fewest to the most
_VALUES = 16


def measure(count: int) -> list[float]:
    """The CPU seconds of both ends, for a first release and for one that changes every value."""
    rng, spent_s = np.random.default_rng(0), []
    values = rng.standard_normal((count, _VALUES), np.float32)
    with (
        new_site() as site,
        LocalBroker("mosquitto") as broker,
        Publisher(site.fleet, broker.url) as publisher,
        Subscriber(site.device, broker.url) as robot,
    ):
        for version in (1, 2):
            weights = {f"layers.{n}.weight": row for n, row in enumerate(values)}
            started_s = time.process_time()
            publisher.publish(weights)
            published_s = time.process_time()
            robot.wait(version - 1, 600)
            spent_s += [published_s - started_s, time.process_time() - published_s]
            values += np.float32(1e-3) * rng.standard_normal(values.shape, np.float32)
    return spent_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[4096, 16_384, 65_536])
    counts = sorted(parser.parse_args().counts)
    logging.disable(logging.WARNING)
    results = [measure(count) for count in counts]
    each_s = [sum(spent_s) / count for count, spent_s in zip(counts, results, strict=True)]
    rows = [
        [f"{count:,}", *(f"{s:.1f} s" for s in spent_s), f"{1e6 * each:.0f} µs"]
        for count, spent_s, each in zip(counts, results, each_s, strict=True)
    ]
    header = ["tensors", "first `publish`", "delivery", "second `publish`", "delivery", "a tensor"]
    print(tables.table(header, rows))
    growth = each_s[-1] / each_s[0]
    rig.require(growth <= MOST_GROWTH, f"the time for each tensor grew {growth:.1f} times")


if __name__ == "__main__":
    rig.run(main)
