"""Kills a real agent, publisher and Mosquitto with SIGKILL, in random order, while releases flow.

    python -m benchmarks.kill_storm [--kills 200] [--seed 0]

After each kill both stores are copied and the copies are checked, so the restarted process still
meets its folder as the kill left it. The seed fixes the victims and the delays, not the scheduler.
"""

import argparse
import shutil
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks import rig
from benchmarks.rig import require
from edge_pulse import Release
from edge_pulse.bundle.release import unpack
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.disk import FolderDisk
from edge_pulse.keys.folders import load_device
from edge_pulse.protocol.wire import Wire
from edge_pulse.subscribing.release_store import ReleaseStore
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import Child
from edge_pulse_sims.sites import Site, new_site

# Every eighth release changes all values, so that the device often writes and prunes snapshots.
WORKLOAD = {"values": 50_000, "renew_every": 8, "history": 16, "pause_s": 0.02}
STEPS_PER_LIFE = 100_000
MOST_DELAY_S = 0.4
# "text" is whatever is not an event: the publisher's warnings, and tracebacks.
ALARMS = {
    *("store_damaged", "store_error", "apply_failed", "conflict", "rejected", "dropped"),
    *("log", "text"),
}


class Storm:
    def __init__(self, site: Site, broker: LocalBroker, stack: ExitStack, rng: Random) -> None:
        self._site, self._broker, self._stack, self._rng = site, broker, stack, rng
        self._agents: list[Child] = []
        self._publishers: list[Child] = []
        self._catalogued: dict[int, str] = {}  # version -> digest, of all that was ever seen there
        self.counts: Counter[str] = Counter()
        self._start_publisher(STEPS_PER_LIFE)
        self._start_agent()

    def kill(self, victim: str) -> None:
        self._wait_for_flow()
        time.sleep(self._rng.uniform(0, MOST_DELAY_S))
        self.counts[f"{victim} kills"] += 1
        if victim == "agent":
            self._kill_agent()
            self._check_stores()
            self._start_agent()
        elif victim == "publisher":
            publisher = self._publishers[-1]
            _kill(publisher)
            begun, ended = publisher.events("publishing"), publisher.events("published")
            self.counts["publisher kills inside publish()"] += len(begun) > len(ended)
            self._check_stores()
            self._start_publisher(STEPS_PER_LIFE)
        else:
            require(self._broker.running, "the broker ended by itself")
            self._broker.kill()
            self._broker.start()
            self._check_stores()

    def converge(self) -> None:
        self._wait_for_flow()
        self._publishers[-1].stop(grace_s=30)
        self._start_publisher(steps=1)
        last = self._publishers[-1].wait_for("published")
        self._agents[-1].wait_for("received", version=last["version"], digest=last["digest"])
        self._check_stores()
        self.counts["releases published"] = len(_all(self._publishers, "published"))
        for event in _all(self._agents, "received"):
            self.counts[f"received as a {event['kind']}"] += 1

    def _start_agent(self) -> None:
        self._agents.append(self._start(rig.agent_command(self._site, self._broker.url)))

    def _start_publisher(self, steps: int) -> None:
        first_step = len(self._publishers) * STEPS_PER_LIFE
        command = rig.publisher_command(
            self._site, self._broker.url, first_step=first_step, steps=steps, **WORKLOAD
        )
        self._publishers.append(self._start(command))

    def _start(self, command: list[object]) -> Child:
        return self._stack.enter_context(rig.start(command, self._site.folder))

    def _wait_for_flow(self) -> None:
        """Wait for a new release to go all the way, which shows that all three are at work."""
        agent, publisher = self._agents[-1], self._publishers[-1]
        publisher.wait_for("published")
        version = publisher.events("published")[-1]["version"]
        rig.wait_for(
            lambda: any(event["version"] >= version for event in agent.events("received")),
            f"the agent to reach version {version}",
        )

    def _kill_agent(self) -> None:
        folder = rig.store_of(self._site)
        # A write is over so soon that chance alone would seldom hit one.
        if self._rng.random() < 1 / 3:
            give_up_at = time.monotonic() + 5
            while not (folder / "unfinished").exists() and time.monotonic() < give_up_at:
                time.sleep(0.0001)
        _kill(self._agents[-1])
        self.counts["agent kills inside a store write"] += (folder / "unfinished").exists()
        self.counts["agent kills inside a download"] += (folder / "download").exists()

    def _check_stores(self) -> None:
        # Acknowledgements are read first, and the device before the catalogue that feeds it.
        received, published = _all(self._agents, "received"), _all(self._publishers, "published")
        with TemporaryDirectory(dir=self._site.folder) as scratch:
            on_device = device_releases(self._site, Path(scratch, "device"))
            is_live = self._publishers[-1].exit_code is None
            in_catalogue = catalogue_releases(self._site, Path(scratch), is_live)
        for release in (*on_device, *in_catalogue):
            require(rig.is_as_published(release), f"version {release.version} has other bytes")

        kept = {release.version: release for release in in_catalogue}
        newest = max(published[-1]["version"], *kept)
        for version in range(max(newest - WORKLOAD["history"], 0) + 1, newest + 1):
            require(version in kept, f"the catalogue lost version {version}")
        versions = [event["version"] for event in published]
        require(versions == sorted(set(versions)), "a version was given out twice")
        for event in published:
            if release := kept.get(event["version"]):
                require(release.metadata["step"] == event["step"], f"{event} was replaced")

        versions = [event["version"] for event in received]
        require(versions == sorted(set(versions)), "the agent went back, or forgot a release")
        held = max((release.version for release in on_device), default=0)
        require(held >= versions[-1], f"the device holds {held} after receiving {versions[-1]}")

        def pairs(releases: list[Release], events: list[dict]) -> list[tuple[int, str]]:
            stored = [(release.version, release.digest) for release in releases]
            return stored + [(event["version"], event["digest"]) for event in events]

        for version, digest in pairs(in_catalogue, _all(self._publishers, "published")):
            first_seen = self._catalogued.setdefault(version, digest)
            require(first_seen == digest, f"version {version} has had two contents")
        for version, digest in pairs(on_device, received):
            require(self._catalogued.get(version) == digest, f"{version} was never published")

        for event in _all([*self._agents, *self._publishers], None):
            is_reconnecting = event.get("message", "").endswith("(retrying)")
            require(event["event"] not in ALARMS or is_reconnecting, f"a process logged {event}")


