"""What the publisher remembers of each device. It could lose all of it."""

from collections import OrderedDict
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from edge_pulse.protocol.messages import COMMON_FORMAT, NO_BASE, Head
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.protocol.publisher.transfers import Encoded, Request
from edge_pulse.trust.credentials import Certificate, PublisherIdentity

MAX_DEVICES = 100_000
_FETCHING_S = 5.0  # a device that fetches asks more often than this
_LEAST_TIMED_S = 1.0


@dataclass(slots=True)
class Download:
    """How far a device has come with one transfer, as its requests show."""

    id: bytes
    base: bytes
    digest: bytes
    last_index: int
    chunk_bytes: int
    began_at: float
    began_index: int
    asked_at: float
    index: int

    @property
    def left_bytes(self) -> int:
        """That it has not asked for yet."""
        return (self.last_index - self.index) * self.chunk_bytes

    @property
    def left_s(self) -> float:
        """Until it asks for the last chunk, at its pace so far."""
        took_s, done = self.asked_at - self.began_at, self.index - self.began_index
        if took_s < _LEAST_TIMED_S or done <= 0:
            return inf
        return (self.last_index - self.index) * took_s / done


class Prepared(NamedTuple):
    """A transfer that was made for a device before it asked."""

    request: Request
    until: float


@dataclass(slots=True)
class Device:
    certificate: Certificate
    statuses: RateLimit = field(default_factory=lambda: RateLimit(per_second=4, burst=8))
    fetches: RateLimit = field(default_factory=lambda: RateLimit(per_second=200, burst=100))
    reports: RateLimit = field(default_factory=lambda: RateLimit(per_second=2, burst=8))
    head: Head | None = None  # the highest that it has shown or been sent
    newest_format: int = COMMON_FORMAT  # by its last request, since it may have been downgraded
    is_too_old: bool = False  # for what it should run, as the operator has been told
    download: Download | None = None
    prepared: Prepared | None = None

    @property
    def name(self) -> str:
        return self.certificate.name

    def note_head(self, head: Head | None) -> None:
        if head and (self.head is None or head.order > self.head.order):
            self.head = head

    def note_fetch(self, now: float, encoded: Encoded, index: int) -> None:
        transfer, known = encoded.transfer, self.download
        if known and known.id == transfer.id:
            known.asked_at, known.index = now, max(known.index, index)
        else:
            what = transfer.id, transfer.base, encoded.digest, transfer.chunk_count - 1
            self.download = Download(*what, transfer.chunk_bytes, now, index, now, index)

    def under_way(self, now: float, base: bytes) -> Download | None:
        """What it is still fetching, given that it holds `base`."""
        known = self.download
        if known is None or known.digest == base or known.base not in (base, NO_BASE):
            return None
        return known if now < known.asked_at + _FETCHING_S else None


class Roster:
    def __init__(self, identity: PublisherIdentity) -> None:
        self._identity = identity
        self._certificates: OrderedDict[bytes, Certificate] = OrderedDict()
        self._devices: OrderedDict[str, Device] = OrderedDict()

    def certified(self, certificate: bytes) -> Certificate:
        """Remembered, which halves the signatures to check."""
        if certificate not in self._certificates:
            self._certificates[certificate] = self._identity.certified(certificate)
            if len(self._certificates) > MAX_DEVICES:
                self._certificates.popitem(last=False)
        return self._certificates[certificate]

    def get(self, name: str) -> Device | None:
        return self._devices.get(name)

    def heard_from(self, certificate: Certificate) -> Device:
        device = self._devices.pop(certificate.name, None)
        if device is None or device.certificate != certificate:
            device = Device(certificate)
        self._devices[certificate.name] = device
        if len(self._devices) > MAX_DEVICES:
            self._devices.popitem(last=False)
        return device
