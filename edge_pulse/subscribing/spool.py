"""The signed chunks of one unfinished download, kept so that a restart resumes it.

It is only a cache: nothing here is synced, and whatever is lost is fetched again.
"""

from contextlib import suppress

from edge_pulse.disk import Disk
from edge_pulse.subscribing.records import HEADER_BYTES, header_for, whole_records

_NAME = "download"


class Spool:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._transfer_id: bytes | None = None
        self._has_failed = False

    def load(self) -> list[bytes]:
        try:
            records = list(whole_records(self._disk.read(_NAME)))
            # A torn tail would hide all that is appended after it.
            self._disk.truncate(_NAME, sum(HEADER_BYTES + len(record) for record in records))
        except OSError:
            return []
        if not records:
            return []
        self._transfer_id = bytes(records[0])
        return [bytes(record) for record in records[1:]]

    def keep(self, transfer_id: bytes, message: bytes) -> None:
        try:
            if transfer_id != self._transfer_id:
                self._transfer_id, self._has_failed = transfer_id, False
                self._disk.remove(_NAME)
                self._disk.append(_NAME, header_for(transfer_id) + transfer_id)
            if not self._has_failed:
                self._disk.append(_NAME, header_for(message) + message)
        except OSError:
            self._has_failed = True

    def discard(self, transfer_id: bytes) -> None:
        if transfer_id == self._transfer_id:
            self.clear()

    def clear(self) -> None:
        self._transfer_id = None
        with suppress(OSError):
            self._disk.remove(_NAME)