def device_releases(site: Site, copy: Path) -> list[Release]:
    """Every release in a copy of the device's store, which must be undamaged."""

    def copied() -> bool:
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        with suppress(FileNotFoundError):  # a live agent removed a file; start again
            for path in list(rig.store_of(site).iterdir()):
                shutil.copyfile(path, copy / path.name)
            return True
        return False

    rig.wait_for(copied, "a whole copy of the device's store")
    device = load_device(site.device)
    wire = Wire(device.fleet, "default", device.signing_key, Random(0))
    store = ReleaseStore(FolderDisk(copy), wire.open_head, DEFAULT_MAX_BYTES)
    releases = [unpack(each.signed.head.version, each.content) for each in store.whole_releases()]
    require(not store.damage, f"the device's store is damaged: {store.damage}")
    return releases


def catalogue_releases(site: Site, copy: Path, is_live: bool) -> list[Release]:
    """Every release in the catalogue, which must be undamaged."""
    # A killed publisher must find the files as it left them, so a copy is read then.
    for path in () if is_live else site.fleet.glob(f"{CATALOGUE.file}*"):
        shutil.copyfile(path, copy / path.name)
    with Catalogue.open(site.fleet if is_live else copy) as catalogue:
        require(catalogue.database.is_intact(), "the catalogue is damaged")
        contents = Channel(catalogue, "default").releases.contents()
        return [unpack(entry.version, content) for entry, content in contents]


def _kill(process: Child) -> None:
    require(process.exit_code is None, f"a process ended by itself:\n{process.log_tail()}")
    process.kill()


def _all(processes: list[Child], name: str | None) -> list[dict]:
    return [event for process in processes for event in process.events(name)]


def storm(kills: int, seed: int) -> Counter[str]:
    rng = Random(seed)
    victims = [("agent", "publisher", "broker")[kill % 3] for kill in range(kills)]
    rng.shuffle(victims)
    with new_site() as site, LocalBroker("mosquitto") as broker, ExitStack() as stack:
        running = Storm(site, broker, stack, rng)
        for number, victim in enumerate(victims, start=1):
            running.kill(victim)
            if number % 20 == 0:
                print(f"{number} kills checked", flush=True)
        running.converge()
        return running.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    started = time.monotonic()
    for what, count in sorted(storm(args.kills, args.seed).items()):
        print(f"{count:6} {what}")
    print(f"nothing lost or damaged, and converged, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    rig.run(main)
