"""Checks a device's stored releases, and selects the one that it offers. Every rejection ends here.

A release is checked by the user's `prepare`, and then becomes *current*. The control loop makes it
the one *in use* with `take`. The *fallback* is the last that was confirmed, or else the one in use
before. There are two ways to be rejected:

- It fails its check. It is passed over, and checked again if it is sent again.
- It is rejected while in use. Its content is never offered again, until an operator pins it. The
  fallback becomes current at once; without one in memory, `replace_current` reads one from disk.
  A rejection that is not for good is the same, except that it ends with the process.

A large fallback stays in memory only until another release must be decoded.

The background thread calls `boot`, `consider` and `replace_current`, which read the disk and run
`prepare`, and `make_room` and `free_retired`. Any thread may make the other calls, which never wait
for any of that.
"""

import dataclasses
import threading
from collections.abc import Callable
from itertools import chain
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from edge_pulse.bundle.large_content import LARGE_BYTES, LargeContent
from edge_pulse.bundle.release import Release, unpack
from edge_pulse.errors import EdgePulseError
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import Rejection, shortened, tag_of
from edge_pulse.subscribing.release_store import ReleaseStore, Stored
from edge_pulse.subscribing.retirement import Retirement
from edge_pulse.subscribing.state_store import StateStore

Prepare = Callable[[Release], object]
MAX_REJECTED = 2048  # more than a store holds
MAX_UNHEARD = 16
_MOST_FALLBACKS_TRIED = 16
_MOST_DEATHS = 3


class Ready(NamedTuple):
    head: Head
    release: Release


