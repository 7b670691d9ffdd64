"""A real fleet folder, with its keys, lease and SQLite files, and what can befall it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import CATALOGUE, REPORTS, Schema
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.keys.folders import FLEET_FILE, PUBLISHER_KEY_FILE, load_keys, trust_stamp
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.publisher.plan import Plan
from edge_pulse.protocol.wire import Wire
from edge_pulse_sims.simulator.clock import Clock
from edge_pulse_sims.simulator.referee import Referee


class _Database(Database):
    """A commit is whole and durable, or it failed: writes are not torn inside SQLite."""

    is_full: Callable[[], bool] = staticmethod(lambda: False)

    @contextmanager
    def writing(self) -> Iterator[None]:
        with super().writing():
            yield
            if self.is_full():
                raise StoreError("the simulated disk is full; free some room")


class SimulatedFolder:
    def __init__(self, path: Path, clock: Clock, referee: Referee) -> None:
        self.path, self._clock, self._referee = path, clock, referee
        self.is_full = False
        self.watchers: list[Callable[[], None]] = []  # they stand in for the publishers' polling
        self._stamp: object = None
        self.plan: Plan
        self._open()

    @property
    def wire(self) -> Wire:
        """Opens what is sent under the keys that the folder has now."""
        if (stamp := trust_stamp(self.path)) != self._stamp:
            fleet, signing_key = load_keys(self.path)
            self._stamp, self._wire = stamp, Wire(fleet, DEFAULT_CHANNEL, signing_key, Random(0))
        return self._wire

    def open_database(self, folder: Path, schema: Schema) -> Database:
        database = _Database.open(folder, schema._replace(is_synced=False))
        database.is_full = lambda: self.is_full
        return database

    def command(self, change: Callable[[Channel], object]) -> None:
        """Change who runs what, as an operator does. A command that is refused changes nothing."""
        with suppress(EdgePulseError):
            self.channel.change(lambda: change(self.channel))
        self.changed(by_operator=True)

    def changed(self, by_operator: bool = False) -> None:
        self.note_plan(by_operator)
        for watcher in self.watchers:
            watcher()

    def note_plan(self, by_operator: bool = False) -> None:
        before, self.plan = self.plan, self.channel.plan()
        if self.plan != before:
            versions = range(before.top_version + 1, self.plan.top_version + 1)
            issued = ((version, self.channel.versions.content_of(version)) for version in versions)
            self._referee.planned(self.plan, [(v, found.digest) for v, found in issued if found])
            is_by_rollout = not by_operator and self.channel.rollouts.is_staged()
            if is_by_rollout and before.channel and self.plan.channel:
                self._referee.promoted(before.channel, self.plan.channel)

    def backup(self, with_keys: bool = False) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self.path.parent))
        names = [CATALOGUE.file, f"{CATALOGUE.file}-wal"]
        for file in [*names, FLEET_FILE, PUBLISHER_KEY_FILE] if with_keys else names:
            with suppress(FileNotFoundError):
                shutil.copy(self.path / file, copy)
        return copy

    def restore(self, backup: Path) -> None:
        """No publisher may be running."""
        self.close()
        for log in self.path.glob(f"{CATALOGUE.file}-*"):
            log.unlink()
        shutil.copytree(backup, self.path, dirs_exist_ok=True)
        self._open()

    def damage_reports(self) -> None:
        """No publisher may be running."""
        (self.path / REPORTS.file).write_bytes(b"rot" * 1000)

    def close(self) -> None:
        self.channel.catalogue.database.close()

    def _open(self) -> None:
        catalogue = Catalogue(self.open_database(self.path, CATALOGUE), lambda: self._clock.now)
        self.channel, self.plan = Channel(catalogue, DEFAULT_CHANNEL), Plan(None, {}, 0)
        self.note_plan()
