"""Reads what a channel's devices reported, from the ledger."""

import math
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from edge_pulse_cloud.status.model import (
    SILENT_AFTER_S,
    Counts,
    Device,
    Event,
    Presence,
    Problem,
    Rejection,
    Returns,
)
from edge_pulse_cloud.status.releases import Releases

_T = TypeVar("_T")
_ENROLLED = "device IN (SELECT value FROM json_each(?2))"
_SUMS = """sum(episodes), total(episodes * mean_return),
    total(squared_deviations + episodes * mean_return * mean_return), sum(falls)"""


class _Row(NamedTuple):
    name: str
    is_online: int
    seen_at: float
    epoch: int
    held_version: int
    held_tag: bytes
    active_version: int
    active_tag: bytes
    is_stale: int
    rejected_version: int | None
    rejected_tag: bytes | None
    rejection: str | None
    rejected_at: float | None
    last_event: str | None
    counts: tuple[float, float, float, float]


class Reports:
    """Lives for one transaction. Only enrolled devices count, so a revoked one leaves no mark."""

    def __init__(self, sql: Connection, channel: str, names: list[str], releases: Releases) -> None:
        self._sql, self._channel, self._names, self._releases = sql, channel, names, releases
        self._enrolled = msgspec.json.encode(names).decode()

    def devices(self, now: float, epoch: int, is_served: bool) -> list[Device]:
        columns = ", ".join(_Row._fields[:-2])
        counts = ", ".join(f"earlier_{name} + {name}" for name in Counts.__struct_fields__)
        found = self._sql.execute(
            f"""SELECT {columns}, (SELECT kind FROM events WHERE channel = ?1 AND device = name
                ORDER BY id DESC LIMIT 1), {counts} FROM devices WHERE channel = ?1""",
            (self._channel,),
        )
        grouped = [(*row[:-4], row[-4:]) for row in found]
        rows = {r.name: r for r in msgspec.convert(grouped, list[_Row], builtin_types=[bytes])}
        on_any_channel = {name for (name,) in self._sql.execute("SELECT name FROM devices")}
        returns, releases = self._returns_by_device(), self._releases
        devices = []
        for name in self._names:
            unseen: Presence = "elsewhere" if name in on_any_channel else "never"
            target = releases.target_of(name) if name in rows or unseen == "never" else None
            device = Device(name, unseen, releases.groups.get(name, []), target)
            if row := rows.get(name):
                presence = _presence(row, now, is_served)
                device = replace(device, presence=presence, returns=returns.get(name))
                device = _judged(self._with_vitals(device, row), row, epoch)
            devices.append(device)
        return devices

    def returns_by_tag(self, limit: int) -> dict[bytes, Returns]:
        """Of the contents that had episodes most recently."""
        rows = self._rows(
            f"""SELECT tag, is_mixed, {_SUMS} FROM tallies WHERE channel = ?1 AND episodes > 0
            AND {_ENROLLED} GROUP BY tag, is_mixed ORDER BY max(updated_at) DESC""",
            list[tuple[bytes, int, int, float, float, int]],
        )
        returns: dict[bytes, Returns] = {}
        for row in rows:
            tag, is_mixed = row[:2]
            if not is_mixed if tag in returns else len(returns) < limit:
                returns[tag] = self._returns(*row)
        return returns

    def events(self, limit: int) -> list[Event]:
        """Newest first."""
        rows = self._rows(
            f"""SELECT device, at, kind, version, reason FROM events WHERE id IN (SELECT id
            FROM events WHERE channel = ?1 AND {_ENROLLED} ORDER BY id DESC LIMIT {limit:d})
            ORDER BY id DESC""",
            list[tuple[str, float, str, int, str]],
        )
        return [
            Event(device, at, kind, version or None, self._releases.origin_of(version), reason)
            for device, at, kind, version, reason in rows
        ]

    def _with_vitals(self, device: Device, row: _Row) -> Device:
        version = self._releases.version
        rejected = version(row.rejected_version or 0, row.rejected_tag or b"")
        return replace(
            device,
            seen_at=row.seen_at,
            epoch=row.epoch,
            held=version(row.held_version, row.held_tag),
            active=version(row.active_version, row.active_tag),
            rejection=rejected and Rejection(rejected, row.rejection or "", row.rejected_at or 0),
            counts=Counts(*map(int, row.counts)),
        )

    def _returns_by_device(self) -> dict[str, Returns]:
        # With max(), SQLite takes a group's other columns from the row that has the maximum.
        rows = self._rows(
            f"""WITH latest AS MATERIALIZED (
                SELECT device, tag, max(tallies.rowid + ((tag = active_tag) << 60))
                FROM tallies JOIN devices ON name = device AND devices.channel = ?1
                WHERE tallies.channel = ?1 AND episodes > 0 AND {_ENROLLED} GROUP BY device)
            SELECT latest.device, latest.tag, is_mixed, {_SUMS} FROM latest CROSS JOIN tallies
            ON channel = ?1 AND tallies.device = latest.device AND +tallies.tag = latest.tag
            WHERE episodes > 0 GROUP BY latest.device, is_mixed ORDER BY is_mixed DESC""",
            list[tuple[str, bytes, int, int, float, float, int]],
        )
        return {row[0]: self._returns(*row[1:]) for row in rows}

    def _returns(
        self, tag: bytes, is_mixed: int, episodes: int, total: float, squares: float, falls: int
    ) -> Returns:
        mean = total / episodes
        spread = max(0.0, squares - total * mean)
        deviation = math.sqrt(spread / (episodes - 1)) if episodes > 1 else None
        origin = self._releases.origin_of(tag=tag)
        return Returns(origin, episodes, mean, deviation, falls, bool(is_mixed))

    def _rows(self, query: str, shape: type[_T]) -> _T:
        found = self._sql.execute(query, (self._channel, self._enrolled))
        return msgspec.convert(found.fetchall(), shape, builtin_types=[bytes])


def _presence(row: _Row, now: float, is_served: bool) -> Presence:
    if not row.is_online:
        return "stopped" if row.last_event == "stopped" else "offline"
    if now - row.seen_at <= SILENT_AFTER_S:
        return "online"
    return "silent" if is_served else "unknown"  # nobody hears a report, or a will


def _judged(device: Device, row: _Row, epoch: int) -> Device:
    wanted = device.target.tag if device.target else None
    is_behind = wanted is not None and (device.running is None or device.running.tag != wanted)
    # Without an active release, it has not shown that it got over its rejection.
    is_refusing = (
        device.rejection is not None
        and device.rejection.release.tag == wanted
        and (is_behind or device.active is None)
    )
    found: dict[Problem, bool] = {
        "rejected": is_refusing,
        "offline": device.presence == "offline",
        "silent": device.presence == "silent",
        "stale": bool(row.is_stale),
        "old_keys": row.epoch < epoch,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    return replace(device, problems=problems, is_behind=is_behind or is_refusing)
