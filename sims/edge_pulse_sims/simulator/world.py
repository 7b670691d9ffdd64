"""One simulated fleet. All that happens in it follows from the seed."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from typing_extensions import Self

from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.rotation import revoke_device, rotate_keys
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import CHUNK_BYTES
from edge_pulse.trust.credentials import DeviceIdentity
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.simulator.clock import Clock
from edge_pulse_sims.simulator.folder import SimulatedFolder
from edge_pulse_sims.simulator.network import Broker, Link
from edge_pulse_sims.simulator.parties import SimulatedDevice, SimulatedPublisher, Surroundings
from edge_pulse_sims.simulator.referee import Referee

DATA_CENTRE = LinkProfile("data centre", 1e9, 1e9, delay_s=0.001)
SETTLE_S = 900.0


class World:
    def __init__(
        self,
        seed: int,
        *,
        encrypt: bool = False,
        history: int | None = None,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self.rng, self.clock, self.broker = Random(seed), Clock(), Broker()
        self.referee = Referee(self.clock, chunk_bytes)
        self._surroundings = Surroundings(self.clock, self.rng, self.referee)
        self._history, self._chunk_bytes = history, chunk_bytes
        self._resources = ExitStack()
        self._scratch = Path(self._resources.enter_context(TemporaryDirectory("-edge-pulse")))
        self.epoch = init_fleet(self._scratch / "fleet", encrypt).trust.epoch
        self.folder = self._folder_at(self._scratch / "fleet")
        self.devices: list[SimulatedDevice] = []  # without the revoked, which go on running
        self.publishers: list[SimulatedPublisher] = []
        self._enrolled = 0
        self.publisher = self.add_publisher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def copy_folder(self) -> SimulatedFolder:
        copy = shutil.copytree(self.folder.path, self._scratch / f"copy-{len(self.publishers)}")
        return self._folder_at(copy)

    def add_publisher(self, folder: SimulatedFolder | None = None) -> SimulatedPublisher:
        publisher = SimulatedPublisher(
            f"publisher-{len(self.publishers) + 1}",
            self._surroundings,
            self._link(DATA_CENTRE),
            folder or self.folder,
            self._history,
            self._chunk_bytes,
        )
        self.publishers.append(publisher)
        self._resources.callback(publisher.kill)
        publisher.start()
        return publisher

    def add_device(
        self,
        profile: LinkProfile,
        *,
        max_bytes_per_s: float | None = None,
        identity: DeviceIdentity | None = None,
        is_old: bool = False,
    ) -> SimulatedDevice:
        self._enrolled += 1
        name = f"robot-{self._enrolled}"
        identity = identity or enroll_device(self.folder.path, name, self._scratch / name)
        link = self._link(profile)
        device = SimulatedDevice(
            identity, name, self._surroundings, link, max_bytes_per_s, self.folder, is_old
        )
        self.devices.append(device)
        device.start()
        return device

    def rotate_keys(self, root: bool = False) -> None:
        self.epoch = rotate_keys(self.folder.path, root=root).trust.epoch
        self.folder.changed()

    def revoke(self, device: SimulatedDevice) -> None:
        self.epoch = revoke_device(self.folder.path, device.name).trust.epoch
        self.devices.remove(device)
        self.referee.revoked(device.name)
        self.folder.changed()

    def restore(self, backup: Path) -> None:
        """Stop the publishers, put the backup in place, and start the first again."""
        for publisher in self.publishers:
            publisher.kill()
        self.folder.restore(backup)
        self.publisher.start()

    def has_newest(self, device: SimulatedDevice) -> bool:
        """Whether it runs what it is meant to, or holds that and has rejected it."""
        wanted, held = self.folder.plan.of(device.identity.name), device.core.store.held
        if wanted is None or held is None:
            return wanted is None
        head, current = held.signed.head, device.current
        is_held = (head.digest, head.is_pinned) == (wanted.digest, wanted.is_pinned)
        if not is_held or head.order < (self.epoch, wanted.version):
            return False
        return device.rejects(head.version) or bool(current and current.version == head.version)

    def converge(self, within_s: float = SETTLE_S) -> float:
        """Run until every device has the newest release, and return how long that took."""
        started_at = self.clock.now
        if not self.clock.run(within_s, until=lambda: all(map(self.has_newest, self.devices))):
            behind = ", ".join(d.name for d in self.devices if not self.has_newest(d))
            self.referee.fail(f"{behind} did not converge within {within_s:g} s")
        return self.clock.now - started_at

    def notices(self, event: str) -> list[Notice]:
        return [notice for _, _, notice in self.referee.notices if notice.event == event]

    def _link(self, profile: LinkProfile) -> Link:
        return Link(self.clock, self.rng, self.broker, profile)

    def _folder_at(self, path: Path) -> SimulatedFolder:
        folder = SimulatedFolder(path, self.clock, self.referee)
        self._resources.callback(folder.close)
        return folder
