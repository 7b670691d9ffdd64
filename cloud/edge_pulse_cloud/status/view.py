"""Joins the catalogue, the reports and the enrolments into one view of a fleet's channels."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import astuple

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.report_writer import MAX_EVENTS_PER_DEVICE
from edge_pulse.catalogue.reports import Reports, reporting_channels
from edge_pulse.catalogue.room import has_room
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.keys.folders import Folder, enrolled_names, load_fleet, path_of
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse_cloud.status.devices import Devices, broker_link
from edge_pulse_cloud.status.model import (
    FORMAT,
    ChannelStatus,
    ChannelSummary,
    Counts,
    Device,
    Event,
    ReleaseHistory,
    Returns,
)
from edge_pulse_cloud.status.releases import Releases
from edge_pulse_cloud.status.timeline import timeline_of

RECENT_RELEASES = 40
RECENT_EVENTS = 30
_COSTLY_S = 0.02


class FleetView:
    """Each call reads the folder anew, and any thread may make one.

    Without a channel, it shows the default one or, if only others are in use, the first of those.
    """

    def __init__(
        self, fleet: Folder, channel: str | None = None, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self._folder, self._wall_clock = path_of(fleet), wall_clock
        self._channel = None if channel is None else checked_name("channel", channel)
        self._returns = _SlowReturns()

    def status(self, channel: str | None = None) -> ChannelStatus:
        with self._reading() as fleet:
            return fleet.status(self._chosen(fleet, channel), self._returns)

    def statuses(self) -> list[ChannelStatus]:
        """Of its own channel if it has one, or else of all."""
        with self._reading() as fleet:
            names = [self._channel] if self._channel else fleet.channels or [DEFAULT_CHANNEL]
            return [fleet.status(name, self._returns) for name in names]

    def history(self, limit: int) -> ReleaseHistory:
        with self._reading() as fleet:
            return fleet.history(self._chosen(fleet, None), limit)

    def events_of(self, device: str, channel: str | None = None) -> list[Event]:
        with self._reading([device]) as fleet:
            return fleet.of(self._chosen(fleet, channel)).heard.events(MAX_EVENTS_PER_DEVICE)

    def _chosen(self, fleet: "_FleetReading", channel: str | None) -> str:
        is_default = DEFAULT_CHANNEL in fleet.channels or not fleet.channels
        return channel or self._channel or (DEFAULT_CHANNEL if is_default else fleet.channels[0])

    @contextmanager
    def _reading(self, names: list[str] | None = None) -> Iterator["_FleetReading"]:
        folder = self._folder
        fleet = load_fleet(folder)
        with (
            closing(Database.read_only(folder, REPORTS)) as reports,
            Catalogue.read_only(folder) as catalogue,
            reports.reading(),
        ):
            # The reports are read first, so that the catalogue knows each release that they name.
            channels = set(reporting_channels(reports))
            with catalogue.reading():
                channels.update(catalogue.channels())
                names = enrolled_names(folder) if names is None else names
                when = self._wall_clock(), fleet.id, fleet.trust.epoch
                yield _FleetReading(folder, catalogue, reports, sorted(channels), names, *when)


class _SlowReturns:
    """Summing a large fleet's episodes is costly, so it takes at most a twentieth of a core."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[float, dict[bytes, Returns]]] = {}

    def of(self, channel: str, heard: Devices) -> dict[bytes, Returns]:
        until, returns = self._kept.get(channel, (0, {}))
        if time.monotonic() >= until:
            started_s = time.thread_time()
            returns = heard.returns_by_tag(RECENT_RELEASES)
            if (cost_s := time.thread_time() - started_s) > _COSTLY_S:
                self._kept[channel] = time.monotonic() + 20 * cost_s, returns
        return returns


