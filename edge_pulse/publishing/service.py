"""What the holder of a channel's lease does: send, store reports, roll out, and follow the keys."""

import logging
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from random import Random

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.report_writer import ReportWriter, SetAside
from edge_pulse.catalogue.room import NoRoomError, has_room
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import REPEAT_EVERY_S, Repeats
from edge_pulse.keys.folders import enrolled_names, load_publisher, trust_stamp
from edge_pulse.keys.forks import MAX_FORKS, describe_fork
from edge_pulse.keys.rotation import adopt_trust_list, keep_forked_list
from edge_pulse.protocol.actions import Action, Notice, Publish, sent_in
from edge_pulse.protocol.messages import RunPiece
from edge_pulse.protocol.publisher.reports import Cursor
from edge_pulse.protocol.publisher.sender import NO_ECHO, Sender
from edge_pulse.protocol.submissions import Submission, TrainerPiece
from edge_pulse.protocol.wire import claims_to_be
from edge_pulse.publishing.collector import Collector
from edge_pulse.publishing.delivery import ALL_REPORTED_S
from edge_pulse.publishing.fleet_format import fleet_format
from edge_pulse.publishing.intake import Intake
from edge_pulse.publishing.lease import BEAT_EVERY_S, beat
from edge_pulse.rollouts.engine import Engine
from edge_pulse.trust.forks import Fork

_CHORES_S = 0.25
_ROLLOUTS_S = 1.0
_CALL_AFTER_S = 2.0  # those that lost the broker too report by themselves
_CALLS_AT_ONCE = 50
_RETRY_CHORES_S = 30.0
_RETRY_ROOM_S = 3.0
_RETRY_KEYS_S = 2.0
_DEAF_AFTER_S = 10.0


