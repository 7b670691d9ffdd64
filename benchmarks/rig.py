"""What the reliability checks share: real processes, and releases that anyone can rebuild.

Run as a program, it is the publishing process, and prints one JSON event a line.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from edge_pulse import EdgePulseError, Publisher, Release, encode_patch
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.reports import LastReport, Reports
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.cli.signals import stop_signals
from edge_pulse.keys.folders import load_fleet
from edge_pulse_sims.processes import EDGE_PULSE, Child, flags
from edge_pulse_sims.sites import Site

ROOT = Path(__file__).parents[1]  # where `python -m benchmarks.NAME` works

Weights = Mapping[str, np.ndarray]
T = TypeVar("T")


class CheckFailed(Exception):
    pass


def last_reports(fleet: Path) -> list[LastReport]:
    with closing(Database.read_only(fleet, REPORTS)) as database:
        return Reports(database, "default").devices()


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def wait_for(
    condition: Callable[[], T | None], what: str, timeout_s: float = 120, poll_s: float = 0.01
) -> T:
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        require(time.monotonic() < give_up_at, f"waited {timeout_s} s for {what}")
        time.sleep(poll_s)
    return value


def run(main: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that it still cleans up
    try:
        main()
    except (CheckFailed, EdgePulseError) as failure:
        sys.exit(f"FAILED: {failure}")


def store_of(site: Site) -> Path:
    return site.device / "releases" / load_fleet(site.fleet).id / "default"


def start(command: Sequence[object], folder: Path) -> Child:
    """It logs to a file that no other child has used."""
    return Child(command, folder / f"child-{len(list(folder.glob('*.log')))}.log", cwd=ROOT)


def agent_command(site: Site, url: str) -> list[object]:
    return [*EDGE_PULSE, "agent", "--identity", site.device, "--broker", url, "--json"]


def publisher_command(site: Site, url: str, **options: float) -> list[object]:
    return [sys.executable, "-m", "benchmarks.rig", site.fleet, url, *flags(**options)]


def random_weights(values: int, seed: int) -> dict[str, np.ndarray]:
    return {"weight": np.random.default_rng(seed).standard_normal(values, dtype=np.float32)}


def weights_for_snapshot_of(size_bytes: int, seed: int) -> dict[str, np.ndarray]:
    """Weights whose coded snapshot has about this size."""
    bytes_per_value = len(encode_patch({}, random_weights(200_000, seed))) / 200_000
    return random_weights(round(size_bytes / bytes_per_value), seed)


def nudged(weights: Weights, share: float, seed: int) -> dict[str, np.ndarray]:
    """A copy in which a random `share` of the values have moved by about 0.001."""
    rng = np.random.default_rng([seed, 1])
    moved = {name: array.copy() for name, array in weights.items()}
    for array in moved.values():
        count = round(array.size * share)
        places = slice(None) if share == 1 else rng.choice(array.size, count, replace=False)
        array.reshape(-1)[places] += np.float32(1e-3) * rng.standard_normal(count, np.float32)
    return moved


def weights_at(step: int, values: int, renew_every: int) -> dict[str, np.ndarray]:
    """Steps differ in 1% of their values, and in all at each multiple of `renew_every`."""
    return nudged(random_weights(values, step // renew_every), 0.005, step)


def fingerprint(weights: Weights) -> str:
    """A hash that owes nothing to the library's own digests."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


@cache
def _fingerprint_at(step: int, values: int, renew_every: int) -> str:
    return fingerprint(weights_at(step, values, renew_every))


def is_as_published(release: Release) -> bool:
    """Whether a release of the publishing process has the bytes that its metadata describes."""
    return fingerprint(release.weights) == _fingerprint_at(**release.metadata)


def _publish() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet")
    parser.add_argument("url")
    for option in ("--first-step", "--steps", "--values", "--renew-every", "--history"):
        parser.add_argument(option, type=int, required=True)
    parser.add_argument("--pause-s", type=float, required=True)
    args = parser.parse_args()

    def say(event: str, **fields: object) -> None:
        # One write, or a warning from another thread could land inside the line.
        os.write(sys.stdout.fileno(), json.dumps({"event": event, **fields}).encode() + b"\n")

    with (
        stop_signals() as stopping,
        Publisher(args.fleet, args.url, history=args.history) as publisher,
    ):
        for step in range(args.first_step, args.first_step + args.steps):
            recipe = {"step": step, "values": args.values, "renew_every": args.renew_every}
            weights = weights_at(**recipe)
            say("publishing")
            receipt = publisher.publish(weights, metadata=recipe)
            say("published", version=receipt.version, digest=receipt.digest, step=step)
            time.sleep(args.pause_s)
            if stopping():
                return
        while not stopping():
            time.sleep(0.05)


if __name__ == "__main__":
    _publish()