class _ChannelReading:
    def __init__(self, fleet: "_FleetReading", name: str) -> None:
        self.channel, reports = Channel(fleet.catalogue, name), Reports(fleet.reports, name)
        self.releases, self.broker = (
            Releases(self.channel),
            broker_link(fleet.folder, name, reports, fleet.now),
        )
        self.heard = Devices(reports, fleet.names, self.releases, self.broker, fleet.is_disk_full)
        self._when = fleet.now, fleet.epoch

    @cached_property
    def reporting(self) -> dict[str, Device]:
        return self.heard.reporting(*self._when)

    @cached_property
    def in_use(self) -> Counter[int]:
        running = (device.running for device in self.reporting.values())
        return Counter(each.origin for each in running if each and each.origin)

    @cached_property
    def in_service(self) -> set[int | None]:
        """The versions that devices run, or are meant to."""
        targets = [self.releases.channel_target, *(d.target for d in self.reporting.values())]
        return {*self.in_use, *(target.origin for target in targets if target)}

    @cached_property
    def summary(self) -> ChannelSummary:
        devices = [each for each in self.reporting.values() if each.presence != "elsewhere"]
        target, presences = self.releases.channel_target, Counter(d.presence for d in devices)
        origin = target.origin or 0 if target else 0
        return ChannelSummary(
            channel=self.channel.name,
            broker=self.broker,
            release=target,
            provenance=self.channel.provenances.of([origin]).get(origin),
            rollout=next(iter(self.releases.rollouts(1)), None),
            held_back=self.releases.held_back,
            devices=len(devices),
            online=presences["online"],
            unknown=presences["unknown"],
            behind=sum(device.is_behind for device in devices),
            troubled=sum(bool(device.problems) for device in devices),
            problems=dict(Counter(problem for device in devices for problem in device.problems)),
        )


class _FleetReading:
    """It lives for one transaction."""

    def __init__(
        self,
        folder: Path,
        catalogue: Catalogue,
        reports: Database,
        channels: list[str],
        names: list[str],
        now: float,
        fleet_id: str,
        epoch: int,
    ) -> None:
        self.folder, self.catalogue, self.reports = folder, catalogue, reports
        self.channels, self.names = channels, names
        self.now, self._fleet_id, self.epoch = now, fleet_id, epoch
        self.is_disk_full = catalogue.database.lacks_room or not has_room(folder)
        self.of = cache(lambda name: _ChannelReading(self, name))

    def status(self, name: str, slow_returns: "_SlowReturns") -> ChannelStatus:
        own = self.of(name)
        releases, devices = own.releases, own.heard.describe(own.reporting)
        newest = own.channel.versions.newest_published(RECENT_RELEASES)
        returns, rollouts = slow_returns.of(name, own.heard), releases.rollouts()
        tried = {rollout.candidate for rollout in rollouts}
        shown = {*newest, *tried, *own.in_service, *(each.origin for each in returns.values())}
        counts = zip(*(astuple(device.counts) for device in own.reporting.values()), strict=True)
        return ChannelStatus(
            format=FORMAT,
            at=self.now,
            fleet=self._fleet_id,
            epoch=self.epoch,
            channel=name,
            other_channels=self._others(name),
            is_served=own.broker is not None,
            is_staged=releases.is_staged,
            release=releases.channel_target,
            newest_version=newest[0] if newest else None,
            rollouts=rollouts,
            releases=releases.describe(_known(shown), own.in_use, returns, own.in_service | tried),
            events=own.heard.events(RECENT_EVENTS),
            totals=Counts(*map(sum, counts)),
            devices=devices,
            is_disk_full=self.is_disk_full,
            broker=own.broker,
            next_release=releases.next_release,
            held_back=releases.held_back,
            timeline=timeline_of(own.channel),
            channels=[self.of(each).summary for each in sorted({name, *self.channels})],
        )

    def history(self, name: str, limit: int) -> ReleaseHistory:
        own = self.of(name)
        releases, versions = own.releases, own.channel.versions
        total, tried = versions.published_count(), {each.candidate for each in releases.rollouts()}
        listed = releases.describe(
            versions.newest_published(limit),
            own.in_use,
            own.heard.returns_by_tag(total),
            own.in_service | tried,
        )
        return ReleaseHistory(
            FORMAT,
            name,
            self._others(name),
            releases.channel_target,
            total,
            listed,
            self.is_disk_full,
            releases.held_back,
        )

    def _others(self, name: str) -> list[str]:
        return [other for other in self.channels if other != name]


def _known(versions: Iterable[int | None]) -> list[int]:
    return [version for version in versions if version]
