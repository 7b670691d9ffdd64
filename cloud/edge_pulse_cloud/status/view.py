"""Joins the catalogue, the reports and the enrolments into one view of a channel."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import NamedTuple

from msgspec import convert
from msgspec.structs import asdict, astuple, replace

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel, Kind, Rule
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.report_writer import MAX_EVENTS_PER_DEVICE
from edge_pulse.catalogue.reports import COUNTS, LastReport, Reports, Sums, reporting_channels
from edge_pulse.catalogue.rollouts import RolloutProgress
from edge_pulse.catalogue.room import has_room
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.keys.folders import Folder, enrolled_names, load_fleet, path_of
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.reports import tag_of
from edge_pulse.publishing.lease import is_served
from edge_pulse_cloud.status.model import (
    FORMAT,
    SILENT_AFTER_S,
    ChannelStatus,
    Counts,
    Device,
    Event,
    Presence,
    Problem,
    Published,
    Rejection,
    ReleaseHistory,
    Returns,
    Rollout,
    Target,
    Version,
    Why,
)

_WHY: dict[Kind, Why] = {"canary": "canary", "group": "group_pin", "device": "device_pin"}

RECENT_RELEASES = 40
RECENT_EVENTS = 30
RECENT_ROLLOUTS = 4


class Releases:
    """A channel's releases, and what each device should run. It lives for one transaction."""

    def __init__(self, channel: Channel) -> None:
        self._versions, self.is_staged = channel.versions, channel.rollouts.is_staged()
        self.origin_of = cache(channel.versions.origin_of)
        self.least_format = cache(channel.versions.least_format)
        self._own_rules = channel.deciding_rules()
        self.groups: dict[str, list[str]] = {}
        for group, members in channel.catalogue.groups().items():
            for device in members:
                self.groups.setdefault(device, []).append(group)

        rule = channel.rule()
        why: Why = "stable" if self.is_staged else "newest"
        if rule and rule.kind == "channel":
            why = "channel_pin"
        elif rule and not self.is_staged and rule.origin not in self._versions.newest_published(1):
            why = "rollback"
        entry = channel.entry()
        self.channel_target = self._target(entry, why) if entry else None

    def target_of(self, device: str) -> Target | None:
        rule = self._own_rules.get(device)
        if rule is None:
            return self.channel_target
        return self._target(rule, _WHY[rule.kind], rule.name if rule.kind == "group" else None)

    def version(self, number: int, tag: bytes) -> Version | None:
        return Version(number, self.origin_of(number, tag), tag.hex()) if number else None

    def describe(
        self, versions: Collection[int], devices: Counter[int], returns: Mapping[bytes, Returns]
    ) -> list[Published]:
        """Newest first."""
        kept, errors = set(self._versions.origins()), self._versions.action_errors(versions)
        return [
            Published(
                version,
                tag.hex(),
                at,
                who,
                patch_bytes,
                whole_bytes,
                version in kept,
                devices[version],
                replace(returns[tag], origin=version) if tag in returns else None,
                errors.get(version),
            )
            for version, tag, at, who, patch_bytes, whole_bytes in self._versions.publications(
                versions
            )
        ]

    def _target(self, wanted: Entry | Rule, why: Why, group: str | None = None) -> Target:
        tag = tag_of(wanted.digest)
        return Target(wanted.version, self.origin_of(wanted.version, tag), tag.hex(), why, group)


