"""What a device must remember besides its releases: its fleet's newest keys, and its decisions."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

import msgspec

from edge_pulse.disk import Disk
from edge_pulse.errors import MessageError
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import Rejection
from edge_pulse.subscribing.records import read_record, write_record
from edge_pulse.trust.credentials import Fleet, Key, unpack

_TRUST, _DECISIONS, _PREPARING = "trust", "verdicts", "preparing"


class Decisions(msgspec.Struct, frozen=True, array_like=True):
    rejected: tuple[Head, ...] = ()  # while in use; their contents are not tried again
    last_rejection: Rejection | None = None  # for the cloud
    passed_over: tuple[int, int] = (0, 0)  # up to this order, `chosen` was preferred to the rest
    chosen: Head | None = None
    confirmed: Head | None = None
    unheard: tuple[Rejection, ...] = ()  # those before the last that the cloud has not confirmed


class _Learned(msgspec.Struct, array_like=True):
    epoch: int
    lists: list[bytes]
    content_key: Key | None


_State = TypeVar("_State", Decisions, _Learned)


class StateStore:
    """Each file has a spare, since a bad bit must not bring back a rejected release or old key."""

    def __init__(self, disk: Disk, enrolled: Fleet) -> None:
        self._disk, self._lock = disk, threading.Lock()
        self.damaged: list[str] = []
        self.decisions = self._read(_DECISIONS, Decisions) or Decisions()
        self.fleet = _advanced(enrolled, self._read(_TRUST, _Learned))

    def save_fleet(self, fleet: Fleet) -> None:
        if fleet is not self.fleet:
            lists = [link.signed for link in fleet.chain]
            self._write(_TRUST, _Learned(fleet.trust.epoch, lists, fleet.content_key))
            self.fleet = fleet

    def save_decisions(self, latest: Callable[[], Decisions]) -> None:
        """Any thread may call this."""
        with self._lock:
            if (decisions := latest()) != self.decisions:
                self._write(_DECISIONS, decisions)
                self.decisions = decisions

    @contextmanager
    def preparing(self, head: Head) -> Iterator[int]:
        """Yield how often the process has died in here with this content."""
        name, deaths = f"{_PREPARING}-{head.digest[:8].hex()}", 0
        with suppress(OSError):  # a full or read-only disk can still boot
            self._disk.append(name, b"!")
            deaths = len(self._disk.read(name)) - 1
        try:
            yield deaths
        finally:
            with suppress(OSError):
                self._disk.remove(name)

    def _read(self, name: str, kind: type[_State]) -> _State | None:
        for copy in (name, f"{name}.spare"):
            if copy in self._disk.names():
                with suppress(MessageError):
                    return unpack(kind, read_record(self._disk, copy) or b"")
                self.damaged.append(copy)
        return None

    def _write(self, name: str, state: Decisions | _Learned) -> None:
        for copy in (name, f"{name}.spare"):
            write_record(self._disk, copy, msgspec.msgpack.encode(state))


def _advanced(enrolled: Fleet, learned: _Learned | None) -> Fleet:
    if learned is None or learned.epoch < enrolled.trust.epoch:  # it may be enrolled anew
        return enrolled
    fleet = enrolled
    for signed in learned.lists:
        with suppress(MessageError):  # by a root key from before the enrolment
            fleet = fleet.advanced_by(signed)
    return replace(fleet, content_key=learned.content_key or enrolled.content_key)
