"""Varints, and a reader that never goes past the end of a patch."""

from edge_pulse.errors import PatchError

Bytes = bytes | bytearray | memoryview


def damaged(detail: str) -> PatchError:
    return PatchError(f"the patch is damaged ({detail}); fetch it again")


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


class Reader:
    def __init__(self, data: Bytes) -> None:
        self._data = memoryview(data).cast("B")
        self._offset = 0

    @property
    def at_end(self) -> bool:
        return self._offset == len(self._data)

    def peek(self, most_bytes: int) -> memoryview:
        return self._data[self._offset : self._offset + most_bytes]

    def take(self, size: int) -> memoryview:
        data = self.peek(size)
        if len(data) != size:
            raise damaged("it ends early")
        self._offset += size
        return data

    def byte(self) -> int:
        if self.at_end:
            raise damaged("it ends early")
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
