"""What must hold at every moment of a run, judged apart from the code under test."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from numpy.typing import NDArray

from edge_pulse.bundle.release import Release
from edge_pulse.errors import MessageError
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.device.receiver import MAX_DOWNLOADS
from edge_pulse.protocol.messages import MAX_FETCH_CHUNKS, MAX_STREAMED_BYTES, Chunk, Head
from edge_pulse.protocol.publisher.dispatch import MAX_REPLIES
from edge_pulse.protocol.publisher.jobs import MAX_ORDERS
from edge_pulse.protocol.publisher.plan import Entry, Plan
from edge_pulse.protocol.publisher.transfers import MAX_QUEUED_CHUNKS, MAX_TRANSFERS
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.subscribing.sync import UNEXPECTED
from edge_pulse_sims.simulator.clock import Clock

Weights = Mapping[str, NDArray[Any]]

_MOST_SNAPSHOTS_ON_DISK = 7  # three chains of two, and one download
_MOST_HEADER_BYTES = 200  # per stored file or chunk
_MOST_NOTES_BYTES = 4096  # two copies of the trust lists of ten rotations


class Violation(Exception):
    """The system broke a promise."""


@dataclass
class _Lease:
    """What is known of the processes that share one fleet folder."""

    running: set[str] = field(default_factory=set)
    serving: str | None = None
    owed: Entry | None = None  # published, and neither announced nor reported as unsent


class Referee:
    def __init__(self, clock: Clock, chunk_bytes: int) -> None:
        self._clock, self._chunk_bytes = clock, chunk_bytes
        self._fingerprints: dict[bytes, bytes] = {}
        self._releases: set[tuple[int, bytes]] = set()
        self._accepted: dict[str, tuple[tuple[int, int], bytes]] = {}
        self._planned: set[tuple[str | None, bytes]] = set()  # None is the whole channel
        self._leases: defaultdict[object, _Lease] = defaultdict(_Lease)
        self._played: set[bytes] = set()
        self._revoked: dict[str, set[bytes]] = {}  # and the contents that were published by then
        self._largest_bytes = 0
        self._trace = hashlib.sha256()
        self.rotten: set[str] = set()  # devices whose disk was damaged on purpose
        self.notices: list[tuple[float, str, Notice]] = []
        self._queue_bounds = {
            "downloads": MAX_DOWNLOADS,
            "asked chunks": MAX_FETCH_CHUNKS,
            "pushed chunks": MAX_STREAMED_BYTES // chunk_bytes,
            "requested chunks": MAX_QUEUED_CHUNKS,
            "replies": MAX_REPLIES,
            "transfers": MAX_TRANSFERS,
            "orders": MAX_ORDERS,
        }

    @property
    def trace(self) -> str:
        """Differs between two runs if any message or its time did."""
        return self._trace.hexdigest()[:16]

    def sent(self, payload: bytes) -> None:
        # Not the bytes themselves, since keys are drawn anew for each run.
        self._trace.update(f"{self._clock.now!r} {len(payload)}".encode() + payload[:2])

    def sent_from(self, folder: object, wire: Wire, payload: bytes) -> None:
        """`wire` has the keys that are in the publisher's folder now."""
        lease, kind = self._leases[folder], kind_of(payload)
        try:
            signed = (
                wire.open_from_publisher(payload)[0] if issubclass(kind, Head | Chunk) else None
            )
        except MessageError:
            self.fail(f"a {kind.__name__} was sent under keys that have been replaced")
        if signed and kind is Head and lease.owed and signed.head.version >= lease.owed.version:
            lease.owed = None

    def started(self, folder: object, publisher: str) -> None:
        self._leases[folder].running.add(publisher)

    def is_serving(self, folder: object, publisher: str) -> None:
        lease = self._leases[folder]
        if lease.serving:
            self.fail(f"{publisher} and {lease.serving} both send one folder's channel")
        lease.serving = publisher

    def is_owed(self, folder: object, entry: Entry | None) -> None:
        self._leases[folder].owed = entry

    def exited(self, folder: object, publisher: str) -> None:
        lease = self._leases[folder]
        lease.running.remove(publisher)
        if lease.serving == publisher:
            lease.serving = None
        if lease.owed and not lease.running:
            self.fail(f"every publisher closed, and version {lease.owed.version} was never sent")

    def published(self, entry: Entry, weights: Weights) -> None:
        self._fingerprints[entry.digest] = _fingerprint(weights)
        self._largest_bytes = max(self._largest_bytes, sum(w.nbytes for w in weights.values()))

    def played(self, digest: bytes) -> float:
        """Return an episode's return under this content."""
        self._played.add(digest)
        return _score(digest)

    def promoted(self, before: Entry, after: Entry) -> None:
        """A staged channel's release has changed, and no operator asked for it."""
        if after.digest != before.digest and after.digest not in self._played:
            self.fail(f"version {after.version} went to everyone, though no device had tried it")
        if _score(after.digest) < _score(before.digest):
            self.fail(f"version {after.version} went to everyone, though it does worse")

    def revoked(self, device: str) -> None:
        self._revoked[device] = set(self._fingerprints)

    def planned(self, plan: Plan, issued: list[tuple[int, bytes]]) -> None:
        self._releases.update(issued)
        self._planned.update((name, wanted.digest) for name, wanted in plan.exceptions.items())
        if plan.channel:
            self._planned.add((None, plan.channel.digest))

    def activated(self, device: str, identity: str, release: Release) -> None:
        digest = bytes.fromhex(release.digest)
        is_published = (release.version, digest) in self._releases
        if not is_published or self._fingerprints.get(digest) != _fingerprint(release.weights):
            self.fail(f"{device} activated a version {release.version} that was never published")
        if self._planned.isdisjoint({(None, digest), (identity, digest)}):
            self.fail(f"{device} activated version {release.version}, which was not meant for it")
        if identity in self._revoked and digest not in self._revoked[identity]:
            self.fail(f"{device} got version {release.version}, published after its revocation")

    def accepted(self, device: str, order: tuple[int, int], digest: bytes) -> None:
        highest, its_digest = self._accepted.get(device, ((0, 0), b""))
        if order < highest:
            self.fail(f"{device}'s accepted head fell from {highest} to {order}")
        if order == highest and digest != its_digest:
            self.fail(f"{device} accepted two contents for version {order[1]}")
        self._accepted[device] = order, digest

    def noticed(self, party: str, notice: Notice) -> None:
        self.notices.append((self._clock.now, party, notice))
        # Every simulated party is honest, so these can only come from a bug.
        is_damage = notice.event == "store_damaged" and party not in self.rotten
        is_revoked = self._revoked and notice.message.endswith(("is revoked", "fleet's root key"))
        is_drop = notice.event == "dropped" and not is_revoked
        if is_damage or is_drop or notice.event == "apply_failed" or UNEXPECTED in notice.message:
            self.fail(f"{party}: {notice.message}")

    def queues(self, party: str, lengths: dict[str, int]) -> None:
        for queue, length in lengths.items():
            if length > self._queue_bounds[queue]:
                self.fail(f"{party} has {length} {queue}, above {self._queue_bounds[queue]}")

    def disk(self, device: str, used_bytes: int, files: int) -> None:
        # Each spooled chunk carries two signed headers.
        spooled = 2 * (self._largest_bytes // self._chunk_bytes + 2)
        headers = _MOST_HEADER_BYTES * (files + spooled) + _MOST_NOTES_BYTES
        if used_bytes > _MOST_SNAPSHOTS_ON_DISK * self._largest_bytes + headers:
            self.fail(f"{device} uses {used_bytes} bytes for releases of {self._largest_bytes}")

    def fail(self, what: str) -> NoReturn:
        raise Violation(f"at {self._clock.now:.3f} s, {what}")


def _score(digest: bytes) -> float:
    return 100.0 if digest[0] % 3 else 50.0


def _fingerprint(weights: Weights) -> bytes:
    fingerprint = hashlib.sha256()
    for name, array in sorted(weights.items()):
        fingerprint.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return fingerprint.digest()
