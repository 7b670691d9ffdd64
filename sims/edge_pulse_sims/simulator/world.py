"""One simulated fleet. Everything in it, keys included, follows from the seed."""

from dataclasses import replace
from random import Random
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.catalogue.releases import History
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.publisher.sender import CHUNK_BYTES
from edge_pulse.trust.credentials import (
    Certificate,
    DeviceIdentity,
    PublisherIdentity,
    TrustList,
    founded_by,
    public_half,
    sign_statement,
)
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.simulator.clock import Clock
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
        history: int = History.releases,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self.rng, self.clock, self.broker = Random(seed), Clock(), Broker()
        self.referee = Referee(self.clock, chunk_bytes)
        self._surroundings = Surroundings(self.clock, self.rng, self.referee)
        self._history, self._chunk_bytes = History(history), chunk_bytes
        self._root, self._signing = self._new_key(), self._new_key()
        content_key = self.rng.randbytes(32) if encrypt else None
        self._fleet = founded_by(self._root, public_half(self._signing), content_key)
        self.devices: list[SimulatedDevice] = []
        self._publishers: list[SimulatedPublisher] = []
        self.publisher = self.add_publisher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for publisher in self._publishers:
            publisher.close()

    def add_publisher(self) -> SimulatedPublisher:
        """A second one is a copy of the fleet folder, with a catalogue of its own."""
        identity, link = PublisherIdentity(self._fleet, self._signing), self._link(DATA_CENTRE)
        publisher = SimulatedPublisher(
            identity, self._surroundings, link, self._history, self._chunk_bytes
        )
        self._publishers.append(publisher)
        publisher.start()
        return publisher

    def add_device(
        self,
        profile: LinkProfile,
        *,
        max_bytes_per_s: float | None = None,
        identity: DeviceIdentity | None = None,
    ) -> SimulatedDevice:
        name = f"robot-{len(self.devices) + 1}"
        if identity is None:
            key = self._new_key()
            wrapping = X25519PrivateKey.from_private_bytes(key.private_bytes_raw())
            certificate = Certificate(name, public_half(key), public_half(wrapping))
            signed = sign_statement(certificate, self._fleet.id, self._root)
            identity = DeviceIdentity(self._fleet, name, key, wrapping, signed)
        link = self._link(profile)
        device = SimulatedDevice(identity, name, self._surroundings, link, max_bytes_per_s)
        self.devices.append(device)
        device.start()
        return device

    def rotate_keys(self, root: bool = False) -> None:
        """As `edge-pulse rotate` does."""
        old_root, self._signing = self._root, self._new_key()
        self._root = self._new_key() if root else old_root
        handed_to = public_half(self._root) if root else None
        trust = TrustList(self.epoch + 1, (public_half(self._signing),), (), handed_to)
        fleet = self._fleet.advanced_by(sign_statement(trust, self._fleet.id, old_root))
        self._fleet = replace(fleet, content_key=fleet.content_key and self.rng.randbytes(32))
        enrolled = frozenset(device.identity.certificate for device in self.devices)
        self.publisher.use_keys(PublisherIdentity(self._fleet, self._signing, enrolled))

    @property
    def epoch(self) -> int:
        return self._fleet.trust.epoch

    def has_newest(self, device: SimulatedDevice) -> bool:
        """Whether it runs what it is meant to, or holds that and has refused it."""
        wanted, held = self.publisher.plan.of(device.identity.name), device.follower.store.held
        if wanted is None or held is None:
            return wanted is None
        head, current = held.signed.head, device.current
        is_held = (head.digest, head.is_pinned) == (wanted.digest, wanted.is_pinned)
        if not is_held or head.order < (self.epoch, wanted.version):
            return False
        return device.refuses(head.version) or bool(current and current.version == head.version)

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

    def _new_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.rng.randbytes(32))
