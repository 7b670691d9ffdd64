"""A device's uploads that the cloud does not have yet. When it is full, the oldest make way.

Nothing here is synced: experience is cheaper to lose in a power cut than flash is to wear.
"""

import re
import threading
from collections import OrderedDict, deque
from contextlib import suppress

import msgspec

from edge_pulse.disk import Disk
from edge_pulse.errors import MessageError
from edge_pulse.protocol.device.uploader import Package
from edge_pulse.subscribing.records import header_for, read_record
from edge_pulse.trust.credentials import unpack

MAX_OUTBOX_BYTES = 64 * 2**20
MAX_PACKAGES = 4096
_FILE_NAME = re.compile(r"upload-(\d{1,18})-([0-9a-f]{24})-(\d{1,10})", re.ASCII)


class Outbox:
    """Any thread may `add`. One thread makes the other calls."""

    def __init__(self, disk: Disk, max_bytes: int) -> None:
        self._disk, self._max_bytes, self._lock = disk, max_bytes, threading.Lock()
        self._unwritten: deque[Package] = deque()
        self._unwritten_bytes = 0
        found = sorted(
            filter(None, map(_FILE_NAME.fullmatch, disk.names())), key=lambda m: int(m[1])
        )
        self._files = OrderedDict((bytes.fromhex(m[2]), (m[0], int(m[3]))) for m in found)
        self._bytes = sum(size for _, size in self._files.values())
        self._serial = int(found[-1][1]) if found else 0
        self._unstorable: Package | None = None
        self.sent = self.lost = 0

    def add(self, package: Package) -> None:
        """Memory has the disk's bounds, so a burst that fits there is not lost on the way."""
        with self._lock:
            self._unwritten_bytes += len(package.data)
            while self._unwritten and (
                self._unwritten_bytes > self._max_bytes or len(self._unwritten) >= MAX_PACKAGES
            ):
                self._unwritten_bytes -= len(self._unwritten.popleft().data)
                self.lost += 1
            self._unwritten.append(package)

    def write(self) -> None:
        with self._lock:
            packages, self._unwritten = self._unwritten, deque()
            self._unwritten_bytes = 0
        for package in packages:
            self._write(package)

    def newest(self) -> Package | None:
        """Newest first, since a learner has least use for the oldest."""
        package, self._unstorable = self._unstorable, None
        while package is None and self._files:
            package_id = next(reversed(self._files))
            try:
                record = read_record(self._disk, self._files[package_id][0])
                package = unpack(Package, record or b"")
            except MessageError:
                self._remove(package_id)
                self.lost += 1
        return package

    def done(self, package_id: bytes) -> None:
        self.sent += 1
        self._remove(package_id)

    def _remove(self, package_id: bytes) -> None:
        if package_id in self._files:
            name, size = self._files.pop(package_id)
            self._bytes -= size
            with suppress(OSError):
                self._disk.remove(name)

    def _write(self, package: Package) -> None:
        payload, self._serial = msgspec.msgpack.encode(package), self._serial + 1
        record = header_for(payload) + payload
        while self._files and (
            self._bytes + len(record) > self._max_bytes or len(self._files) >= MAX_PACKAGES
        ):
            self._remove(next(iter(self._files)))
            self.lost += 1
        name = f"upload-{self._serial}-{package.id.hex()}-{len(record)}"
        self._files[package.id] = name, len(record)
        self._bytes += len(record)
        try:
            self._disk.append(name, record)
        except OSError:  # releases need the room more
            self.lost += len(self._files) - 1 + (self._unstorable is not None)
            for package_id in list(self._files):
                self._remove(package_id)
            self._unstorable = package
