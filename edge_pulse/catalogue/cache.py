"""Recently used releases in memory, shared by the thread that publishes and the one that sends."""

import threading
from collections import OrderedDict

from edge_pulse.codec import TensorSet

_MAX_BYTES = 64 * 2**20
_MAX_COUNT = 64


class ContentCache:
    """Holds the newest release whatever its size, and up to 64 MiB of others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._newest: TensorSet | None = None
        self._others: OrderedDict[bytes, TensorSet] = OrderedDict()

    def get(self, digest: bytes) -> TensorSet | None:
        with self._lock:
            if self._newest is not None and self._newest.digest == digest:
                return self._newest
            return self._others.get(digest)

    def put(self, content: TensorSet, is_newest: bool) -> None:
        with self._lock:
            if is_newest:
                self._newest = content
            self._others[content.digest] = content
            self._others.move_to_end(content.digest)
            while (
                len(self._others) > _MAX_COUNT
                or sum(other.nbytes for other in self._others.values()) > _MAX_BYTES
            ):
                self._others.popitem(last=False)
