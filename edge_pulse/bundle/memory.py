"""Takes memory only while the rest of the program is left some.

Linux rarely refuses memory: it kills the process once the pages are used. So this looks first.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

_RESERVE_BYTES = 32 * 2**20
_LOOK_EVERY_BYTES = 8 * 2**20
# Where a control group is mounted, its limit, its use, and its page cache's prefix in memory.stat.
_GROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Headroom:
    """Is told of memory that is about to be used, and raises MemoryError if that is too much."""

    def __init__(self) -> None:
        self._unchecked_bytes = 0

    def require(self, size: int) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes < _LOOK_EVERY_BYTES:
            return
        self._unchecked_bytes = 0
        if size + _RESERVE_BYTES > free_bytes():
            trim_heap()
            if size + _RESERVE_BYTES > free_bytes():
                raise MemoryError
        try:  # a limit on the address space
            mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            raise MemoryError from None


def trim_heap() -> None:
    """glibc keeps freed memory for the thread that took it, which may never take any again."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(root: Path = Path("/")) -> float:
    """What this process can take before it is killed. Infinite where that is unknown."""
    try:
        system = _counts(root / "proc/meminfo")
        free, swap = 1024 * system["MemAvailable:"], 1024 * system["SwapFree:"]
    except (OSError, KeyError, ValueError):
        return inf
    return min([free, *_free_in_groups(root)]) + swap


def _free_in_groups(root: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _GROUP_FILES:
                continue
            mount, limit, used, prefix = _GROUP_FILES[controller]
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / mount / group
                with suppress(OSError, KeyError, ValueError):  # it has no limit
                    free = int((folder / limit).read_text()) - int((folder / used).read_text())
                    stat = _counts(folder / "memory.stat")
                    yield free + stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}
