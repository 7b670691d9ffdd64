"""The publisher's outgoing messages: transfers, replies, and the order of sending."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from math import inf

from blake3 import blake3

from edge_pulse.codec.formats import NEWEST_FORMAT
from edge_pulse.errors import EdgePulseError
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import (
    ASSIGNED,
    COMMON_FORMAT,
    MAX_STREAMED_BYTES,
    NO_BASE,
    Chunk,
    Fetch,
    Format3Chunk,
    Head,
    Offer,
    Transfer,
)
from edge_pulse.protocol.publisher.crowd import Crowd
from edge_pulse.protocol.publisher.jobs import Jobs, Order, Urgency
from edge_pulse.protocol.publisher.plan import Releases, parts_of
from edge_pulse.protocol.publisher.roster import MAX_DEVICES, Device, Prepared
from edge_pulse.protocol.publisher.transfers import (
    MAX_TRANSFERS,
    ChunkQueue,
    Encoded,
    Request,
    TransferCache,
)
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Message, Wire

MAX_REPLIES = MAX_DEVICES
_INLINE_BYTES = 4096  # a transfer this small is sent instead of offered
_RETRY_S = 5.0  # until a transfer that could not be made is tried again
_QUICK_S = 0.25  # a Job this short is not worth running before it is asked for
_SPARE_S = 2.0
_PUSH_WAIT_S = 2.0  # for a push to be made, since its head and all later pushes wait too
_PREPARED_LASTS_S = 30.0
_HASHED_BYTES = 2**20
_OFFERS = Urgency.ASKED, Urgency.RECONSIDERED


class Dispatch:
    def __init__(self, wire: Wire, topics: Topics, releases: Releases, chunk_bytes: int) -> None:
        self._wire, self._topics = wire, topics
        self._releases, self._chunk_bytes = releases, chunk_bytes
        self._transfers, self._requested = TransferCache(), ChunkQueue()
        self._crowds: defaultdict[int, Crowd] = defaultdict(Crowd)  # by their snapshot's format
        self.jobs = Jobs(self._make)
        self._failed: OrderedDict[Request, float] = OrderedDict()  # and when to try again
        self._pushes: deque[tuple[Encoded, int]] = deque()
        self._replies: OrderedDict[tuple[str, str], Message | bytes] = OrderedDict()
        self._requests_first, self._give_up_push_at = False, inf
        self.floor = 0  # the channel's versions below it were rolled back

    @property
    def queue_lengths(self) -> dict[str, int]:
        return {
            "pushed chunks": len(self._pushes),
            "requested chunks": len(self._requested),
            "replies": len(self._replies),
            "transfers": len(self._transfers),
            "orders": len(self.jobs),
        }

    @property
    def is_pushing(self) -> bool:
        return self._give_up_push_at < inf or bool(self._pushes)

    @property
    def deadline(self) -> float:
        if self._pushes or self._replies:
            return -inf
        crowds_at = min((crowd.deadline for crowd in self._crowds.values()), default=inf)
        return min(self._requested.deadline, crowds_at, self._give_up_push_at)

    def reply(self, name: str, subject: str, reply: Message | bytes) -> None:
        """A later reply on the same subject replaces one that is still waiting."""
        self._replies.pop((name, subject), None)
        if len(self._replies) < MAX_REPLIES:
            self._replies[name, subject] = reply

    def forget_replies(self) -> None:
        self._replies.clear()

    def offer(
        self, now: float, device: Device, base: bytes, head: Head, withdrawn: bytes = b""
    ) -> bool:
        """Return False if the catalogue does not know that content by that version."""
        request = Request(base, head.version, bool(head.audience), device.newest_format)
        encoded = self._transfers.find(now, request)
        if head.digest != (encoded.digest if encoded else self._releases.digest_of(head.version)):
            return False
        if not self._is_settled(now, request):
            request = self._sooner_than(now, device, request) or request
        is_busy = device.under_way(now, base) and not withdrawn
        urgency, other = reversed(_OFFERS) if is_busy else _OFFERS
        self.jobs.cancel(device.name, other)
        send = partial(self._send_offer, device, request, withdrawn)
        if self._is_settled(now, request):
            self.jobs.cancel(device.name, urgency)
            send(now)
        else:  # a device that asks again keeps its place
            self.jobs.order(urgency, device.name, Order(request, send))
        return True

    def serve(
        self,
        now: float,
        device: Device,
        fetch: Fetch,
        is_assigned: bool,
        retry: Callable[[float], None],
    ) -> bool:
        """Queue the chunks, or return False if that transfer can no longer be made.

        If it must first be made again, as after a restart, `retry` is called afterwards.
        """
        encoded = self._transfers.get(now, fetch.id)
        if encoded is None:
            request = Request(fetch.base, fetch.version, is_assigned, device.newest_format)
            if not self._is_settled(now, request):
                self.jobs.order(Urgency.ASKED, device.name, Order(request, retry))
                return True
            encoded = self._transfers.find(now, request)
        if encoded is None or encoded.transfer.id != fetch.id:
            return False
        if encoded.format > device.newest_format:
            return False
        for index in fetch.indexes:
            if index < encoded.transfer.chunk_count:
                self._requested.add(now, (fetch.id, index))
        device.note_fetch(now, encoded, max(fetch.indexes, default=0))
        return True

    def prepare(self, now: float, device: Device, version: int, is_assigned: bool) -> None:
        """Have the way on to `version` ready by the time that a device ends its download."""
        download, takes_s = device.download, self.jobs.slowest_s
        if download is None or takes_s < _QUICK_S:
            return
        # The next Job may take longer than any so far, and a long download can afford an early one.
        if download.left_s > max(2 * takes_s + _SPARE_S, (now - download.began_at) / 3):
            return
        request = Request(download.digest, version, is_assigned, device.newest_format)
        has_one = device.prepared and device.prepared.request.base == request.base
        if (has_one and download.left_s < takes_s) or self.jobs.running_for(device.name):
            return

        def note(at: float) -> None:
            device.prepared = Prepared(request, at + takes_s + _PREPARED_LASTS_S)

        if self._transfers.find(now, request):
            note(now)
        elif now >= self._failed.get(request, -inf):
            self.jobs.order(Urgency.AHEAD, device.name, Order(request, note))

    def push(self, now: float, base: bytes, version: int, fleet_format: Callable[[], int]) -> None:
        """Send a transfer to the whole channel, if it is small enough."""
        request = Request(base, version, False, NEWEST_FORMAT)
        if not self._is_settled(now, request):  # or else its format was chosen as it was stored
            digest = self._releases.digest_of(version) or b""
            newest_format = max(fleet_format(), self._releases.least_format(digest))
            request = request._replace(newest_format=newest_format)

        def send(at: float) -> None:
            self._give_up_push_at, encoded = inf, self._transfers.find(at, request)
            if encoded and len(encoded.data) <= MAX_STREAMED_BYTES and version >= self.floor:
                self._pushes.extend((encoded, i) for i in range(encoded.transfer.chunk_count))

        if self._is_settled(now, request):
            send(now)
        elif not self.jobs.is_slower_than(now, _PUSH_WAIT_S):
            self._give_up_push_at = now + _PUSH_WAIT_S
            self.jobs.order(Urgency.PUSH, "", Order(request, send))

    def take_job(self, now: float) -> list[EdgePulseError]:
        """Answer those who waited for the Job, if it is over. Return what went wrong."""
        if now >= self._give_up_push_at:
            self._give_up_push_at = inf
            self.jobs.cancel("", Urgency.PUSH)
        if (done := self.jobs.take_done(now)) is None:
            return []
        job, orders = done
        self._settle(now, job.request, job.result)
        errors = [job.error] if job.error else []
        for order in orders:
            try:
                order.then(now)
            except EdgePulseError as error:
                errors.append(error)
        return errors

    def next_message(self, now: float) -> Publish | None:
        # Pushes and answers take turns, so that neither starves the other.
        self._requests_first = not self._requests_first
        if self._requests_first:
            return self._next_answer(now) or self._next_push(now)
        return self._next_push(now) or self._next_answer(now)

    def _is_settled(self, now: float, request: Request) -> bool:
        """Whether it needs no Job: its transfer is at hand, or cannot be made for now."""
        if self._transfers.find(now, request) or now < self._failed.get(request, -inf):
            return True
        if not self._releases.is_quick(request.base, request.version, request.newest_format):
            return False
        self._settle(now, request, self._make(self._releases, request))
        return True

    def _settle(self, now: float, request: Request, encoded: Encoded | None) -> None:
        self._failed.pop(request, None)
        if encoded:
            self._transfers.put(now, request, encoded)
            return
        self._failed[request] = now + _RETRY_S
        if len(self._failed) > MAX_TRANSFERS:
            self._failed.popitem(last=False)

    def _sooner_than(self, now: float, device: Device, request: Request) -> Request | None:
        """A way to a slightly older release that is ready, or begun.

        Without it, releases that come faster than a Job would leave a link idle for ever.
        """
        if request.is_assigned:  # a head of its own cancels all that is below
            return None
        prepared = device.prepared
        is_ready = prepared and now < prepared.until and self._transfers.find(now, prepared.request)
        ready = prepared.request if prepared and is_ready else None
        for other in (ready, self.jobs.running_for(device.name)):
            is_alike = other and other._replace(version=request.version) == request
            if other and is_alike and self.floor <= other.version < request.version:
                return other
        return None

    def _make(self, releases: Releases, request: Request) -> Encoded | None:
        """It runs on any thread."""
        route = releases.route(request.base, request.version, request.newest_format)
        if route is None:
            return None
        audience = ASSIGNED if request.is_assigned else ""
        head = self._wire.seal(Head(self._wire.epoch, request.version, route.digest, audience))
        # The id follows from the bytes, so a transfer resumes across restarts and never mixes.
        hasher = blake3(head + self._chunk_bytes.to_bytes(4, "big"))
        for part in parts_of(route.data, _HASHED_BYTES):
            hasher.update(part)
        transfer = Transfer(hasher.digest(12), head, route.base, len(route.data), self._chunk_bytes)
        return Encoded(transfer, route.digest, route.data, route.format)

    def _send_offer(self, device: Device, request: Request, withdrawn: bytes, now: float) -> None:
        encoded = self._transfers.find(now, request)
        if encoded is None or encoded.format > device.newest_format:
            return
        if request.version < self.floor and not request.is_assigned:
            return
        is_first_boot = request.base == NO_BASE and not request.is_assigned and not withdrawn
        if is_first_boot and self._crowds[encoded.format].joins(now, device.name, encoded.transfer):
            return
        fits = len(encoded.data) <= min(_INLINE_BYTES, self._chunk_bytes) and not withdrawn
        reply = _chunk(now, encoded, 0) if fits else Offer(encoded.transfer, withdrawn)
        self.reply(device.name, "transfer", reply)

    def _next_push(self, now: float) -> Publish | None:
        if not self._pushes:
            return None
        chunk, topics = _chunk(now, *self._pushes.popleft()), self._topics
        topic = topics.format3_step if isinstance(chunk, Format3Chunk) else topics.step
        return Publish(topic, self._wire.seal(chunk))

    def _next_answer(self, now: float) -> Publish | None:
        for crowd in self._crowds.values():
            if offer := crowd.pop(now):
                return Publish(self._topics.crowd, self._wire.seal(offer))
        if self._replies:
            (name, _), reply = self._replies.popitem(last=False)
            payload = reply if isinstance(reply, bytes) else self._wire.seal(reply)
            return Publish(self._topics.to_device(name), payload)
        while key := self._requested.pop(now):
            if encoded := self._transfers.get(now, key[0]):
                return Publish(
                    self._topics.chunk(*key), self._wire.seal(_chunk(now, encoded, key[1]))
                )
        return None


def _chunk(now: float, encoded: Encoded, index: int) -> Chunk:
    span, kind = encoded.transfer.span(index), Chunk
    if encoded.format > COMMON_FORMAT:
        kind = Format3Chunk
    sent_ms = int(now * 1000) % 2**32
    return kind(encoded.transfer, index, sent_ms, bytes(encoded.data[span.start : span.stop]))
