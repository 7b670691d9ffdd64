"""Changes and lists a fleet's groups. Each change returns the lines that tell of it."""

import json
import time
from contextlib import closing
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.audit import append_audit, operator
from edge_pulse.catalogue.channel import Change
from edge_pulse.catalogue.database import Database
from edge_pulse.names import checked_name
from edge_pulse_cloud.operations.folder import (
    groups_in,
    has_catalogue,
    known_devices,
    known_group,
    steering_of,
)
from edge_pulse_cloud.operations.outcome import outcome
from edge_pulse_cloud.operations.wording import listed, table, unknown

JSON_FORMAT = 1


class Group(NamedTuple):
    name: str
    devices: list[str]
    pins: dict[str, int]  # versions by channel


def add(folder: Path, group: str, devices: list[str], reason: str) -> list[str]:
    group, devices = checked_name("group", group), known_devices(folder, devices)
    with closing(Database.open(folder)) as database, database.writing() as sql:
        members = set(groups_in(sql).get(group, ()))
        joining = [name for name in devices if name not in members]
        if not joining:
            return [f"Nothing changed: group {group!r} has {listed(devices)} already."]
        sql.executemany("INSERT INTO groups VALUES (?, ?)", [(group, name) for name in joining])
        _record(sql, "group_add", group, joining, reason)
        lines = [f"Added {listed(joining)} to {'group' if members else 'the new group'} {group!r}."]
        return lines + _outcomes(folder, database, sql, list(_pins(sql, group)), joining)


def remove(folder: Path, group: str, devices: list[str], reason: str) -> list[str]:
    """Without devices, remove them all. A group's pins go with its last member."""
    if not has_catalogue(folder):
        known_group(group, ())
    with closing(Database.open(folder)) as database, database.writing() as sql:
        groups = groups_in(sql)
        group = known_group(group, groups)
        members, pins = set(groups[group]), _pins(sql, group)
        leaving = sorted({checked_name("device", name) for name in devices} or members)
        for name in leaving:
            if name not in members:
                problem = f"{name!r} is not in group {group!r}"
                raise unknown(problem, name, members, "see edge-pulse group list")
            sql.execute("DELETE FROM groups WHERE name = ? AND device = ?", (group, name))
        _record(sql, "group_remove", group, leaving, reason)
        lines = [f"Removed {listed(leaving) or 'no one'} from group {group!r}."]
        if len(leaving) == len(members):
            lines.append(f"The group is gone{', and so are its pins' if pins else ''}.")
            for channel, version in pins.items():
                change = Change(steering_of(database, channel), sql)
                change.clear("group", group)
                change.audit(operator(), "unpin", f"group {group}", version, "it was removed")
        return lines + _outcomes(folder, database, sql, list(pins), leaving)


def all_groups(folder: Path) -> list[Group]:
    if not has_catalogue(folder):
        return []
    with closing(Database.open(folder)) as database, database.reading() as sql:
        return [
            Group(group, members, _pins(sql, group))
            for group, members in sorted(groups_in(sql).items())
        ]


def as_json(groups: list[Group]) -> list[str]:
    return [json.dumps({"format": JSON_FORMAT, "groups": [group._asdict() for group in groups]})]


def as_table(groups: list[Group]) -> list[str]:
    if not groups:
        return ["There are no groups. Make one with: edge-pulse group add GROUP DEVICE..."]
    rows = [
        (
            group.name,
            ", ".join(f"{version} on {channel}" for channel, version in group.pins.items()) or "-",
            ", ".join(group.devices) or "-",
        )
        for group in groups
    ]
    return table([("GROUP", "PINNED TO", "DEVICES"), *rows])


def _pins(sql: Connection, group: str) -> dict[str, int]:
    query = "SELECT channel, origin FROM rules WHERE kind = 'group' AND name = ? ORDER BY channel"
    return msgspec.convert(dict(sql.execute(query, (group,)).fetchall()), dict[str, int])


def _record(sql: Connection, action: str, group: str, devices: list[str], reason: str) -> None:
    detail, who = ": ".join(filter(None, (f"group {group}", reason))), operator()
    for name in devices:
        append_audit(sql, time.time(), who, action, None, name, detail=detail)
    sql.execute("UPDATE revision SET number = number + 1")


def _outcomes(
    folder: Path, database: Database, sql: Connection, channels: list[str], moved: list[str]
) -> list[str]:
    lines = []
    for channel in channels:
        steering = steering_of(database, channel)
        lines += outcome(folder, channel, Change(steering, sql), steering.is_staged(sql), moved)
    return lines
