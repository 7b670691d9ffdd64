"""Reads a fleet folder as `publish` and `serve` do, and changes nothing in it."""

from collections.abc import Iterator
from pathlib import Path

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.reports import Reports, reporting_channels
from edge_pulse.catalogue.schema import CATALOGUE, REPORTS
from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.keys import failure_of
from edge_pulse.cli.doctor.writing import check_writable
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import enrolled_names, recorded_device
from edge_pulse.publishing.lease import lease_path
from edge_pulse.trust.credentials import Fleet


def check_fleet_folder(folder: Path, fleet: Fleet, channel: str) -> Iterator[Finding]:
    databases = [
        folder / f"{schema.file}{part}"
        for schema in (CATALOGUE, REPORTS)
        for part in ("", "-wal", "-shm")
    ]
    yield from check_writable(folder, [*databases, lease_path(folder, channel)])
    for check, findings in (
        ("catalogue", _check_catalogue(folder, channel)),
        ("reports", _check_reports(folder)),
        ("keys", _check_records(folder, fleet)),
    ):
        try:
            yield from findings
        except EdgePulseError as error:
            yield failure_of(check, error)


def _check_catalogue(folder: Path, chosen: str) -> Iterator[Finding]:
    # All is read before any is told, since a reader of our output must not hold the transaction.
    findings = []
    with Database.untouched(folder) as database:
        database.verify()
        catalogue = Catalogue(database)
        for name in sorted({chosen, *catalogue.channels()}):
            try:
                findings.append(_check_channel(Channel(catalogue, name)))
            except EdgePulseError as error:
                findings.append(failure_of("catalogue", error))
    yield from findings


def _check_channel(channel: Channel) -> Finding:
    plan, newest = channel.plan(), channel.releases.newest()
    # Each raises on what would stop a publish or a rollout.
    channel.versions.next()
    channel.releases.retention()
    channel.rollouts.settings()
    channel.rollouts.eligibility()
    channel.rollouts.under_way()
    wanted = (newest, plan.channel, *plan.exceptions.values())
    for digest in dict.fromkeys(each.digest for each in wanted if each):
        channel.releases.verify(digest)
    state = f"can serve version {plan.channel.version}" if plan.channel else "has no release yet"
    return Finding("catalogue", "ok", f"channel {channel.name!r} {state}")


def _check_reports(folder: Path) -> Iterator[Finding]:
    with Database.untouched(folder, REPORTS) as database:
        database.verify()
        count = sum(len(Reports(database, name).devices()) for name in reporting_channels(database))
    yield Finding("reports", "ok", f"the devices' last reports can be read ({count:,})")


def _check_records(folder: Path, fleet: Fleet) -> Iterator[Finding]:
    """After a root rotation, only its record vouches for a device."""
    for name in enrolled_names(folder) if len(fleet.root_keys) > 1 else ():
        try:
            recorded_device(folder, fleet, name)
        except EdgePulseError as error:
            yield failure_of("keys", error)
