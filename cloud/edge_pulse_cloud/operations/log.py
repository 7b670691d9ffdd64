"""Reads the audit log and the list of publishes as one."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

PUBLISH = "publish"
_LAST_DAY_S = 253_402_214_400  # of the year 9999
_MERGED = f"""
    SELECT at, who, action, channel, target, version, detail FROM (
        SELECT at, who, action, channel, target, version, detail, id AS place FROM audit
        UNION ALL SELECT at, who, '{PUBLISH}', channel, '', version, '', version FROM published)
    ORDER BY at DESC, action = '{PUBLISH}', place DESC"""


class Entry(NamedTuple):
    at: float
    who: str
    action: str
    channel: str | None  # None for what concerns the whole fleet
    target: str
    version: int | None
    detail: str

    @property
    def time(self) -> str:
        since_1970 = timedelta(seconds=int(min(max(self.at, 0), _LAST_DAY_S)))
        return f"{datetime.fromtimestamp(0, UTC) + since_1970:%Y-%m-%dT%H:%M:%SZ}"


def entries(sql: Connection) -> Iterator[Entry]:
    """Newest first."""
    return (msgspec.convert(row, Entry) for row in sql.execute(_MERGED))


def folded(newest_first: Iterable[Entry]) -> Iterator[Entry]:
    """Between two other entries, show one publisher's releases on one channel as its last."""
    for is_publish, run in groupby(newest_first, key=lambda entry: entry.action == PUBLISH):
        if not is_publish:
            yield from run
            continue
        spans: dict[tuple[str, str | None], tuple[Entry, Entry, int]] = {}
        for entry in run:
            last, _, count = spans.get((entry.who, entry.channel), (entry, entry, 0))
            spans[entry.who, entry.channel] = last, entry, count + 1
        for last, first, count in spans.values():
            detail = f"{count:,} releases, from version {first.version} at {first.time}"
            yield last._replace(detail=detail) if count > 1 else last
