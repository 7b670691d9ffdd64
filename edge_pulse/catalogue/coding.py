"""The codec as the catalogue uses it. A lack of memory is a MemoryError, and never damage."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edge_pulse import codec
from edge_pulse.bundle.large_content import LargeContent
from edge_pulse.bundle.memory import Headroom, trim_heap
from edge_pulse.bundle.spending import Base, SpentError
from edge_pulse.catalogue import cache
from edge_pulse.catalogue.blobs import Blob, HeldFile, has_ample_room, nameless_file
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import FLOAT8
from edge_pulse.codec.formats import MOVES_FORMAT
from edge_pulse.codec.threads import usable_threads
from edge_pulse.codec.wire import Stretch
from edge_pulse.errors import EdgePulseError, NoMemoryError
from edge_pulse.protocol.patch_lists import read_transfer
from edge_pulse.protocol.publisher.plan import Data

ANY_SIZE = 2**62  # our own patches; the size was checked when they were published


def least_format_of(content: TensorSet) -> int:
    """The oldest patch format that can carry it."""
    has_float8 = any(array.dtype in FLOAT8 for array in content.values())
    return MOVES_FORMAT if has_float8 else codec.OLDEST_FORMAT


@contextmanager
def heap_trimmed(size_bytes: int) -> Iterator[None]:
    """Around a large copy on one thread, since another cannot reuse what that thread has freed."""
    trim = trim_heap if size_bytes > cache.MAX_BYTES else lambda: None
    trim()
    try:
        yield
    finally:
        trim()


class Coder:
    """The patches of a large release pass through memory a block at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_stopped = folder, False

    def stop(self) -> None:
        """Make the work in hand fail soon, and all later work. Any thread may call this."""
        self._is_stopped = True

    def encode(self, old: TensorSet, new: TensorSet, newest_format: int) -> Data:
        """In a later format only if the content leaves no choice."""
        self._go_on()
        threads, newest_format = usable_threads(), max(newest_format, least_format_of(new))
        try:
            with suppress(OSError):  # memory may still do
                if new.nbytes > cache.MAX_BYTES and has_ample_room(self._folder, new.nbytes):
                    with _Watched(nameless_file(self._folder), self._go_on) as file:
                        codec.encode_into(lambda _: file, old, new, threads, newest_format)
                        return HeldFile(self._folder, file)
            return codec.encode(old, new, threads=threads, newest_format=newest_format)
        except NoMemoryError as error:
            raise MemoryError(str(error)) from None

    def replay(self, base: TensorSet, patches: Sequence[Blob]) -> TensorSet:
        """The contents on the way, and the last, take the memory of one between them."""
        with suppress(SpentError):
            return self._replay(base, patches, spend=True)
        return self._replay(base, patches, spend=False)

    def apply(self, content: TensorSet, transfer: Data, max_bytes: int) -> TensorSet:
        """For patches from elsewhere. `content` is left as it is."""
        data = self._stoppable(lambda at, size: bytes(transfer[at : at + size]), len(transfer))
        headroom = Headroom()
        for patch in read_transfer(data):
            content = _decode(Base(content, headroom, spend=False), patch, max_bytes)
        return content

    def _replay(self, content: TensorSet, patches: Sequence[Blob], spend: bool) -> TensorSet:
        headroom = Headroom()
        for patch in patches:
            if content.nbytes > cache.MAX_BYTES:
                content = LargeContent(content)
            data = self._stoppable(patch.read, len(patch))
            content = _decode(Base(content, headroom, spend), data, ANY_SIZE)
        return content

    def _stoppable(self, read: Callable[[int, int], bytes], size: int) -> Stretch:
        def fetch(start: int, size: int) -> bytes:
            self._go_on()
            return read(start, size)

        return Stretch(fetch, size)

    def _go_on(self) -> None:
        if self._is_stopped:
            raise EdgePulseError("this publisher is closing; another will make the transfer")


def _decode(old: TensorSet, patch: Stretch, max_bytes: int) -> TensorSet:
    try:
        return codec.decode(old, patch, max_bytes=max_bytes)
    except NoMemoryError as error:
        raise MemoryError(str(error)) from None


class _Watched(io.BufferedRandom):
    def __init__(self, file: io.RawIOBase, before_write: Callable[[], None]) -> None:
        super().__init__(file)
        self._before_write = before_write

    def write(self, data: Any) -> int:
        self._before_write()
        return super().write(data)
