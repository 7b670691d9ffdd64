"""Reads a fleet's or trainer's folder as `publish` and `serve` do, and changes nothing in it."""

from collections.abc import Callable, Iterator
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
from edge_pulse.keys.folders import TRAINERS_FOLDER, enrolled_names, recorded_device
from edge_pulse.keys.trainers import recorded_trainer
from edge_pulse.publishing.lease import lease_path
from edge_pulse.trust.credentials import Fleet


def check_fleet_folder(folder: Path, fleet: Fleet, channel: str) -> Iterator[Finding]:
    yield from _check_writable(folder, channel, CATALOGUE.file, REPORTS.file)
    yield from _each(
        catalogue=_check_catalogue(folder, channel, "can serve version"),
        reports=_check_reports(folder),
        keys=_check_records(folder, fleet),
    )


def check_trainer_folder(folder: Path, channel: str) -> Iterator[Finding]:
    yield from _check_writable(folder, channel, CATALOGUE.file)
    yield from _each(catalogue=_check_catalogue(folder, channel, "has stored submission"))


def _check_writable(folder: Path, channel: str, *databases: str) -> Iterator[Finding]:
    files = [folder / f"{file}{part}" for file in databases for part in ("", "-wal", "-shm")]
    return check_writable(folder, [*files, lease_path(folder, channel)])


def _each(**checks: Iterator[Finding]) -> Iterator[Finding]:
    for check, findings in checks.items():
        try:
            yield from findings
        except EdgePulseError as error:
            yield failure_of(check, error)


def _check_catalogue(folder: Path, chosen: str, holds: str) -> Iterator[Finding]:
    # All is read before any is told, since a reader of our output must not hold the transaction.
    findings = []
    with Database.untouched(folder) as database:
        database.verify()
        catalogue = Catalogue(database)
        for name in sorted({chosen, *catalogue.channels()}):
            try:
                findings.append(_check_channel(Channel(catalogue, name), holds))
            except EdgePulseError as error:
                findings.append(failure_of("catalogue", error))
    yield from findings


def _check_channel(channel: Channel, holds: str) -> Finding:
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
    state = f"{holds} {plan.channel.version}" if plan.channel else "has no release yet"
    return Finding("catalogue", "ok", f"channel {channel.name!r} {state}")


def _check_reports(folder: Path) -> Iterator[Finding]:
    with Database.untouched(folder, REPORTS) as database:
        database.verify()
        count = sum(len(Reports(database, name).devices()) for name in reporting_channels(database))
    yield Finding("reports", "ok", f"the devices' last reports can be read ({count:,})")


def _check_records(folder: Path, fleet: Fleet) -> Iterator[Finding]:
    """Only its record vouches for a trainer, and after a root rotation for a device."""
    devices = enrolled_names(folder) if len(fleet.root_keys) > 1 else ()
    records: list[tuple[Callable[[Path, Fleet, str], object], str]] = [
        *((recorded_device, name) for name in devices),
        *((recorded_trainer, name) for name in enrolled_names(folder, TRAINERS_FOLDER)),
    ]
    for read, name in records:
        try:
            read(folder, fleet, name)
        except EdgePulseError as error:
            yield failure_of("keys", error)