class Selection:
    def __init__(
        self,
        store: ReleaseStore,
        state: StateStore,
        prepare: Prepare | None,
        tell: Callable[[Notice], None],
    ) -> None:
        self._store, self._state, self._prepare, self._tell = store, state, prepare, tell
        self._lock = threading.RLock()  # a signal handler may reject
        self.decisions = state.decisions
        self.current: Ready | None = None
        self._in_use: Ready | None = None
        self._fallback: Ready | None = None
        self._fallback_on_disk: Head | None = None
        self._retired = Retirement()
        self._has_taken = self._is_booting = self.needs_replacement = False
        self.rejections = 0
        self._heard: Rejection | None = None  # the last rejection, once the cloud has it
        self._trouble: Rejection | None = None
        self._rejected_for_now: tuple[Head, ...] = ()
        self.take_activates = True
        self.activated: Head | None = None  # what the program says is active, if `take` does not

    @property
    def active(self) -> Head | None:
        """A program that never calls `take` is assumed to run the current release."""
        ready = self._in_use if self._has_taken else self.current
        head = (ready.head if ready else None) if self.take_activates else self.activated
        return head if head and not self._is_rejected(head) else None

    @property
    def heads_to_keep(self) -> set[Head]:
        with self._lock:
            fallback = self._fallback.head if self._fallback else self._fallback_on_disk
            spare = self.decisions.confirmed or fallback
            in_use = {ready.head for ready in (self.current, self._in_use) if ready}
            return in_use | {spare} if spare else in_use

    @property
    def rejection_to_report(self) -> Rejection | None:
        """A report has room for one, so they take turns, oldest first."""
        decisions = self.decisions
        if decisions.unheard:
            return decisions.unheard[0]
        last = decisions.last_rejection
        return self._trouble if self._trouble and last == self._heard else last

    def heard(self, rejection: Rejection | None) -> None:
        with self._lock:
            decisions = self.decisions
            if decisions.unheard[:1] == (rejection,):
                self.decisions = replace(decisions, unheard=decisions.unheard[1:])
            elif rejection == decisions.last_rejection:
                self._heard = rejection

    def report_trouble(self, version: int, reason: str) -> None:
        """Tell the cloud that a fault of this device holds a release up. Nothing is stored."""
        self._trouble = Rejection(version, b"", shortened(reason))

    def uses(self, head: Head | None) -> bool:
        """Whether that content is in memory for the program's sake."""
        return any(head and ready.head.digest == head.digest for ready in self._wanted)

    def make_room(self) -> None:
        """Free what would be a third large release in memory."""
        self._leave_fallback_on_disk()
        self.free_retired(inf)

    def free_retired(self, now: float) -> None:
        self._retired.free([ready.release for ready in self._wanted], now)

    def boot(self) -> None:
        self._is_booting = True
        if (held := self._store.held) and not self.consider(held):
            self.replace_current(prefer_confirmed=self._is_rejected(held.signed.head))
        self._is_booting = False

    def consider(self, stored: Stored, is_other_content: bool = False) -> bool:
        """Check the newest stored release, and return whether it is now the current one."""
        head = stored.signed.head
        if head.is_pinned:
            self._pardon(head)
        if self._is_rejected(head):
            if is_other_content:
                reason = "this device rejected the same content before; pin it to insist"
                self.pass_over(head, reason)
            return False
        checked = self._check(stored)
        if isinstance(checked, Ready):
            return self._select(checked)
        if not self._is_rejected(head):  # or that has been told already
            self.pass_over(head, checked)
        return False

    def replace_current(self, prefer_confirmed: bool = True) -> None:
        """Make the best stored release current, other than the newest. Memory may run out."""
        self._free_unused()
        decisions, newest = self.decisions, self._store.held_head
        older = [h for h in self._store.heads() if h != newest and not self._is_rejected(h)]
        unchecked = [head for head in older if head.order > decisions.passed_over]
        wishes = [*unchecked[:_MOST_FALLBACKS_TRIED], decisions.chosen, decisions.confirmed]
        if prefer_confirmed:
            wishes.insert(0, decisions.confirmed or self._fallback_on_disk)
        for head in dict.fromkeys([*wishes, *older[:_MOST_FALLBACKS_TRIED]]):
            if head in older and self._select_stored(head):
                self._note_choice()
                return
        self.needs_replacement = False

    def take(self) -> Release | None:
        if self.current is self._in_use and self._has_taken:
            return None
        with self._lock:
            before, self._in_use, self._has_taken = self._in_use, self.current, True
            if self._in_use is None:
                return None
            is_other = before and before.head.digest != self._in_use.head.digest
            if (
                before
                and is_other
                and not (self.decisions.confirmed or self._is_rejected(before.head))
            ):
                self._fallback, self._fallback_on_disk = before, None
            return self._in_use.release

    def confirm(self, release: Release) -> None:
        with self._lock:
            ready = self._find(release)
            if ready and not self._is_rejected(ready.head):
                self._fallback, self._fallback_on_disk = ready, None
                self.decisions = replace(self.decisions, confirmed=ready.head)

    def reject(self, release: Release, reason: str, for_good: bool = True) -> None:
        """Stop offering this content."""
        with self._lock:
            if head := self._exclude(release, for_good):
                self.pass_over(head, reason)

    def pass_over(self, head: Head, reason: str) -> None:
        """Tell the cloud and the log why a release does not run."""
        reason = shortened(reason)
        with self._lock:
            rejection = Rejection(head.version, tag_of(head.digest), reason)
            unheard, last = self.decisions.unheard, self.decisions.last_rejection
            if last and last not in (self._heard, rejection):
                unheard = (*unheard, last)[-MAX_UNHEARD:]
            self.decisions = replace(self.decisions, last_rejection=rejection, unheard=unheard)
            self._trouble = None
            self._note_choice()
            self.rejections += 1
        fields = {"version": head.version, "reason": reason}
        self._tell(Notice("rejected", f"rejected version {head.version}: {reason}", fields=fields))

    def _select_stored(self, head: Head) -> bool:
        stored = self._store.load(head)
        checked = self._check(stored) if stored else None
        return isinstance(checked, Ready) and self._select(checked)

    def _free_unused(self) -> None:
        self.free_retired(inf)
        if not self.uses(self._store.held_head):
            self._store.free_held()

    def _check(self, stored: Stored) -> Ready | str:
        """Return the prepared release, or else the reason to reject it."""
        head = stored.signed.head.bare
        try:
            release = unpack(head.version, stored.content)
            if self._prepare:
                prepared = self._prepared(self._prepare, head, release)
                release = dataclasses.replace(release, prepared=prepared)
        except MemoryError:
            self._free_unused()
            return (
                "there is no memory to prepare it; free some or raise this process's limit and "
                "restart it, or publish a smaller release"
            )
        except (Exception, SystemExit) as error:  # whatever it raises is its reason
            return str(error) or type(error).__name__
        if isinstance(stored.content, LargeContent):
            self._retired.hold(release)
        return Ready(head, release)

    def _prepared(self, prepare: Prepare, head: Head, release: Release) -> object:
        if not self._is_booting:
            return prepare(release)
        # Otherwise a runtime that crashes on it would keep the device from ever fetching a fix.
        with self._state.preparing(head) as deaths:
            if deaths < _MOST_DEATHS:
                return prepare(release)
        reason = f"the process died {deaths} times while preparing it"
        # For one that has proved itself, power cuts are the likelier cause.
        confirmed = self.decisions.confirmed
        self.reject(release, reason, for_good=not (confirmed and confirmed.digest == head.digest))
        raise EdgePulseError(reason)

    def _select(self, ready: Ready) -> bool:
        with self._lock:
            if self._is_rejected(ready.head):  # while it was being checked
                return False
            self.current, self.needs_replacement = ready, False
            confirmed = self.decisions.confirmed
            if confirmed and confirmed.digest == ready.head.digest:
                self._fallback = ready
            return True

    def _exclude(self, release: Release, for_good: bool) -> Head | None:
        """Return its head, unless it was rejected before."""
        found, digest = self._find(release), bytes.fromhex(release.digest)
        if (newest := self._store.held_head) is None:
            return None
        head = found.head if found else Head(newest.epoch, release.version, digest)
        if self._is_rejected(head):
            return None
        # A pin that is stored, taken or not, came before this rejection.
        decisions, latest = self.decisions, newest if newest.digest == digest else head
        is_confirmed = decisions.confirmed and decisions.confirmed.digest == digest
        if for_good:
            decisions = replace(decisions, rejected=(*decisions.rejected, latest)[-MAX_REJECTED:])
        else:
            self._rejected_for_now = (*self._rejected_for_now, latest)[-MAX_REJECTED:]
        self.decisions = replace(decisions, confirmed=None) if is_confirmed else decisions
        if self._fallback and self._fallback.head.digest == digest:
            self._fallback = None
        if self.current and self.current.head.digest == digest:
            # Rejected before it was taken, it leaves the one in use.
            is_usable = self._in_use and not self._is_rejected(self._in_use.head)
            self.current = self._in_use if is_usable else self._fallback
            self.needs_replacement = self.current is None
        return head

    def _pardon(self, pin: Head) -> None:
        """An operator's later pin overrules a rejection. The same pin in a new epoch does not."""

        def stays(head: Head) -> bool:
            is_same_pin = head.version == pin.version
            return head.digest != pin.digest or head.order >= pin.order or is_same_pin

        with self._lock:
            rejected = tuple(filter(stays, self.decisions.rejected))
            self.decisions = replace(self.decisions, rejected=rejected)
            self._rejected_for_now = tuple(filter(stays, self._rejected_for_now))

    def _leave_fallback_on_disk(self) -> None:
        spare, others = self._fallback, [r for r in (self._in_use, self.current) if r]
        if spare and self._retired.holds(spare.release) and _own_bytes(spare, others) > LARGE_BYTES:
            with self._lock:
                if self._fallback is spare:
                    self._fallback, self._fallback_on_disk = None, spare.head

    def _note_choice(self) -> None:
        """Record that the current release is preferred to all that are stored now."""
        with self._lock:
            if self.current and (newest := self._store.held_head):
                self.decisions = replace(
                    self.decisions, passed_over=newest.order, chosen=self.current.head
                )

    def _is_rejected(self, head: Head) -> bool:
        rejected = chain(self.decisions.rejected, self._rejected_for_now)
        return any(other.digest == head.digest for other in rejected)

    def _find(self, release: Release) -> Ready | None:
        return next((r for r in self._wanted if r.release.digest == release.digest), None)

    @property
    def _wanted(self) -> list[Ready]:
        with self._lock:
            return [ready for ready in (self._in_use, self.current, self._fallback) if ready]


def _own_bytes(ready: Ready, others: list[Ready]) -> int:
    """Releases share the tensors that did not change."""
    shared = {id(array) for other in others for array in other.release.weights.values()}
    shared |= {id(data) for other in others for data in other.release.files.values()}
    size = sum(each.nbytes for each in ready.release.weights.values() if id(each) not in shared)
    return size + sum(len(each) for each in ready.release.files.values() if id(each) not in shared)
