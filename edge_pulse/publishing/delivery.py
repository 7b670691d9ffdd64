"""Runs a roll call with the fleet folder's keys, names and stored reports."""

from contextlib import closing, suppress
from math import inf
from pathlib import Path
from random import Random

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.reports import LastReport, Reports
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import enrolled_names, load_publisher, trust_stamp
from edge_pulse.protocol.actions import Action
from edge_pulse.protocol.publisher.roll_call import RollCall
from edge_pulse.protocol.publisher.roster import Roster
from edge_pulse.protocol.publisher.sender import NO_ECHO, YOUNG_S
from edge_pulse.protocol.reports import Rejection, ReportBody
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire

ALL_REPORTED_S = 75.0  # an idle device reports every minute
_ONLINE_S = 2 * ALL_REPORTED_S
_SLOWEST_ANSWER_S = 3.0
_NEWCOMER_S = 0.7  # when all have reported, only one that has just connected is unknown
_RECALL_EVERY_S = 0.5
_NOT_ANNOUNCED = (
    "the process that serves the channel has not announced it through this broker; see its log, "
    "and run edge-pulse doctor"
)


class DeliveryWait:
    def __init__(
        self,
        folder: Path,
        channel: Channel,
        rng: Random,
        release: tuple[int, bytes],
        listened_s: float | None,
        until_running: bool = False,
    ) -> None:
        """`listened_s` is how long this process has heard reports; None if another hears them."""
        self._folder, self._channel, self._rng = folder, channel, rng
        is_informed = listened_s is None or listened_s >= ALL_REPORTED_S
        # A device is silent while a release is pushed to it, so an old report must then do.
        is_pushing_blind = not is_informed and (listened_s or 0) >= YOUNG_S
        self._online_s = inf if is_pushing_blind else _ONLINE_S
        wall_clock = channel.catalogue.wall_clock
        self._watched_since = -inf if is_informed else wall_clock() - (listened_s or 0)
        self.call = RollCall(
            *release,
            enrolled_names(folder),
            unknown_s=_NEWCOMER_S if is_informed else _SLOWEST_ANSWER_S,
            until_running=until_running,
            no_echo=_NOT_ANNOUNCED if listened_s is None else NO_ECHO,
        )
        self._recall_at, self._digest = -inf, release[1]
        self._stamp: object = None
        self.has_begun = False
        self._follow_keys()

    @property
    def is_over(self) -> bool:
        return self.call.is_over

    def receive(self, now: float, payload: bytes) -> None:
        self.call.receive(now, self._wire, self._roster, payload)

    def poll(self, now: float, room: int) -> list[Action]:
        if now >= self._recall_at:
            self._recall_at = now + _RECALL_EVERY_S
            with suppress(StoreError):  # the Service tells of those
                self.call.least_format = self._channel.least_format(self._digest)
                self._follow_keys()
                self._recall_reports()
        return self.call.poll(now, self._wire, self._topics, self._channel.plan(), room)

    def _follow_keys(self) -> None:
        if (stamp := trust_stamp(self._folder)) != self._stamp:
            identity, name = load_publisher(self._folder), self._channel.name
            self._wire = Wire(identity.fleet, name, identity.signing_key, self._rng)
            self._topics, self._roster = Topics(identity.fleet.id, name), Roster(identity)
            self._stamp = stamp

    def _recall_reports(self) -> None:
        with closing(Database.read_only(self._folder, REPORTS)) as database:
            reports = Reports(database, self._channel.name)
            rows, anywhere = reports.devices(), set(reports.last_channels())
            moved, link = reports.moved_to(), reports.link()
        now = self._channel.catalogue.wall_clock()
        # As in `status`, one that is known to be online here follows both channels.
        heard_since = max(now - _ONLINE_S, link.since if link else -inf)
        rows = [r for r in rows if r.name not in moved or (r.is_online and r.seen_at > heard_since)]
        for name in anywhere.difference(row.name for row in rows):
            self.call.recall(name, None, is_online=False)
        since = now - self._online_s
        for row in rows:
            is_online = bool(row.is_online) and row.seen_at > since
            self.call.recall(row.name, _body_of(row), is_online, row.seen_at > self._watched_since)


def _body_of(row: LastReport) -> ReportBody:
    rejection = Rejection(row.rejected_version or 0, row.rejected_tag or b"", row.rejection or "")
    return ReportBody(
        row.held_version,
        row.held_tag,
        row.active_version,
        row.active_tag,
        rejection=rejection if rejection.version else None,
    )
