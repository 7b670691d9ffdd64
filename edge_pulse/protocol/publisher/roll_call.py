"""Finds out what becomes of one release on each device, from what the devices say.

It calls each device, which then reports as soon as it runs or rejects the release. Only silence
needs a clock. A device that knows no calls still shows itself by fetching, and reports within 10 s.
"""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from edge_pulse.errors import MessageError
from edge_pulse.protocol.actions import Action, Notice, Publish
from edge_pulse.protocol.messages import COMMON_FORMAT, MAX_VERSION, Fetch, Head
from edge_pulse.protocol.publisher.plan import NEEDS_UPGRADE, Plan
from edge_pulse.protocol.publisher.roster import Roster
from edge_pulse.protocol.reports import (
    Farewell,
    Rejection,
    Report,
    ReportBody,
    call_to,
    tag_of,
)
from edge_pulse.protocol.submissions import State
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of

_CALL_EVERY_S = 3.0
_EXPECTED_S = 15.0  # for the first word of a device that is thought to be online
_RETURN_S = 20.0  # for one that has lost its link; it tries again within 15 s
_MORE_S = 45.0  # for the next of its rejections
_STALLED_S = 120.0  # for one that keeps its link, and gets no further
_RETRY_S = 10.0
_SAY_S = 3.0
_ECHO_S = 5.0
_MOST_LOGGED = 20  # devices


@dataclass(frozen=True)
class Delivery:
    """What had become of a release when the wait for it ended."""

    version: int
    states: Mapping[str, State]  # by device
    reasons: Mapping[str, str]  # for the rejections
    problem: str | None  # with the broker

    @property
    def is_complete(self) -> bool:
        """Whether some device runs it, and so does each that is online and not pinned."""
        return set(self.states.values()) - {"offline", "pinned"} == {"running"}


@dataclass
class _Device:
    is_listed: bool = True  # or else it was last heard on another channel
    is_expected: bool = False
    is_watched: bool = False  # its will would have been heard, so if silent it is only busy
    is_heard: bool = False
    more_until: float = -inf  # this release's rejection may be waiting behind an earlier one
    is_offered: bool = False  # so a rejection under an earlier version no longer stands
    state: State = "pending"
    body: ReportBody = field(default_factory=ReportBody)
    rejection: Rejection | None = None
    download: tuple[int, int] = (0, 0)
    fetched: tuple[bytes, int] = (b"", -1)  # a transfer, and the last chunk that it has asked for
    offline_at: float = inf
    moved_at: float = -inf  # when it last got further


