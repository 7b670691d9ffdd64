"""Which of a device's releases is current, which is in use, and which it would fall back to.

The control thread and the background thread both call it. Nothing here waits for IO.
"""

import threading
from typing import NamedTuple

from msgspec.structs import replace

from edge_pulse.bundle.release import Release
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import Rejection, shortened, tag_of
from edge_pulse.subscribing.state_store import Verdicts

MAX_BANNED = 2048  # more than a store holds


class Ready(NamedTuple):
    head: Head
    release: Release


class Lineup:
    def __init__(self, verdicts: Verdicts) -> None:
        self._lock = threading.RLock()  # a signal handler may reject
        self.verdicts = verdicts
        self.current: Ready | None = None
        self._taken: Ready | None = None
        self._fallback: Ready | None = None
        self._has_taken = False
        self.needs_replacement = False  # the current one was rejected, with no fallback in memory

    @property
    def active(self) -> Head | None:
        """A program that never calls `take` is assumed to run the current release."""
        ready = self._taken if self._has_taken else self.current
        return ready.head if ready and not self.is_banned(ready.head) else None

    @property
    def heads_to_keep(self) -> set[Head]:
        with self._lock:
            spare = self.verdicts.confirmed or (self._fallback and self._fallback.head)
            in_use = {ready.head for ready in (self.current, self._taken) if ready}
            return in_use | {spare} if spare else in_use

    def is_banned(self, head: Head) -> bool:
        return any(banned.digest == head.digest for banned in self.verdicts.banned)

    def pardon(self, pin: Head) -> None:
        """An operator's later pin overrules a rejection. The same pin in a new epoch does not."""
        with self._lock:
            stay = (
                b
                for b in self.verdicts.banned
                if b.digest != pin.digest or b.order >= pin.order or b.version == pin.version
            )
            self.verdicts = replace(self.verdicts, banned=tuple(stay))

    def offer(self, ready: Ready) -> bool:
        with self._lock:
            if self.is_banned(ready.head):
                return False
            self.current, self.needs_replacement = ready, False
            confirmed = self.verdicts.confirmed
            if confirmed and confirmed.digest == ready.head.digest:
                self._fallback = ready
            return True

    def take(self) -> Release | None:
        if self.current is self._taken and self._has_taken:
            return None
        with self._lock:
            before, self._taken, self._has_taken = self._taken, self.current, True
            if self._taken is None:
                return None
            is_other = before and before.head.digest != self._taken.head.digest
            if before and is_other and not (self.verdicts.confirmed or self.is_banned(before.head)):
                self._fallback = before
            return self._taken.release

    def confirm(self, release: Release) -> None:
        with self._lock:
            ready = self._find(release)
            if ready and not self.is_banned(ready.head):
                self._fallback = ready
                self.verdicts = replace(self.verdicts, confirmed=ready.head)

    def ban(self, release: Release, reason: str, held: Head) -> bool:
        """Return whether that is news. `held` is the newest stored release."""
        with self._lock:
            found, digest = self._find(release), bytes.fromhex(release.digest)
            head = found.head if found else Head(held.epoch, release.version, digest)
            if self.is_banned(head):
                return False
            # A pin that is stored, taken or not, came before this rejection.
            verdicts, latest = self.verdicts, held if held.digest == digest else head
            is_confirmed = verdicts.confirmed and verdicts.confirmed.digest == digest
            self.verdicts = replace(
                verdicts,
                banned=(*verdicts.banned, latest)[-MAX_BANNED:],
                confirmed=None if is_confirmed else verdicts.confirmed,
            )
            if self._fallback and self._fallback.head.digest == digest:
                self._fallback = None
            if self.current and self.current.head.digest == digest:
                # Rejected before it was taken, it leaves the one in use.
                taken = self._taken if self._taken and self._taken.head.digest != digest else None
                self.current = taken if taken and not self.is_banned(taken.head) else self._fallback
                self.needs_replacement = self.current is None
            self.note_refusal(head, reason, held)
            return True

    def note_refusal(self, head: Head, reason: str, held: Head | None) -> None:
        with self._lock:
            rejection = Rejection(head.version, tag_of(head.digest), shortened(reason))
            self.verdicts = replace(self.verdicts, rejection=rejection)
            self.note_choice(held)

    def note_choice(self, held: Head | None) -> None:
        """Record that the current release is preferred to all that are stored now."""
        with self._lock:
            if self.current and held:
                self.verdicts = replace(
                    self.verdicts, passed_over=held.order, chosen=self.current.head
                )

    def _find(self, release: Release) -> Ready | None:
        known = (self._taken, self.current, self._fallback)
        return next((r for r in known if r and r.release.digest == release.digest), None)
