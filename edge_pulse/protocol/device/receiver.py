"""The device's side of the protocol.

The device holds one release, and knows the newest head that it has seen. While they differ it
is behind, and it does the first of these that it can:

1. Hand over a complete download that applies to what it holds (`ready`).
2. Fetch what is missing of the usable download that lacks the fewest bytes.
3. Say what it holds, until the publisher offers a transfer.

Step patches pushed to the whole channel are downloads like any other. Repeats, old versions and
gaps need no case of their own: they are downloads that are done, obsolete or not yet usable.
"""

import logging
from collections.abc import Callable
from math import inf
from random import Random

from edge_pulse.codec.formats import NEWEST_FORMAT
from edge_pulse.errors import MessageError
from edge_pulse.protocol.actions import (
    Action,
    Notice,
    Publish,
    Reconnect,
    Subscribe,
    Unsubscribe,
)
from edge_pulse.protocol.device.heads import Heads, Heartbeat
from edge_pulse.protocol.device.stream import StreamChoice
from edge_pulse.protocol.download import Download, FetchWindow
from edge_pulse.protocol.messages import (
    HEAD_EVERY_S,
    MAX_STREAMED_BYTES,
    NO_BASE,
    Chunk,
    CrowdOffer,
    Fetch,
    Head,
    Offer,
    SignedHead,
    Status,
    Transfer,
    asker_tag,
    join_patches,
)
from edge_pulse.protocol.pacing import Backoff
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.credentials import DeviceIdentity

FROM_STORE = b"stored"  # the id of a download whose content is already on disk
MAX_DOWNLOADS = 16
STATUS_EVERY_S = 60.0
_GAP_GRACE_S = 0.3  # a missing patch may only have been overtaken
_RECONSIDER_S = 30.0  # how often a long download asks whether something cheaper has come up
_ALERT_S = 5.0
_PROMPT_S = 1.0
_LONG_PUSH_S = 2.0
_PUSH_PAUSE_S = 8.0  # a link may slow down at any time, and the rest must not come twice
_HEADS_MISSED_S = 1.5 * HEAD_EVERY_S
_NO_PATCHES = join_patches([])


