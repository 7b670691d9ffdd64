"""A device's uploads that the cloud does not have yet. When it is full, the oldest make way.

Nothing here is synced: experience is cheaper to lose in a power cut than flash is to wear. An
upload that cannot be written waits in memory, within the same bounds.
"""

import re
import threading
from collections import OrderedDict, deque
from contextlib import suppress

import msgspec

from edge_pulse.disk import Disk
from edge_pulse.errors import MessageError
from edge_pulse.protocol.messages import Package
from edge_pulse.subscribing.records import header_for, whole_records
from edge_pulse.trust.credentials import unpack

MAX_OUTBOX_BYTES = 64 * 2**20
MAX_PACKAGES = 4096
_FILE_NAME = re.compile(r"upload-(\d{1,18})-([0-9a-f]{24})-(\d{1,10})", re.ASCII)


class Outbox:
    """Any thread may `add` and `make_room`. One thread makes the other calls."""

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
        self._in_memory: dict[bytes, Package] = {}
        self._room_wanted = 0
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

    def make_room(self, size: int) -> None:
        """Releases and keys need a full disk more. The next `write` frees this much, if it can."""
        self._room_wanted = size

    def write(self) -> OSError | None:
        """Return what kept an upload from the disk, if anything did."""
        with self._lock:
            packages, self._unwritten = self._unwritten, deque()
            self._unwritten_bytes = 0
            wanted, self._room_wanted = self._room_wanted, 0
        for package_id in list(self._files) if wanted else ():
            if wanted > 0 and package_id not in self._in_memory:
                wanted -= self._lose(package_id)
        errors = [error for package in packages if (error := self._write(package))]
        for package in list(self._in_memory.values()) if packages and not errors else ():
            if error := self._store(package, _record_of(package)):  # the disk seemed to work again
                return error
        return errors[-1] if errors else None

    def newest(self) -> Package | None:
        """Newest first, since a learner has least use for the oldest."""
        for package_id, (name, _) in reversed(list(self._files.items())):
            try:
                return self._in_memory.get(package_id) or unpack(
                    Package, next(whole_records(self._disk.read(name)), b"")
                )
            except (MessageError, FileNotFoundError):
                self._lose(package_id)
            except OSError:
                continue  # it may be readable later
        return None

    def done(self, package_id: bytes) -> None:
        self.sent += 1
        self._remove(package_id)

    def _lose(self, package_id: bytes) -> int:
        self.lost += 1
        return self._remove(package_id)

    def _remove(self, package_id: bytes) -> int:
        name, size = self._files.pop(package_id, ("", 0))
        self._bytes -= size
        if name and not self._in_memory.pop(package_id, None):
            with suppress(OSError):
                self._disk.remove(name)
        return size

    def _write(self, package: Package) -> OSError | None:
        record, self._serial = _record_of(package), self._serial + 1
        while self._files and (
            self._bytes + len(record) > self._max_bytes or len(self._files) >= MAX_PACKAGES
        ):
            self._lose(next(iter(self._files)))
        name = f"upload-{self._serial}-{package.id.hex()}-{len(record)}"
        self._files[package.id] = name, len(record)
        self._bytes += len(record)
        return self._store(package, record)

    def _store(self, package: Package, record: bytes) -> OSError | None:
        name, _ = self._files[package.id]
        try:
            self._disk.append(name, record)
        except OSError as error:
            self._in_memory[package.id] = package
            with suppress(OSError):
                self._disk.remove(name)
            return error
        self._in_memory.pop(package.id, None)
        return None


def _record_of(package: Package) -> bytes:
    payload = msgspec.msgpack.encode(package)
    return header_for(payload) + payload
