"""Varints, and a reader that never goes past the end of a patch."""

from collections.abc import Callable, Iterator

from edge_pulse.errors import PatchError

Buffer = bytes | bytearray | memoryview


def damaged(detail: str) -> PatchError:
    return PatchError(f"the patch is damaged ({detail}); fetch it again")


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


class Stretch:
    """Bytes that are fetched as they are needed, such as those of a file.

    `fetch(start, size)` is asked only for bytes that the stretch has.
    """

    BLOCK_BYTES = 2**20

    def __init__(self, fetch: Callable[[int, int], Buffer], size: int, start: int = 0) -> None:
        self._fetch, self._size, self._start = fetch, size, start

    @classmethod
    def of(cls, data: Buffer) -> "Stretch":
        view = memoryview(data).cast("B")
        return cls(lambda start, size: view[start : start + size], len(view))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> int:
        return self.read(index, 1)[0]

    def part(self, start: int, most_bytes: int) -> "Stretch":
        size = max(min(most_bytes, self._size - start), 0)
        return Stretch(self._fetch, size, self._start + start)

    def read(self, start: int, most_bytes: int) -> Buffer:
        size = min(most_bytes, self._size - start)
        data = self._fetch(self._start + start, size) if size > 0 else b""
        if len(data) < size:
            raise damaged("it ends early")
        return data

    def blocks(self) -> Iterator[Buffer]:
        for start in range(0, self._size, self.BLOCK_BYTES):
            yield self.read(start, self.BLOCK_BYTES)


Bytes = Buffer | Stretch  # what a patch may be


class Reader:
    """Of a Stretch it holds only a window. What it has returned stays valid when that moves."""

    def __init__(self, data: Bytes) -> None:
        self._source = data if isinstance(data, Stretch) else Stretch.of(data)
        self._data = memoryview(b"" if isinstance(data, Stretch) else data).cast("B")
        self._offset = 0  # in the window
        self._unread_bytes = len(self._source) - len(self._data)  # after the window

    @property
    def left_bytes(self) -> int:
        return len(self._data) - self._offset + self._unread_bytes

    @property
    def at_end(self) -> bool:
        return not self.left_bytes

    def peek(self, most_bytes: int) -> memoryview:
        if self._unread_bytes and self._offset + most_bytes > len(self._data):
            # With as much again, no run of long peeks and short takes reads a byte over twice.
            self._move_window(self.left_bytes, most_bytes + max(most_bytes, Stretch.BLOCK_BYTES))
        return self._data[self._offset : self._offset + most_bytes]

    def take(self, size: int) -> memoryview:
        if size > self.left_bytes:
            raise damaged("it ends early")
        data = self.peek(size)
        self._offset += size
        return data

    def skip(self, size: int) -> Stretch:
        """Like `take`, without reading the bytes."""
        left_bytes = self.left_bytes
        if size > left_bytes:
            raise damaged("it ends early")
        start = len(self._source) - left_bytes
        if self._offset + size <= len(self._data):
            self._offset += size
        else:
            self._move_window(left_bytes - size, 0)
        return self._source.part(start, size)

    def byte(self) -> int:
        if self._offset == len(self._data):
            return self.take(1)[0]
        self._offset += 1
        return self._data[self._offset - 1]

    def varint(self, most: int) -> int:
        value = 0
        for shift in range(0, 63, 7):
            byte = self.byte()
            value |= (byte & 127) << shift
            if value > most:
                break
            if byte < 128:
                return value
        raise damaged("a number is out of range")

    def _move_window(self, left_bytes: int, most_bytes: int) -> None:
        self._data = memoryview(self._source.read(len(self._source) - left_bytes, most_bytes))
        self._offset, self._unread_bytes = 0, left_bytes - len(self._data)