class Service:
    """A state machine like the Sender that it wraps. It notices changes to the folder in `poll`."""

    def __init__(
        self,
        now: float,
        folder: Path,
        channel: Channel,
        reports: ReportWriter,
        rng: Random,
        chunk_bytes: int,
        intake: Intake,
        holder: str,
    ) -> None:
        self._folder, self._channel, self._reports = folder, channel, reports
        self._rng, self._chunk_bytes, self.intake = rng, chunk_bytes, intake
        self._rollouts = Engine(channel, reports, partial(enrolled_names, folder))
        self._rollouts_at, self._keys_at = now + _CHORES_S, -inf
        self._is_online = self._is_staged = self._is_deaf = False
        self._beat_at = self._heard_at = -inf
        self._key_errors, self._room_errors = Repeats(), Repeats()
        self._notices: list[Action] = []
        self._holder, self._call_at = holder, inf
        self._unheard: dict[str, Cursor | None] = {}
        self._files_left = reports.files_left
        self._load_keys()
        reports.record_link(holder, False)
        self._do_chores(now)  # the stored reports must be known before a new one arrives

    def connected(self, now: float) -> None:
        self._is_online = True
        self._begin_to_hear(now)
        self.sender.connected(now)

    def disconnected(self) -> None:
        self._is_online, self._call_at = False, inf
        self.sender.disconnected()
        self.intake.disconnected()

    def note_outage(self, problem: str | None) -> None:
        self._reports.record_link(self._holder, False, problem or "")

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        self._heard_at = now
        if self._is_deaf and self._is_online:
            self._begin_to_hear(now)
        if claims_to_be(Submission, payload) or claims_to_be(TrainerPiece, payload):
            self.intake.receive(now, topic, payload)
        elif claims_to_be(RunPiece, payload):
            self.collector.receive(now, topic, payload)
        else:
            self.sender.receive(now, topic, payload)

    def poll(self, now: float, room: int, is_flushed: bool) -> list[Action]:
        """Return what to do, with at most `room` messages to publish."""
        if now >= self._beat_at:
            self._beat_at = now + BEAT_EVERY_S
            beat(self._folder, self._channel.name)
        if not self._has_current_keys and now >= self._keys_at:
            self._follow_keys(now)
        if now >= self._call_at:
            self._call_unheard(now)
        # A trainer's few small messages come first, or a busy fleet would leave them no room.
        actions = self.intake.poll(now, room if self._is_online else 0)
        actions += self.sender.poll(now, room - sent_in(actions))
        # An echo alone may be lost, and a slow broker would not have acknowledged it either.
        is_cut_off = is_flushed and now >= self._heard_at + _DEAF_AFTER_S
        if is_cut_off and any(isinstance(a, Notice) and a.message == NO_ECHO for a in actions):
            self._is_deaf = True
            self.note_outage(NO_ECHO)
        if self._is_online:
            actions += self.collector.poll(now, room - sent_in(actions))
        if not self._has_current_keys:
            # A release published after a revocation must never leave under the old key.
            actions = [action for action in actions if not isinstance(action, Publish)]
        if now >= self._chores_at:
            self._do_chores(now)
        notices, self._notices = self._notices, []
        return notices + actions

    def deadline(self, room: int) -> float:
        """When to `poll` next, if nothing arrives and the folder does not change before."""
        chores_at = max(self._chores_at, self._rollouts_at if self._is_staged else inf)
        return min(
            self.sender.deadline if room else inf,
            self.collector.deadline if room and self._is_online else inf,
            self.intake.deadline if room and self._is_online else inf,
            self._call_at,
            self._chores_at if self._reports.has_unsaved else chores_at,
            inf if self._has_current_keys else self._keys_at,
        )

    def finish(self) -> bool:
        """Return whether the channel's release has been announced."""
        return self._has_current_keys and self.sender.finish()

    @property
    def _has_current_keys(self) -> bool:
        return trust_stamp(self._folder) == self._stamp

    def _begin_to_hear(self, now: float) -> None:
        self._is_deaf = False
        self._reports.record_link(self._holder, True)
        self._plan_calls(now)

    def _plan_calls(self, now: float) -> None:
        """A will or a return may have been missed, or the stored reports lost."""
        self._unheard, self._call_at = {}, now + _CALL_AFTER_S
        if self._channel.catalogue.wall_clock() < self._reports.lost_at + ALL_REPORTED_S:
            with suppress(StoreError):
                self._unheard = dict.fromkeys(enrolled_names(self._folder))
        self._unheard |= self._reports.cursors()

    def _call_unheard(self, now: float) -> None:
        for _ in range(min(len(self._unheard), _CALLS_AT_ONCE)):
            name, cursor = self._unheard.popitem()
            if self._reports.cursor(name) == cursor:
                self.sender.call(name)
        self._call_at = now + _CHORES_S if self._unheard else inf

    def _load_keys(self) -> None:
        stamp, identity = trust_stamp(self._folder), load_publisher(self._folder)
        self.sender = Sender(
            identity,
            self._channel.name,
            self._channel,
            self._reports,
            self._rng,
            pushed=self._channel.plan().channel,
            chunk_bytes=self._chunk_bytes,
            adopt_trust=self._adopt,
            tell_fork=self._tell_of_fork,
            enrolled=partial(enrolled_names, self._folder),
            fleet_format=self._fleet_format,
        )
        self.collector = Collector(self._folder, self._channel.name, identity, self._rng)
        self.intake.use_keys(identity)
        self._stamp, self._fleet = stamp, identity.fleet
        self._forks: dict[Fork, float] = {}  # and when to tell of each again

    def _fleet_format(self) -> int:
        return fleet_format(self._folder, self._channel.name, self._channel.catalogue.wall_clock())

    def _follow_keys(self, now: float) -> None:
        try:
            self._load_keys()
        except StoreError as error:
            # The old Sender only listens now: after a restore, more trust lists may be coming.
            self.sender.disconnected()
            self._keys_at = now + _RETRY_KEYS_S
            if message := self._key_errors.wording(now, str(error)):
                self._notices.append(Notice("store_error", message, logging.ERROR))
            return
        if self._is_online:
            self.sender.connected(now)
        epoch = self._fleet.trust.epoch
        message = f"the fleet's keys have changed; now at trust epoch {epoch}"
        self._notices.append(Notice("trust_changed", message, logging.INFO, {"epoch": epoch}))

    def _adopt(self, signed_list: bytes) -> None:
        if adopt_trust_list(self._folder, signed_list):
            message = (
                "a device has a later trust list than this fleet folder, which is expected after a "
                "restore from a backup; adopted it, with its revocations"
            )
            self._notices.append(Notice("foreign_trust", message))

    def _tell_of_fork(self, now: float, fork: Fork, signed_list: bytes | None) -> None:
        self._forks = {each: at for each, at in self._forks.items() if at > now}
        if fork in self._forks or len(self._forks) >= MAX_FORKS:
            return
        self._forks[fork], is_recorded = now + REPEAT_EVERY_S, False
        try:
            if signed_list:
                keep_forked_list(self._folder, signed_list)
                is_recorded = True
        except StoreError as error:
            self._notices.append(Notice("store_error", str(error), logging.ERROR))
        message = "; ".join(describe_fork(self._folder, self._fleet, fork, is_recorded))
        self._notices.append(Notice("trust_forked", message, logging.ERROR, {"epoch": fork.epoch}))

    def _tell_of_no_room(self, now: float) -> None:
        problem = f"{NoRoomError(self._folder)}. Stored releases are still served"
        if message := self._room_errors.wording(now, problem):
            self._notices.append(Notice("store_error", message, logging.ERROR))

    def _do_chores(self, now: float) -> None:
        self._chores_at = now + _CHORES_S
        try:
            self._reports.save()
            if self._is_online and self._files_left != self._reports.files_left:
                self._plan_calls(now)
            self._files_left = self._reports.files_left
            self._is_staged = self._channel.rollouts.is_staged()
            if now >= self._rollouts_at:
                self._rollouts_at = now + _ROLLOUTS_S
                wall_time = self._channel.catalogue.wall_clock()
                self._notices += self._rollouts.turn(wall_time, self._is_online)
            if self._channel.catalogue.database.lacks_room or not has_room(self._folder):
                self._tell_of_no_room(now)
        except NoRoomError:
            self._chores_at += _RETRY_ROOM_S
            self._tell_of_no_room(now)
        except SetAside as error:
            self._notices.append(Notice("reports_damaged", str(error)))
        except EdgePulseError as error:
            self._chores_at += _RETRY_CHORES_S  # releases must still go out
            self._notices.append(Notice("store_error", str(error), logging.ERROR))