class Receiver:
    def __init__(
        self,
        identity: DeviceIdentity,
        wire: Wire,
        topics: Topics,
        instance: bytes,
        rng: Random,
        *,
        heads: Heads,
        max_bytes: int,
        max_bytes_per_s: float | None,
        keep_chunk: Callable[[Download, bytes], None],
        on_too_large: Callable[[Head], None],
        is_stored: Callable[[bytes], bool],
    ) -> None:
        """`keep_chunk(download, message)` gets what `restore` should after a restart."""
        self._identity, self._rng, self._max_bytes = identity, rng, max_bytes
        self._wire, self._topics, self._instance = wire, topics, instance
        self._keep_chunk, self._on_too_large = keep_chunk, on_too_large
        self._is_stored = is_stored
        self._heads = heads
        self._conflict: Head | None = None
        self._downloads: dict[bytes, Download] = {}
        self._cut_short: Download | None = None  # by a change of keys
        self._window = FetchWindow(rng, max_bytes_per_s)
        # A push cannot be paced, so a device with a cap on its rate fetches everything.
        self._stream = StreamChoice(rng, allowed=max_bytes_per_s is None)
        self._heartbeat = Heartbeat()
        self._asking = Backoff(rng, first_s=3.0, most_s=STATUS_EVERY_S)
        self._storing = Backoff(rng, first_s=2.0, most_s=30.0)
        self._starving = Backoff(rng, first_s=2.0, most_s=600.0)
        self._starved: Head | None = None  # there was no memory for it
        self._status_sent_at = self._store_at = self._pushed_at = self._head_heard_at = -inf
        self._status_at = self._ask_at = self._push_began_at = inf
        self._actions: list[Action] = []
        self.online = self._is_in_crowd = False
        self._adopt_newest_if_held()  # after damage, only its version may have been lost

    @property
    def streaming(self) -> bool:
        return self._stream.on and not self._heads.is_pinned

    @property
    def queue_lengths(self) -> dict[str, int]:
        return {"downloads": len(self._downloads), "asked chunks": len(self._window.asked)}

    @property
    def downloads(self) -> list[Download]:
        """All whose chunks may still be needed."""
        return [*self._downloads.values(), *filter(None, [self._cut_short])]

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that it has of the transfer that it is fetching, and that transfer's size."""
        best = self._best_download()
        return (best.transfer.size - best.missing_bytes, best.transfer.size) if best else (0, 0)

    def connected(self, now: float) -> None:
        self.online, self._head_heard_at = True, -inf  # the broker may have lost the retained one
        self._stream.restart()
        self._asking.reset()
        topics = (self._topics.to_device(self._identity.name), self._topics.head)
        self._actions.append(Subscribe(topics + self._topics.steps if self.streaming else topics))
        self._status_at = self._ask_at = now + self._rng.uniform(0.02, _GAP_GRACE_S)

    def disconnected(self) -> None:
        self.online = self._is_in_crowd = False
        self._window.start(None)
        self._actions = [action for action in self._actions if isinstance(action, Notice)]

    def restore(self, message: bytes) -> Download | None:
        """Take back a chunk that `keep_chunk` was given before a restart."""
        try:
            target, chunk = self._wire.open_from_publisher(message)
        except MessageError:
            return None  # it will be fetched again
        own = self._heads.addressed_here(target)
        if own and self._consider(-inf, own) and isinstance(chunk, Chunk):
            download = self._downloads.get(chunk.transfer.id) or self._begin(chunk.transfer, own)
            if download and download.wants(chunk.index):
                download.add(chunk.index, chunk.data)
            return download
        return None

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        """Take a message about a release, or raise MessageError."""
        signed, message = self._wire.open_from_publisher(payload)
        if isinstance(message, CrowdOffer) and asker_tag(self._identity.name) not in message.askers:
            return
        if isinstance(message, Offer):
            self._downloads.pop(message.withdrawn, None)
        is_beat = isinstance(message, Head) and not message.audience
        if is_beat and self._heartbeat.is_broken_by(now, signed.head) and self._heads.is_pinned:
            self.show_status(now)  # a publisher that has just started cannot know who was unpinned
        # A download that was once meant for this device may finish, whatever has come since.
        begun = self._downloads.get(message.transfer.id) if isinstance(message, Chunk) else None
        known, target = (
            self._heads.newest,
            begun.target if begun else self._heads.addressed_here(signed),
        )
        if target is None:
            if signed.head.audience == self._heads.audience:
                self.show_status(now)  # it came too late, and must be issued again
            elif isinstance(message, Head):
                self._window.publisher_is_alive()
            return
        is_news = self._consider(now, target)
        if isinstance(message, Head):
            self._on_head(now, message, is_first_seen=self._heads.newest is not known)
        if not is_news:
            return
        if target.head.digest == self._heads.base:
            self._adopt(target)
        elif self._heads.newest is not known and self._is_stored(target.head.digest):
            self._adopt(target, FROM_STORE)
        elif isinstance(message, Offer):
            self._on_offer(message.transfer, target)
        elif isinstance(message, Chunk):
            self._on_chunk(now, message, target, payload, pushed=topic in self._topics.steps)

    def show_status(self, now: float) -> None:
        """Tell the publisher soon where this device stands."""
        at = max(now, self._status_sent_at + _PROMPT_S) + self._rng.uniform(0.05, _GAP_GRACE_S)
        self._status_at = min(self._status_at, at)

    def keys_changed(self, now: float) -> None:
        """What a retired key signed is not stored, but its chunks may serve a head of the new."""
        if (best := self._best_download()) and best.target.head.epoch < self._wire.epoch:
            self._cut_short = best
        self._heads.floor = max(self._heads.floor, (self._wire.epoch, 0))
        self._forget_obsolete()
        self._asking.reset()
        self.show_status(now)

    def ready(self, now: float) -> Download | None:
        """Return a complete download. The caller answers with one of the five below."""
        best = self._best_download()
        return best if best and not best.missing_bytes and now >= self._store_at else None

    def stored(self, now: float, download: Download) -> None:
        self._heads.note_stored(download.target)
        self._cut_short = None
        self._storing.reset()
        self._starving.reset()
        self._starved = None
        self._stream.stored(now)
        self._asking.reset()
        self._ask_at = now + _GAP_GRACE_S
        self._forget_obsolete()
        if (
            self._heads.newest is None
            or self._heads.newest.head.order <= download.target.head.order
        ):
            self._set_newest(download.target)
        self._adopt_newest_if_held()

    def unusable(self, now: float, download: Download) -> bool:
        """The patches did not give the head's content. Return whether a snapshot is yet to try."""
        del self._downloads[download.transfer.id]
        self._ask_at = now + self._asking.next_delay_s()
        if download.is_doubtful:
            return True
        self._heads.base_is_suspect = download.transfer.base != NO_BASE
        if self._heads.base_is_suspect or download.transfer.id == FROM_STORE:
            return True
        self._heads.given_up = download.target.head
        return False

    def too_large(self, head: Head) -> None:
        """Give up on a release, and wait for a newer one."""
        self._heads.given_up = head
        self._forget_obsolete()
        self._on_too_large(head)

    def postpone(self, now: float) -> None:
        """There was no room. The download is kept, so that trying again costs no traffic."""
        self._store_at = now + self._storing.next_delay_s()

    def lacks_memory(self, now: float, download: Download) -> None:
        """Like `postpone`, until there is a newer release, which may be smaller."""
        self._starved, self._store_at = download.target.head, now + self._starving.next_delay_s()
        self._abandon_starved()

    def poll(self, now: float) -> list[Action]:
        if self.online:
            self._fetch(now)
            self._join_or_leave_crowd()
            if now >= self._next_status_at:
                self._send_status(now)
            if now >= self._rejoin_at:
                self._stream.rejoin(now)
                message = "caught up; taking every step patch again"
                self._actions += [
                    Subscribe(self._topics.steps),
                    Notice("link_recovered", message, logging.INFO),
                ]
        actions, self._actions = self._actions, []
        return actions

    @property
    def deadline(self) -> float:
        """When to call `ready` and `poll` next, if nothing arrives before."""
        best = self._best_download()
        store_at = self._store_at if best and not best.missing_bytes else inf
        if not self.online:
            return store_at
        return min(store_at, self._rejoin_at, self._window.deadline, self._next_status_at)

    @property
    def _rejoin_at(self) -> float:
        return inf if self._heads.is_pinned else self._stream.retry_at(self._is_behind)

    @property
    def _is_behind(self) -> bool:
        return self._heads.is_behind(self._wire.epoch)

    def _set_newest(self, signed: SignedHead) -> None:
        was_streaming, self._heads.newest = self.streaming, signed
        if signed.head.audience:
            self._heads.floor = max(self._heads.floor, signed.head.order)
            self._forget_obsolete()
        self._abandon_starved()
        if self.online and self.streaming != was_streaming:
            self._stream.restart()
            self._actions.append((Subscribe if self.streaming else Unsubscribe)(self._topics.steps))

    def _abandon_starved(self) -> None:
        newest = self._heads.newest
        if self._starved and newest and newest.head.order > self._starved.order:
            self._heads.given_up, self._starved, self._store_at = self._starved, None, -inf
            self._forget_obsolete()

    def _forget_obsolete(self) -> None:
        self._downloads = {
            k: d for k, d in self._downloads.items() if self._heads.is_new(d.target.head)
        }

    def _consider(self, now: float, signed: SignedHead) -> bool:
        """Learn of a head, and return whether its content is wanted."""
        head, newest = signed.head, self._heads.newest.head if self._heads.newest else None
        if self._heads.is_contradicted_by(head):
            self._report_conflict(head)
        if newest is None or head.order > newest.order:
            if not self._is_behind:
                self._ask_at = now + _GAP_GRACE_S * self._rng.uniform(1, 2)
            self._set_newest(signed)
        return self._heads.is_new(head)

    def _report_conflict(self, head: Head) -> None:
        if head != self._conflict:
            self._conflict = head
            message = (
                f"saw two contents for version {head.version}, and will accept only one; the "
                "fleet folder was restored from a backup, or two copies of it are publishing"
            )
            self._actions.append(Notice("conflict", message, fields={"version": head.version}))

    def _on_head(self, now: float, head: Head, is_first_seen: bool) -> None:
        self._head_heard_at = now
        for download in self._downloads.values():
            if download.target.head.order <= head.order:  # a head follows the last pushed chunk
                download.pushed_until = min(download.pushed_until, now + _GAP_GRACE_S)
        if is_first_seen:  # whoever published it may be about to exit
            self._ask_at = min(self._ask_at, now + _GAP_GRACE_S * self._rng.uniform(1, 2))
        # A publisher is there, so a long backoff would only waste time.
        soon = max(now, self._status_sent_at + _ALERT_S) + self._rng.uniform(_GAP_GRACE_S, 1)
        self._ask_at = min(self._ask_at, soon)
        self._window.publisher_is_alive()
        if head == self._conflict or (
            self._heads.accepted and head.order < self._heads.accepted.order
        ):
            # The publisher may have lost its history; our status shows it the later head.
            self._status_at = min(self._status_at, soon + _ALERT_S)

    def _adopt_newest_if_held(self) -> None:
        newest = self._heads.newest
        if (
            newest
            and newest.message
            and self._heads.is_new(newest.head)
            and newest.head.digest == self._heads.base
        ):
            self._adopt(newest)

    def _adopt(self, target: SignedHead, transfer_id: bytes = b"same") -> None:
        """A new version of a content that the device has needs no transfer."""
        base = NO_BASE if transfer_id == FROM_STORE else self._heads.base
        transfer = Transfer(transfer_id, target.message, base, len(_NO_PATCHES), 64)
        self._downloads[transfer.id] = download = Download(transfer, target)
        download.add(0, _NO_PATCHES)

    def _on_offer(self, transfer: Transfer, target: SignedHead) -> None:
        best = self._best_download()
        if transfer.id in self._downloads or transfer.base not in (NO_BASE, self._heads.base):
            return
        # Changing only to fewer bytes means that even the slowest link finishes something.
        if best and transfer.size >= best.missing_bytes:
            return
        if self._begin(transfer, target) and best:
            self._downloads.pop(best.transfer.id, None)

    def _on_chunk(
        self, now: float, chunk: Chunk, target: SignedHead, payload: bytes, pushed: bool
    ) -> None:
        download = self._downloads.get(chunk.transfer.id)
        if download is None and chunk.transfer.size <= MAX_STREAMED_BYTES:
            download = self._begin(chunk.transfer, target)
        if download is None or download.transfer != chunk.transfer:
            return
        if not download.wants(chunk.index):
            return
        download.add(chunk.index, chunk.data)
        was_asked = download is self._window.download and self._window.arrived(now, chunk.index)
        if was_asked:
            self._actions.append(Unsubscribe((self._topics.chunk(chunk.transfer.id, chunk.index),)))
        if download.is_large or (was_asked and download.missing_bytes):
            self._keep_chunk(download, payload)
        if pushed and self.streaming:
            self._on_pushed(now, chunk, download)

    def _on_pushed(self, now: float, chunk: Chunk, download: Download) -> None:
        is_first = len(download.chunks) == 1
        if is_first:
            self._push_began_at = now
        else:
            self._window.observe_gap(now - self._pushed_at)
        if self._status_sent_at < self._push_began_at < now - _LONG_PUSH_S:
            self.show_status(now)  # a publisher's call may be queued behind it
        self._pushed_at = now
        is_last = chunk.index == chunk.transfer.chunk_count - 1
        patience_s = max(self._window.arrival_s, _PUSH_PAUSE_S)
        download.pushed_until = now + (_GAP_GRACE_S if is_last else patience_s)
        if self._stream.is_backlogged(now, chunk.sent_ms, is_first):
            self._leave_stream(now, Reconnect())
        elif len(self._downloads) >= MAX_DOWNLOADS:
            self._leave_stream(now, Unsubscribe(self._topics.steps))

    def _leave_stream(self, now: float, how: Action) -> None:
        self._stream.leave(now)
        message = "releases come faster than they can be taken; fetching several steps at a time"
        self._actions += [Notice("link_slow", message, logging.INFO), how]

    def _begin(self, transfer: Transfer, target: SignedHead) -> Download | None:
        if transfer.size > self._max_bytes:
            self.too_large(target.head)
            return None
        if len(self._downloads) >= MAX_DOWNLOADS:
            best = self._best_download()
            del self._downloads[next(k for k, d in self._downloads.items() if d is not best)]
        download = Download(transfer, target)
        if download.is_large:  # the disk keeps only one
            self._downloads = {k: d for k, d in self._downloads.items() if not d.is_large}
        self._downloads[transfer.id] = download
        if self._cut_short:
            download.inherit(self._cut_short)
            self._cut_short = None
        return download

    def _best_download(self) -> Download | None:
        usable = [
            d for d in self._downloads.values() if d.transfer.base in (NO_BASE, self._heads.base)
        ]
        # Of complete ones, the newest; it makes the others obsolete.
        return min(usable, key=lambda d: (d.missing_bytes, -d.target.head.version), default=None)

    def _fetch(self, now: float) -> None:
        best = self._best_download()
        download = best if best and best.missing_bytes else None
        if download is not self._window.download:
            if self._window.download and self._window.asked:
                self._actions.append(Unsubscribe(self._chunk_topics(self._window.asked)))
            self._window.start(download)
        already_asked = set(self._window.asked)
        if download and (indexes := self._window.due(now)):
            if fresh := [index for index in indexes if index not in already_asked]:
                self._actions.append(Subscribe(self._chunk_topics(fresh)))
            transfer, version = download.transfer, download.target.head.version
            wanted = transfer.id, transfer.base, version, tuple(indexes)
            self._send(Fetch(self._identity.certificate, *wanted, NEWEST_FORMAT))

    def _join_or_leave_crowd(self) -> None:
        """While it waits for the offer of a snapshot, that may come on a shared topic."""
        is_waiting = self._heads.base == NO_BASE and self._best_download() is None
        if is_waiting != self._is_in_crowd:
            self._is_in_crowd = is_waiting
            self._actions.append((Subscribe if is_waiting else Unsubscribe)((self._topics.crowd,)))

    def _chunk_topics(self, indexes: list[int]) -> tuple[str, ...]:
        download = self._window.download
        return tuple(self._topics.chunk(download.transfer.id, i) for i in indexes if download)

    @property
    def _next_status_at(self) -> float:
        if not self._is_behind:
            return self._status_at
        if self._best_download() is None:
            return min(self._status_at, self._ask_at)
        return min(self._status_at, max(self._ask_at, self._status_sent_at) + _RECONSIDER_S)

    def _send_status(self, now: float) -> None:
        best = self._best_download()
        if best is None:
            # While heads arrive they tell of any release, and one that is on its way to the whole
            # channel must not be sent again to each device that happens to show its status.
            is_in_the_dark = now > self._head_heard_at + _HEADS_MISSED_S
            wants_newest = self._is_behind or (is_in_the_dark and self._heads.given_up is None)
        else:
            wants_newest = best.missing_bytes > 0 and best.target != self._heads.newest
        head = self._heads.newest.message if self._heads.newest else b""
        keys = self._wire.epoch, self._wire.fleet.content_key_id
        who = self._identity.certificate, self._instance
        self._send(Status(*who, self._heads.base, head, wants_newest, *keys, NEWEST_FORMAT))
        self._status_sent_at = now
        self._status_at = now + STATUS_EVERY_S * self._rng.uniform(0.75, 1.25)
        self._ask_at = now + self._asking.next_delay_s()

    def _send(self, message: Status | Fetch) -> None:
        topic = self._topics.from_device(self._identity.name)
        self._actions.append(Publish(topic, self._wire.seal(message)))
