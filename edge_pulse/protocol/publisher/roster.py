"""What the publisher remembers of each device. It could lose all of it."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.trust.credentials import Certificate, PublisherIdentity

MAX_DEVICES = 100_000


@dataclass(slots=True)
class Device:
    certificate: Certificate
    statuses: RateLimit = field(default_factory=lambda: RateLimit(per_second=4, burst=8))
    fetches: RateLimit = field(default_factory=lambda: RateLimit(per_second=200, burst=100))
    reports: RateLimit = field(default_factory=lambda: RateLimit(per_second=2, burst=8))
    instances: deque[bytes] = field(default_factory=lambda: deque(maxlen=2))
    is_shared: bool = False
    head: Head | None = None  # the highest that it has shown or been sent

    @property
    def name(self) -> str:
        return self.certificate.name

    def note_head(self, head: Head | None) -> None:
        if head and (self.head is None or head.order > self.head.order):
            self.head = head

    def turns_out_shared(self, instance: bytes) -> bool:
        """A restart changes the instance for good; only a duplicate brings the earlier one back."""
        if self.instances and self.instances[-1] == instance:
            return False
        is_news = instance in self.instances and not self.is_shared
        self.is_shared |= is_news
        self.instances.append(instance)
        return is_news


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
