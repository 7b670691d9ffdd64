"""Joins the catalogue, the reports and the enrolments into one view of a channel."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from msgspec import convert
from msgspec.structs import asdict, astuple

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.report_writer import MAX_EVENTS_PER_DEVICE
from edge_pulse.catalogue.reports import Reports, reporting_channels
from edge_pulse.catalogue.rollouts import RolloutProgress
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.keys.folders import Folder, enrolled_names, load_fleet, path_of
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse.publishing.lease import is_served
from edge_pulse_cloud.status.model import (
    FORMAT,
    ChannelStatus,
    Counts,
    Device,
    Event,
    ReleaseHistory,
    Rollout,
)
from edge_pulse_cloud.status.releases import Releases
from edge_pulse_cloud.status.reports import Devices

RECENT_RELEASES = 40
RECENT_EVENTS = 30
RECENT_ROLLOUTS = 4


class _Reading(NamedTuple):
    channel: Channel
    other_channels: list[str]
    releases: Releases
    devices: Devices


class FleetView:
    """Each call reads the folder anew, so any thread may make one.

    Without a channel, it shows the default one or, if only others are in use, the first of those.
    """

    def __init__(
        self, fleet: Folder, channel: str | None = None, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self._folder, self._wall_clock = path_of(fleet), wall_clock
        self._channel = None if channel is None else checked_name("channel", channel)

    def status(self) -> ChannelStatus:
        fleet, now = load_fleet(self._folder), self._wall_clock()
        with self._reading(enrolled_names(self._folder)) as (channel, others, releases, heard):
            served = is_served(self._folder, channel.name)
            devices = heard.describe(now, fleet.trust.epoch, served)
            in_use, returns = _devices_by_origin(devices), heard.returns_by_tag(RECENT_RELEASES)
            rollouts = [_rollout(each) for each in channel.rollouts.recent(RECENT_ROLLOUTS)]
            newest, target = (
                channel.versions.newest_published(RECENT_RELEASES),
                releases.channel_target,
            )
            shown = {*newest, *in_use, *(each.origin or 0 for each in returns.values())}
            shown.add(target.origin or 0 if target else 0)
            counts = zip(*(astuple(device.counts) for device in devices), strict=True)
            return ChannelStatus(
                format=FORMAT,
                at=now,
                fleet=fleet.id,
                epoch=fleet.trust.epoch,
                channel=channel.name,
                other_channels=others,
                is_served=served,
                is_staged=releases.is_staged,
                release=target,
                newest_version=newest[0] if newest else None,
                rollouts=rollouts,
                releases=releases.describe(shown, in_use, returns),
                events=heard.events(RECENT_EVENTS),
                totals=Counts(*map(sum, counts)),
                devices=devices,
            )

    def history(self, limit: int) -> ReleaseHistory:
        epoch = load_fleet(self._folder).trust.epoch
        with self._reading(enrolled_names(self._folder)) as (channel, others, releases, heard):
            in_use = _devices_by_origin(heard.describe(self._wall_clock(), epoch, is_served=False))
            total = channel.versions.published_count()
            listed = releases.describe(
                channel.versions.newest_published(limit), in_use, heard.returns_by_tag(total)
            )
            return ReleaseHistory(
                FORMAT, channel.name, others, releases.channel_target, total, listed
            )

    def events_of(self, device: str) -> list[Event]:
        with self._reading([device]) as reading:
            return reading.devices.events(MAX_EVENTS_PER_DEVICE)

    @contextmanager
    def _reading(self, names: list[str]) -> Iterator[_Reading]:
        with (
            closing(Database.read_only(self._folder, REPORTS)) as reports,
            Catalogue.read_only(self._folder) as catalogue,
            reports.reading(),
        ):
            # The reports are read first, so that the catalogue knows each release that they name.
            channels = set(reporting_channels(reports))
            with catalogue.reading():
                channels.update(catalogue.channels())
                is_default = DEFAULT_CHANNEL in channels or not channels
                name = self._channel or (DEFAULT_CHANNEL if is_default else min(channels))
                channel = Channel(catalogue, name)
                releases = Releases(channel)
                devices = Devices(Reports(reports, name), names, releases)
                yield _Reading(channel, sorted(channels - {name}), releases, devices)


def _devices_by_origin(devices: list[Device]) -> Counter[int]:
    return Counter(each.running.origin for each in devices if each.running and each.running.origin)


def _rollout(progress: RolloutProgress) -> Rollout:
    known = {**asdict(progress), **asdict(progress.figures)}
    known |= {"is_open": progress.is_open, "canaries": progress.canaries}
    return convert(known, Rollout)
