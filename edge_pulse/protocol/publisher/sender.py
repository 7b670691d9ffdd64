"""The publisher's side of the protocol, for one trust epoch.

It pushes each small release to the whole channel, keeps a retained head at the broker, and
answers devices. It never waits for one, and remembers nothing of one that it could not lose:
every request says all that is needed to answer it.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from random import Random

from msgspec.structs import replace

from edge_pulse.codec.formats import NEWEST_FORMAT
from edge_pulse.errors import EdgePulseError, MessageError, OtherKeysError
from edge_pulse.protocol.actions import Action, Notice, Publish, Subscribe, notice_of_drop
from edge_pulse.protocol.messages import (
    CHUNK_BYTES,
    HEAD_EVERY_S,
    MAX_STREAMED_BYTES,
    MAX_VERSION,
    NO_BASE,
    Fetch,
    Head,
    Status,
)
from edge_pulse.protocol.publisher.dispatch import Dispatch
from edge_pulse.protocol.publisher.foreign_heads import ForeignHeads
from edge_pulse.protocol.publisher.jobs import Job
from edge_pulse.protocol.publisher.plan import NEEDS_UPGRADE, Entry, Plan, Releases, head_for
from edge_pulse.protocol.publisher.reports import Reports, take_farewell, take_report
from edge_pulse.protocol.publisher.roster import Device, Download, Roster
from edge_pulse.protocol.publisher.trust_survey import TrustSurvey
from edge_pulse.protocol.reports import Farewell, Report, call_to, tag_of
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, key_messages, kind_of, signed_list_in
from edge_pulse.trust.credentials import PublisherIdentity, TrustList
from edge_pulse.trust.forks import Fork, fork_of

HEAD_SPACING_S = 2.0
_RETRY_STORE_S = 5.0
# A publisher this young may not know who is online, and devices are silent during a push. So it
# only announces a release that would take a slow link long, and they show up by fetching it.
YOUNG_S = 7.0
_ECHO_S = 20.0
NO_ECHO = (
    "the broker accepts this publisher's messages, but they do not come back from it, so no device "
    "gets them; check its ACL, and run edge-pulse doctor"
)
_REMIND_S = 12.0  # just over the time in which a device reports
_REMINDERS = 3  # after these, a device's own Status gets it its head


class Sender:
    def __init__(
        self,
        identity: PublisherIdentity,
        channel: str,
        releases: Releases,
        reports: Reports,
        rng: Random,
        *,
        pushed: Entry | None,
        chunk_bytes: int = CHUNK_BYTES,
        adopt_trust: Callable[[bytes], None] = lambda _: None,
        tell_fork: Callable[[float, Fork, bytes | None], None] = lambda *_: None,
        enrolled: Callable[[], Sequence[str]] = tuple,
        fleet_format: Callable[[], int] = lambda: NEWEST_FORMAT,
    ) -> None:
        """`pushed` is the last release that devices may be taken to have been sent.

        `adopt_trust` is given a later trust list. The caller then replaces this Sender.
        `tell_fork` is given the time, and the list of another history if a device returned it.
        `fleet_format` gives the newest patch format that the channel's devices all read.
        """
        self._fleet, self._adopt_trust = identity.fleet, adopt_trust
        self._adopted = identity.fleet  # one returned list may be what verifies the next
        self._survey, self._tell_fork = TrustSurvey(identity.fleet, rng, enrolled), tell_fork
        self._wire = Wire(identity.fleet, channel, identity.signing_key, rng)
        self._topics = Topics(identity.fleet.id, channel)
        self._releases, self._reports, self._roster = releases, reports, Roster(identity)
        self._dispatch = Dispatch(self._wire, self._topics, releases, chunk_bytes)
        self._foreign_heads = ForeignHeads(channel, releases, rng)
        self._pushed = self._pushed_before = pushed
        self._fleet_format = fleet_format
        self._announced: Entry | None = None
        self._told = Plan(None, {}, 0)
        self._unconfirmed: dict[str, tuple[Head, int]] = {}  # and the reminders left
        self._announced_at = self._store_retry_at = self._remind_at = -inf
        self.first_online_at = self._echo_due_at = inf
        self._actions: list[Action] = []
        self._online = self._is_closing = self._was_pushed = False
        self.dropped = self._echo_version = 0

    @property
    def queue_lengths(self) -> dict[str, int]:
        return self._dispatch.queue_lengths

    @property
    def job(self) -> Job | None:
        """What `poll` has left for its caller to run, preferably on another thread."""
        job = self._dispatch.jobs.current
        return job if job and not job.is_done else None

    def connected(self, now: float) -> None:
        self._online, self._announced, self._announced_at = True, None, -inf
        self.first_online_at, self._echo_due_at = min(self.first_online_at, now), inf
        self._actions.append(Subscribe((self._topics.head, self._topics.from_any_device)))
        for name in self._survey.first_asked():
            self._dispatch.reply(name, "survey", self._survey.question)

    def disconnected(self) -> None:
        self._online = False
        self._dispatch.forget_replies()
        self._actions = [action for action in self._actions if isinstance(action, Notice)]

    def call(self, device: str) -> None:
        """Ask for one report. It names no real version, or the device would report each release."""
        self._dispatch.reply(device, "call", call_to(device, MAX_VERSION))

    def finish(self) -> bool:
        """Stop spacing heads, and return whether the channel's release has been announced."""
        self._is_closing = True
        return not self._dispatch.is_pushing and self._announced == self._releases.plan().channel

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        if not payload:
            return  # someone cleared a retained message
        try:
            kind = kind_of(payload)
            if kind is Head:
                head = self._wire.open_from_publisher(payload)[0].head
                if head.version >= self._echo_version:
                    self._echo_due_at = inf
                self._foreign_heads.note_if_foreign(head, self._releases.plan())
            elif kind is TrustList:
                self._on_trust_list(now, signed_list_in(payload))
            else:
                self._on_request(now, payload)
        except OtherKeysError:
            pass  # a device's Status settles that
        except MessageError as error:
            self.dropped += 1
            self._actions += notice_of_drop(self.dropped, error)
        except EdgePulseError as error:
            self._on_store_error(now, error)

    def poll(self, now: float, room: int) -> list[Action]:
        """Return what to do, with at most `room` messages to publish."""
        for error in self._dispatch.take_job(now):
            self._on_store_error(now, error)
        if self._online:
            if now >= self._store_retry_at:
                try:
                    self._actions += self._foreign_heads.poll(now)
                    plan = self._releases.plan()
                    self._tell_exceptions(now, plan)
                    self._push(now, plan.channel)
                except EdgePulseError as error:
                    self._on_store_error(now, error)
            self._remind(now)
            if now >= self._echo_due_at:
                self._echo_due_at = inf
                self._actions.append(Notice("no_echo", NO_ECHO))
            try:
                while room > 0 and (message := self._next_message(now)):
                    self._actions.append(message)
                    room -= 1
            except EdgePulseError as error:
                self._on_store_error(now, error)
            self._dispatch.jobs.start_next(now)
        actions, self._actions = self._actions, []
        return actions

    @property
    def deadline(self) -> float:
        """When to `poll` next, given room, if nothing arrives or is published before."""
        if not self._online:
            return inf
        overtake_at = max(self._foreign_heads.deadline, self._store_retry_at)
        remind_at = self._remind_at if self._unconfirmed else inf
        return min(
            self._head_at, self._dispatch.deadline, overtake_at, remind_at, self._echo_due_at
        )

    def _on_request(self, now: float, payload: bytes) -> None:
        certificate, request = self._wire.open_from_device(payload, self._roster.certified)
        device = self._roster.heard_from(certificate)
        if isinstance(request, Status | Fetch):
            device.newest_format = min(request.newest_format, NEWEST_FORMAT)
        if isinstance(request, Farewell):
            take_farewell(self._reports, device.name, request)
        elif isinstance(request, Status) and device.statuses.take(now):
            self._on_status(now, device, request)
        elif isinstance(request, Report) and device.reports.take(now):
            self._on_report(device, request)
        elif isinstance(request, Fetch) and device.fetches.take(now):
            self._on_fetch(device, request, now)

    def _on_status(self, now: float, device: Device, status: Status) -> None:
        name = device.name
        known = self._known_from(status)
        is_current = known is not None and known.epoch == self._wire.epoch
        # Before our keys, which it would take in place of the list that it has.
        if self._survey.should_ask(name, status.epoch, is_current):
            self._dispatch.reply(name, "survey", self._survey.question)
        elif self._survey.is_forked_unasked(status, known):
            self._tell_fork(now, Fork(status.epoch), None)
        if (status.epoch, status.content_key_id) != (self._wire.epoch, self._fleet.content_key_id):
            for slot, keys in key_messages(self._wire, device.certificate, status.epoch).items():
                self._dispatch.reply(name, slot, keys)
            if status.epoch > self._wire.epoch:
                return
        plan = self._releases.plan()
        if known and is_current and self._foreign_heads.note_if_foreign(known, plan):
            return  # it could not take our newest until that is reissued
        device.note_head(known)
        head = head_for(name, known, self._wire.epoch, plan, self._releases)
        if head is None:
            return
        is_known = known is not None and known.order == head.order
        if is_known:
            self._unconfirmed.pop(name, None)
        elif head.audience:
            self._tell(device, name, head)
        is_wanted = status.wants_newest and not (is_known and status.base == head.digest)
        if is_wanted and not _should_finish(device.under_way(now, status.base), head, plan):
            self._offer(now, device, status.base, head)

    def _offer(
        self, now: float, device: Device, base: bytes, head: Head, withdrawn: bytes = b""
    ) -> None:
        if self._is_too_old(device, head):
            return
        if not self._dispatch.offer(now, device, base, head, withdrawn) and head.audience:
            # It has that head from before a restore, or from too long ago.
            version = self._releases.version_above(head.version, head.digest)
            head = replace(head, version=version)
            self._tell(device, device.name, head)
            self._dispatch.offer(now, device, base, head, withdrawn)

    def _is_too_old(self, device: Device, head: Head) -> bool:
        """Such a device is offered nothing, so it keeps what it runs and spends no bytes."""
        was_told, its_format = device.is_too_old, device.newest_format
        device.is_too_old = its_format < NEWEST_FORMAT and its_format < self._releases.least_format(
            head.digest
        )
        if device.is_too_old and not was_told:
            message = f"{device.name} cannot take version {head.version}: {NEEDS_UPGRADE}"
            fields = {"device": device.name, "version": head.version}
            self._actions.append(Notice("needs_upgrade", message, fields=fields))
        return device.is_too_old

    def _known_from(self, status: Status) -> Head | None:
        try:
            return self._wire.open_head(status.head).head if status.head else None
        except MessageError:
            return None  # signed in an epoch that a restored fleet folder never saw

    def _on_trust_list(self, now: float, signed: bytes) -> None:
        if fork := fork_of(self._adopted, signed):
            self._tell_fork(now, fork, signed)
            return
        try:
            later = self._adopted.advanced_by(signed)
        except MessageError as error:
            raise OtherKeysError("it may follow a list that is yet to be adopted") from error
        if later is not self._adopted:
            self._adopt_trust(signed)
            self._adopted = later

    def _on_report(self, device: Device, report: Report) -> None:
        if report.epoch != self._wire.epoch:
            return
        body, wanted = self._wire.open_report_body(report), self._releases.plan().of(device.name)
        version = wanted.version if wanted else 0
        if wanted and body.held_tag != tag_of(wanted.digest):
            version = max(version, min(body.held_version + 1, MAX_VERSION))
        before = self._reports.cursor(device.name)
        answer, notices = take_report(self._reports, device.name, report, body, version)
        after = self._reports.cursor(device.name)
        is_new_run = before and after and before.instance != after.instance
        if is_new_run and self._reports.may_have_rival(device.name):
            self.call(device.name)  # if the run before answers too, there are two
        self._actions += notices
        if answer:
            self._dispatch.reply(device.name, "answer", answer)
        told = self._unconfirmed.get(device.name)
        if told and told[0].version == body.held_version:
            del self._unconfirmed[device.name]

    def _on_fetch(self, device: Device, fetch: Fetch, now: float) -> None:
        plan, retry = self._releases.plan(), partial(self._on_fetch, device, fetch)
        is_assigned, wanted = device.name in plan.exceptions, plan.of(device.name)
        if self._dispatch.serve(now, device, fetch, is_assigned, retry):
            if wanted and wanted.version > fetch.version:
                self._dispatch.prepare(now, device, wanted.version, is_assigned)
        elif head := head_for(device.name, device.head, self._wire.epoch, plan, self._releases):
            if head.audience:
                self._tell(device, device.name, head)
            self._offer(now, device, fetch.base, head, withdrawn=fetch.id)

    def _tell_exceptions(self, now: float, plan: Plan) -> None:
        """Send its head to each device that has just been singled out, or is no longer."""
        before, epoch = self._told, self._wire.epoch
        if plan.exceptions is not before.exceptions:
            for name in sorted({*before.exceptions, *plan.exceptions}):
                if before.exceptions.get(name) == plan.exceptions.get(name):
                    continue
                device, had = self._roster.get(name), before.of(name)
                heads = [Head(epoch, had.version, had.digest, "", had.is_pinned)] if had else []
                heads += [device.head] if device and device.head else []
                known = max(heads, key=lambda head: head.order, default=None)
                head = head_for(name, known, epoch, plan, self._releases)
                self._unconfirmed.pop(name, None)
                if head and head.audience and not (known and known.order == head.order):
                    self._tell(device, name, head)
                    self._unconfirmed[name], self._remind_at = (head, _REMINDERS), now + _REMIND_S
        self._told = plan

    def _tell(self, device: Device | None, name: str, head: Head) -> None:
        self._dispatch.reply(name, "head", head)
        if device:
            device.note_head(head)

    def _remind(self, now: float) -> None:
        if self._unconfirmed and now >= self._remind_at:
            self._remind_at = now + _REMIND_S
            waiting = self._unconfirmed.items()
            for name, (head, _) in waiting:
                self._dispatch.reply(name, "head", head)
            self._unconfirmed = {name: (head, n - 1) for name, (head, n) in waiting if n > 1}

    def _push(self, now: float, entry: Entry | None) -> None:
        """Push one transfer at a time; releases that come meanwhile are merged into the next."""
        if entry and entry.is_rollback:
            self._dispatch.floor = entry.version
        if self._dispatch.is_pushing or entry is None or entry == self._pushed:
            return
        base = self._pushed.digest if self._pushed else NO_BASE
        self._pushed_before, self._pushed = self._pushed, entry
        self._was_pushed = False
        most_bytes = CHUNK_BYTES if now < self.first_online_at + YOUNG_S else MAX_STREAMED_BYTES
        if entry.patch_bytes <= most_bytes and not entry.is_rollback:
            self._dispatch.push(now, base, entry.version, self._fleet_format)

    @property
    def _announceable(self) -> Entry | None:
        """A head that came before its patch would look like a gap."""
        return self._pushed_before if self._dispatch.is_pushing else self._pushed

    @property
    def _head_at(self) -> float:
        if self._announceable is None:
            return inf
        if self._announced == self._announceable:
            return self._announced_at + HEAD_EVERY_S
        is_urgent = self._is_closing or not (self._was_pushed or self._dispatch.is_pushing)
        return self._announced_at + (0 if is_urgent else HEAD_SPACING_S)

    def _next_message(self, now: float) -> Publish | None:
        if (entry := self._announceable) and now >= self._head_at:
            self._announced, self._announced_at = entry, now
            if self._echo_due_at == inf:
                self._echo_due_at, self._echo_version = now + _ECHO_S, entry.version
            head = Head(self._wire.epoch, entry.version, entry.digest)
            return Publish(self._topics.head, self._wire.seal(head), retain=True)
        message = self._dispatch.next_message(now)
        self._was_pushed |= message is not None and message.topic in self._topics.steps
        return message

    def _on_store_error(self, now: float, error: EdgePulseError) -> None:
        if now >= self._store_retry_at:
            self._store_retry_at = now + _RETRY_STORE_S
            self._actions.append(Notice("store_error", str(error), logging.ERROR))


def _should_finish(download: Download | None, head: Head, plan: Plan) -> bool:
    """Whether less remains of an older transfer than one step takes, so none would beat it."""
    if download is None or plan.channel is None or head.audience or download.digest == head.digest:
        return False
    return 0 < download.left_bytes < plan.channel.patch_bytes