class Devices:
    """Lives for one transaction. Only enrolled devices count, so a revoked one leaves no mark."""

    def __init__(self, reports: Reports, names: list[str], releases: Releases) -> None:
        self._reports, self._names, self._releases = reports, names, releases

    def describe(self, now: float, epoch: int, is_served: bool) -> list[Device]:
        rows = {row.name: row for row in self._reports.devices()}
        on_any_channel, releases = self._reports.names_on_any_channel(), self._releases
        sums = self._reports.sums_by_device(self._names)
        returns = {each.device: self._returns(each) for each in sums}
        devices = []
        for name in self._names:
            unseen: Presence = "elsewhere" if name in on_any_channel else "never"
            target = releases.target_of(name) if name in rows or unseen == "never" else None
            device = Device(name, unseen, releases.groups.get(name, []), target)
            if row := rows.get(name):
                presence = _presence(row, now, is_served)
                device = replace(device, presence=presence, returns=returns.get(name))
                least_format = releases.least_format(bytes.fromhex(target.tag if target else ""))
                device = _judged(self._with_report(device, row), row, epoch, least_format)
            devices.append(device)
        return devices

    def returns_by_tag(self, limit: int) -> dict[bytes, Returns]:
        """Of the contents that had episodes most recently."""
        returns: dict[bytes, Returns] = {}
        for sums in self._reports.sums_by_content(self._names):
            if not sums.is_mixed if sums.tag in returns else len(returns) < limit:
                returns[sums.tag] = self._returns(sums)
        return returns

    def events(self, limit: int) -> list[Event]:
        """Newest first."""
        return [
            Event(device, at, kind, version or None, self._releases.origin_of(version), reason)
            for device, at, kind, version, reason in self._reports.events(self._names, limit)
        ]

    def _with_report(self, device: Device, row: LastReport) -> Device:
        version = self._releases.version
        rejected = version(row.rejected_version or 0, row.rejected_tag or b"")
        return replace(
            device,
            seen_at=row.seen_at,
            epoch=row.epoch,
            software=row.software,
            held=version(row.held_version, row.held_tag),
            active=version(row.active_version, row.active_tag),
            rejection=rejected and Rejection(rejected, row.rejection or "", row.rejected_at or 0),
            counts=Counts(*(int(getattr(row, name)) for name in COUNTS)),
        )

    def _returns(self, sums: Sums) -> Returns:
        episodes, mean = sums.episodes, sums.returns / sums.episodes
        spread = max(0.0, sums.squared_returns - sums.returns * mean)
        deviation = math.sqrt(spread / (episodes - 1)) if episodes > 1 else None
        origin = self._releases.origin_of(0, sums.tag)
        return Returns(origin, episodes, mean, deviation, sums.falls, bool(sums.is_mixed))


def _presence(row: LastReport, now: float, is_served: bool) -> Presence:
    if not row.is_online:
        return "stopped" if row.last_event == "stopped" else "offline"
    if now - row.seen_at <= SILENT_AFTER_S:
        return "online"
    return "silent" if is_served else "unknown"  # nobody hears a report, or a will


def _judged(device: Device, row: LastReport, epoch: int, least_format: int) -> Device:
    wanted = device.target.tag if device.target else None
    is_behind = wanted is not None and (device.running is None or device.running.tag != wanted)
    rejected = device.rejection.release if device.rejection else None
    # Without an active release, it has not shown that it got over its rejection.
    is_rejecting = bool(rejected and rejected.tag == wanted and (is_behind or not device.active))
    if rejected and not rejected.tag:  # it could not store that version
        is_rejecting = is_behind and row.active_version < rejected.version
    found: dict[Problem, bool] = {
        "rejected": is_rejecting,
        "needs_upgrade": (row.newest_format or least_format) < least_format,
        "offline": device.presence == "offline",
        "silent": device.presence == "silent",
        "stale": bool(row.is_stale),
        "old_keys": row.epoch < epoch,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    return replace(device, problems=problems, is_behind=is_behind or is_rejecting)


class _Reading(NamedTuple):
    channel: Channel
    other_channels: list[str]
    releases: Releases
    devices: Devices
    is_disk_full: bool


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
        with self._reading(enrolled_names(self._folder)) as reading:
            channel, others, releases, heard, is_full = reading
            served = is_served(self._folder, channel.name)
            devices = heard.describe(now, fleet.trust.epoch, served and not is_full)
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
                is_disk_full=is_full,
            )

    def history(self, limit: int) -> ReleaseHistory:
        epoch = load_fleet(self._folder).trust.epoch
        with self._reading(enrolled_names(self._folder)) as reading:
            channel, others, releases, heard, is_full = reading
            in_use = _devices_by_origin(heard.describe(self._wall_clock(), epoch, is_served=False))
            total = channel.versions.published_count()
            listed = releases.describe(
                channel.versions.newest_published(limit), in_use, heard.returns_by_tag(total)
            )
            return ReleaseHistory(
                FORMAT, channel.name, others, releases.channel_target, total, listed, is_full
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
                is_full = catalogue.database.lacks_room or not has_room(self._folder)
                yield _Reading(channel, sorted(channels - {name}), releases, devices, is_full)


def _devices_by_origin(devices: list[Device]) -> Counter[int]:
    return Counter(each.running.origin for each in devices if each.running and each.running.origin)


def _rollout(progress: RolloutProgress) -> Rollout:
    known = {**asdict(progress), **asdict(progress.figures)}
    known |= {"is_open": progress.is_open, "canaries": progress.canaries}
    return convert(known, Rollout)
