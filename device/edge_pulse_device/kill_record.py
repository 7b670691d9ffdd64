"""Tells the next start that the agent was killed, and under which release.

SIGKILL leaves no trace, so a release is noted before it is loaded, and struck out by a clean exit.
The note names the machine's boot, so a power cut blames nothing. The kernel's count of kills for
memory tells those from an operator's.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
VMSTAT = Path("/proc/vmstat")
MOST_KILLS = 2


class Note(msgspec.Struct, frozen=True):
    format: Literal[1] = 1
    boot: str = ""
    version: int = 0  # the last to be loaded, or 0 after a clean exit
    oom_kills: int = 0  # the kernel's count at that time
    killed_version: int = 0
    kills: int = 0  # under `killed_version`, since the boot


class Kill(NamedTuple):
    version: int
    reason: str
    is_certain: bool  # or else it may have been an operator


class KillRecord:
    """Nothing is synced, since only the same boot reads it. A disk that fails blames nothing."""

    def __init__(self, path: Path, is_excused: bool = False) -> None:
        self._path = path
        self._note = note = Note(boot=_text_of(BOOT_ID).strip())
        with suppress(msgspec.DecodeError):
            stored = msgspec.json.decode(_text_of(path), type=Note)
            note = stored if note.boot and stored.boot == note.boot else note
        if is_excused:
            note = replace(note, version=0)
        self.kill: Kill | None = None
        if note.version:
            earlier = note.kills if note.killed_version == note.version else 0
            note = replace(note, killed_version=note.version, kills=earlier + 1)
        if note.version and _oom_kills() > note.oom_kills:
            self.kill = Kill(note.version, "the agent was killed when memory ran out", True)
        elif note.kills >= MOST_KILLS:
            reason = f"the agent died {note.kills} times; pin it, or reboot, to try it again"
            self.kill = Kill(note.killed_version, reason, False)
        # A note that cannot be struck out would count one kill again at every start.
        if not self._write(replace(note, version=0)):
            self.kill = None

    def loading(self, version: int) -> int:
        """Return the version that was noted before."""
        before = self._note.version
        self._write(replace(self._note, version=version, oom_kills=_oom_kills()))
        return before

    def close(self) -> None:
        self.loading(0)

    def _write(self, note: Note) -> bool:
        self._note, unfinished = note, self._path.with_name(f"{self._path.name}.new")
        with suppress(OSError):
            unfinished.write_bytes(msgspec.json.encode(note) + b"\n")
            unfinished.replace(self._path)
            return True
        return False


def _oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)$", _text_of(VMSTAT), re.MULTILINE)
    return int(found[1]) if found else 0


def _text_of(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