class RollCall:
    def __init__(
        self,
        version: int,
        digest: bytes,
        names: Iterable[str],
        *,
        unknown_s: float,
        until_running: bool,
        no_echo: str,
    ) -> None:
        """A device that is not expected counts as offline after `unknown_s` without a word.

        `no_echo` is the problem if the channel's head does not arrive, and no device speaks.
        """
        self._version, self._digest, self._tag = version, digest, tag_of(digest)
        self._unknown_s, self._until_running, self._no_echo = unknown_s, until_running, no_echo
        self.least_format = COMMON_FORMAT  # of the release
        self._too_old = Rejection(MAX_VERSION, self._tag, NEEDS_UPGRADE)  # under any version
        self._devices = {name: _Device() for name in names}
        self._calls: deque[str] = deque()
        self._call_at, self._called_at, self._idle_since = -inf, inf, inf
        self._echoed_version = 0
        self.problem: str | None = None
        self._is_answered = False

    @property
    def is_over(self) -> bool:
        return self._is_answered or self.problem is not None

    @property
    def delivery(self) -> Delivery:
        """Any thread may read this."""
        devices = {name: each for name, each in self._devices.items() if each.is_listed}
        states = {name: each.state for name, each in devices.items()}
        reasons = {
            name: each.rejection.reason
            for name, each in devices.items()
            if each.rejection and states[name] == "rejected"
        }
        return Delivery(self._version, states, reasons, self.problem)

    def recall(
        self, name: str, body: ReportBody | None, is_online: bool, is_watched: bool = False
    ) -> None:
        """Take what a device has reported to the lease's holder. None is for another channel."""
        if (device := self._devices.get(name)) is None:
            return
        device.is_listed, device.is_expected = device.is_heard or body is not None, is_online
        device.is_watched = is_watched
        if body:
            self._note(device, body)

    def receive(self, now: float, wire: Wire, roster: Roster, payload: bytes) -> None:
        try:
            if kind_of(payload) is Head:
                version = wire.open_head(payload).head.version
                self._echoed_version = max(self._echoed_version, version)
                return
            certificate, message = wire.open_from_device(payload, roster.certified)
            body = None
            if isinstance(message, Report) and message.epoch == wire.epoch:
                body = wire.open_called_body(message)
        except MessageError:
            return  # the Sender tells of those
        if (device := self._devices.get(certificate.name)) is None:
            return
        if isinstance(message, Farewell):
            if device.is_heard:
                device.offline_at = min(device.offline_at, now + _RETURN_S)
            return
        if message.newest_format < self.least_format:
            device.rejection = self._too_old  # it is offered nothing, so it will never say so
        elif device.rejection is self._too_old:
            device.rejection = None
        is_last = isinstance(message, Report) and message.is_last
        is_further = bool(body and body.download > device.download)
        if isinstance(message, Fetch):
            fetched = message.id, max(message.indexes, default=0)
            if is_further := fetched[0] != device.fetched[0] or fetched > device.fetched:
                device.fetched = fetched
        is_new_fault = bool(
            body and body.rejection and not (body.rejection.tag or device.rejection)
        )
        if is_further or is_new_fault or not device.is_heard:
            device.moved_at = now
        device.is_heard = device.is_listed = True
        # Only its will shows it to be gone, since it is also silent while it prepares a release.
        device.offline_at = now if is_last else inf
        if body:
            device.download = body.download
            device.more_until = now + _MORE_S if body.rejection else -inf
            if body.held_tag == self._tag:
                device.is_offered = body.is_offered
            self._note(device, body)

    def poll(self, now: float, wire: Wire, topics: Topics, plan: Plan, room: int) -> list[Action]:
        """Return the calls to make, at most `room` of them."""
        awaited = []
        for name, device in self._devices.items():
            device.state = self._state_of(now, name, device, plan)
            is_coming = device.state == "pending" and (
                not device.is_heard or now < device.moved_at + _STALLED_S
            )
            is_due = device.state == "stored" and (self._until_running or now < device.more_until)
            # A fault of the device may pass, as when a snapshot follows a patch that failed.
            is_trouble = device.state == "rejected" and not (
                device.rejection and device.rejection.tag
            )
            is_retrying = is_trouble and now < device.moved_at + _RETRY_S
            if is_coming or is_retrying or (is_due and now < self._offline_at(device)):
                awaited.append(name)
        actions: list[Action] = []
        if now >= self._call_at and not self._calls:
            self._call_at = now + _CALL_EVERY_S
            self._calls.extend(awaited)
            actions += self._progress(awaited)
        for name in [self._calls.popleft() for _ in range(min(room, len(self._calls)))]:
            wanted = plan.of(name)
            call = call_to(name, wanted.version if wanted else 0)
            actions.append(Publish(topics.to_device(name), wire.seal(call)))
        has_arrived = self._echoed_version >= (plan.channel.version if plan.channel else 0) or any(
            device.state in ("running", "stored", "rejected") for device in self._devices.values()
        )
        if not awaited and not has_arrived and now >= self._idle_since + _ECHO_S:
            self.problem = self._no_echo
        self._is_answered = has_arrived and not awaited
        return actions

    def note_sending(self, now: float, is_idle: bool) -> None:
        """Silence counts only from when the broker has all that there was to send."""
        self._idle_since = min(self._idle_since, now) if is_idle else inf
        self._called_at = min(self._called_at, self._idle_since)

    def reconnected(self, now: float) -> None:
        """The silence was this publisher's own."""
        self._call_at, self._called_at = -inf, inf
        for device in self._devices.values():
            if device.state != "offline":
                device.offline_at = max(device.offline_at, now + _RETURN_S)

    def _note(self, device: _Device, body: ReportBody) -> None:
        if body.held_version >= device.body.held_version or body.held_tag == self._tag:
            device.body = body
        rejection = body.rejection
        if (
            rejection
            and rejection.tag in (self._tag, b"")
            and device.rejection is not self._too_old
        ):
            device.rejection = rejection  # later reports leave it out

    def _state_of(self, now: float, name: str, device: _Device, plan: Plan) -> State:
        wanted, body, rejection = plan.of(name), device.body, device.rejection
        if wanted is None or wanted.digest != self._digest:
            return "pinned" if wanted and wanted.is_pinned else "withheld"
        is_held = body.held_tag == self._tag and body.held_version >= wanted.version
        if is_held and body.active_tag == self._tag:
            return "running"
        if rejection and rejection.version >= wanted.version:
            if rejection.tag or not is_held:
                return "rejected"
        elif rejection and rejection.tag and is_held and not device.is_offered:
            # It rejected the content under another version, and only it knows whether that stands.
            may_say = not device.is_heard and now < self._called_at + _SAY_S
            return "pending" if may_say else "rejected"
        if is_held:
            return "stored"
        return "offline" if now >= self._offline_at(device) else "pending"

    def _offline_at(self, device: _Device) -> float:
        expected_s = _STALLED_S if device.is_watched else _EXPECTED_S
        silent_s = expected_s if device.is_expected else self._unknown_s
        return device.offline_at if device.is_heard else self._called_at + silent_s

    def _progress(self, awaited: list[str]) -> list[Notice]:
        heard = [name for name in awaited if self._devices[name].is_heard]
        notices = []
        for name in heard[:_MOST_LOGGED]:
            device = self._devices[name]
            have, size = device.download
            doing = f"has {have:,} of {size:,} bytes of" if size else "is fetching"
            doing = "has yet to switch to" if device.state == "stored" else doing
            fields: dict[str, object] = {"device": name, "bytes": have, "size": size}
            message = f"{name} {doing} version {self._version}"
            notices.append(Notice("fetching", message, logging.INFO, fields))
        if (more := len(heard) - _MOST_LOGGED) > 0:
            notices.append(Notice("fetching", f"waiting for {more:,} more devices", logging.INFO))
        return notices
