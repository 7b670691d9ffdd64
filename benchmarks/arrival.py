"""Times a release from `publish` to a robot that holds it, in each format of `edge-pulse bench`.

    python -m benchmarks.arrival runs/bench/traces/HalfCheetah-v5.npz

Each rival takes the codec's place in a real Publisher and Subscriber, so all formats are hashed,
signed, stored and sent alike, through Mosquitto and a throttled link. Formats take turns.
"""

import argparse
import itertools
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks import rig
from edge_pulse import Publisher, Subscriber, codec
from edge_pulse.catalogue.coding import Coder
from edge_pulse.codec import TensorSet
from edge_pulse.codec.wire import Stretch
from edge_pulse.protocol.publisher.plan import Data
from edge_pulse_cloud.estimate import baselines
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_sims.bench import language_model, timing
from edge_pulse_sims.bench.plan import MAX_ERROR, OURS
from edge_pulse_sims.bench.tables import duration, table
from edge_pulse_sims.bench.traces import Trace
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import CLEAR, LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site

RATES_MBIT_PER_S = (1, 10, 100, math.inf)
RIVAL_MARK = b"\xed\x02rival"
WARM_UP_S = 8  # a new publisher pushes only small releases
LEAST_ROUNDS, MOST_ROUNDS, CELL_S = 3, 61, 12


def zstd_program(old: Weights, data: bytes, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old").write_bytes(baselines.dense_patch(old, old))
        Path(folder, "in").write_bytes(data)
        command = ["zstd", "-qc", "--patch-from=old", *options, "in"]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


def rivals() -> dict[str, tuple[Callable, Callable]]:
    found = {
        name: (form.encode, form.apply)
        for name, form in timing.find_formats().items()
        if name != OURS and hasattr(form, "encode")
    }
    found["zstd --patch-from"] = (
        lambda old, new: zstd_program(old, baselines.dense_patch(old, new), "--single-thread"),
        lambda old, patch: baselines.apply_dense_patch(old, zstd_program(old, patch, "-d")),
    )
    return found


class Rig:
    def __init__(self, stack: ExitStack, pair: list[Weights]) -> None:
        self._rivals, self._format, self._pair = rivals(), OURS, pair
        self._numbers = itertools.count(1_000_000)
        enter, encode, decode = stack.enter_context, Coder.encode, codec.decode

        def any_encode(coder: Coder, old: TensorSet, new: TensorSet, newest_format: int) -> Data:
            if self._format == OURS or not old:
                return encode(coder, old, new, newest_format)
            return RIVAL_MARK + self._rivals[self._format][0](old, new)

        def any_decode(old: TensorSet, patch: Stretch, **options: int) -> TensorSet:
            if self._format == OURS or not old:
                return decode(old, patch, **options)
            body = bytes(patch.read(len(RIVAL_MARK), len(patch)))
            return TensorSet(self._rivals[self._format][1](old, body))

        enter(mock.patch.object(Coder, "encode", any_encode))
        enter(mock.patch.object(codec, "decode", any_decode))
        site, broker = enter(new_site()), enter(LocalBroker("mosquitto"))
        self._link = enter(FaultyLink("127.0.0.1", broker.port, CLEAR))
        self._publisher = enter(Publisher(site.fleet, broker.url))
        self._robot = enter(Subscriber(site.device, self._link.url))
        self.arrival(OURS)
        time.sleep(WARM_UP_S)
        self.sizes = {name: len(write(*pair)) for name, (write, _) in self._rivals.items()}
        self.sizes[OURS] = self.arrival(OURS)[1]

    def arrival(self, name: str) -> tuple[float, int]:
        """Publish the other weights of the pair. Return the seconds until held, and the bytes."""
        self._format, number = name, next(self._numbers)
        weights, started_s = self._pair[number % 2], time.perf_counter()
        receipt = self._publisher.publish(weights, metadata={"number": number})
        held = self._robot.wait(receipt.version - 1, 600)
        seconds = time.perf_counter() - started_s
        rig.require(self._robot.stats.snapshots == 1, f"a patch in {name} could not be applied")
        rig.require(baselines.same_bits(held.weights, weights), "a release arrived changed")
        time.sleep(0.03)
        return seconds, receipt.patch_bytes

    def times(self, mbit_per_s: float) -> dict[str, float]:
        """Return median seconds. A format whose bytes alone take twice our time is left out."""
        self._link.set_profile(LinkProfile("throttled", mbit_per_s * 1e6, mbit_per_s * 1e6))
        most_bytes = 2 * self.arrival(OURS)[0] * mbit_per_s * 1e6 / 8
        times = {name: [] for name, size in self.sizes.items() if size <= most_bytes}
        ends_s = time.monotonic() + CELL_S
        for done in range(MOST_ROUNDS):
            if done >= LEAST_ROUNDS and time.monotonic() > ends_s:
                break
            for name, seconds in times.items():
                seconds.append(self.arrival(name)[0])
        return {name: median(seconds) for name, seconds in times.items()}


def row(title: str, pair: list[Weights]) -> list[str]:
    cells = [title]
    with ExitStack() as stack:
        fleet = Rig(stack, pair)
        for rate in RATES_MBIT_PER_S:
            times = fleet.times(rate)
            ours = times.pop(OURS)
            best = min(times, key=times.__getitem__, default=None)
            cells += [f"{duration(ours)}; {f'{best} {duration(times[best])}' if best else 'none'}"]
    # From the unthrottled times: the rate at which a rival's extra bytes cost what it saves.
    ends = [
        8e-6 * (fleet.sizes[name] - fleet.sizes[OURS]) / (ours - seconds)
        for name, seconds in times.items()
        if seconds < ours
    ]
    return [*cells, f"{min(ends):,.0f} Mbit/s" if ends else "never"]


def pairs(args: argparse.Namespace) -> Iterator[tuple[str, list[Weights]]]:
    trace = Trace(args.trace)
    for precision in "exact", "bf16", "fp16":
        yield precision, trace.at_precision(precision)[-2:]
    yield f"budget {MAX_ERROR}", trace.under_budget(MAX_ERROR).releases[-2:]
    if args.model:
        yield "language model, bf16", language_model.load(args.model)[-2:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a robot's trace from `edge-pulse bench`")
    parser.add_argument("--model", type=Path, help="the language model's trace")
    args = parser.parse_args()
    header = ["workload", *(f"{rate} Mbit/s" for rate in RATES_MBIT_PER_S[:-1])]
    print(table([*header, "unthrottled", "a rival is sooner above"], []), flush=True)
    for title, pair in pairs(args):
        print(f"| {' | '.join(row(title, pair))} |", flush=True)
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    rig.run(main)
