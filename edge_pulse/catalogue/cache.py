"""Recently used releases in memory, shared by the threads that publish, encode and send."""

import threading
from collections import OrderedDict

from edge_pulse.codec import TensorSet

MAX_BYTES = 64 * 2**20
_MAX_COUNT = 64


class ContentCache:
    """Holds the latest release that it was given whatever its size, and up to 64 MiB of others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: TensorSet | None = None
        self._latest_version = 0
        self._others: OrderedDict[bytes, TensorSet] = OrderedDict()

    def get(self, digest: bytes) -> TensorSet | None:
        with self._lock:
            if self._latest is not None and self._latest.digest == digest:
                return self._latest
            return self._others.get(digest)

    def put(self, content: TensorSet, version: int) -> None:
        """`version` is 0 for a content that is kept apart from the history."""
        with self._lock:
            if version and version >= self._latest_version:
                self._latest, self._latest_version = content, version
            if content.nbytes <= MAX_BYTES:
                self._others[content.digest] = content
                self._others.move_to_end(content.digest)
            while (
                len(self._others) > _MAX_COUNT
                or sum(other.nbytes for other in self._others.values()) > MAX_BYTES
            ):
                self._others.popitem(last=False)
