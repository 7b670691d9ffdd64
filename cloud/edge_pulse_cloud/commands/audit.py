"""Show who published, pinned, rolled back, enrolled, rotated or revoked what.

The table folds a run of publishes into one line, apart from the newest of each label;
--action publish and --json show each.
"""

import argparse
import json
import sys
from collections.abc import Container, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from itertools import groupby, islice
from pathlib import Path

from msgspec import to_builtins

from edge_pulse.catalogue.audit import PUBLISH, AuditEntry
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.provenance import Provenance, Provenances
from edge_pulse.cli.options import whole_number
from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse_cloud.commands.options import add_fleet_argument
from edge_pulse_cloud.operations.folder import (
    fleet_folder,
    has_catalogue,
    known_channel,
    known_devices,
)
from edge_pulse_cloud.operations.wording import say, unknown
from edge_pulse_cloud.tables import table

JSON_FORMAT = 1
MAX_LIMIT = 1_000_000
_LAST_DAY_S = 253_402_214_400  # of the year 9999
# Worth asking for even in a log that has none of them yet.
_USUAL_ACTIONS = (
    PUBLISH,
    "pin",
    "unpin",
    "rollback",
    "rollout",
    "group",
    "enroll",
    "rotate",
    "revoke",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--limit",
        type=whole_number(1, MAX_LIMIT),
        default=50,
        metavar="N",
        help="show the last N entries (default: %(default)s)",
    )
    add = parser.add_argument_group("filters").add_argument
    add("--channel", help="only this channel's entries, and those of the whole fleet")
    only = CommandLineOnly
    add("--action", action=only, nargs="+", type=str.lower, metavar="ACTION", help="only these")
    add("--without", action=only, nargs="+", type=str.lower, metavar="ACTION", help="all but these")
    add("--device", action=only, nargs="+", metavar="NAME", help="only entries that name these")
    add("--who", action=only, metavar="TEXT", help="only by operators with this in their names")


def run(args: argparse.Namespace) -> int:
    folder = fleet_folder(args.fleet)
    found = _last_entries(folder, args) if has_catalogue(folder) else []
    shown, is_cut = found[: args.limit][::-1], len(found) > args.limit
    sources = _sources_of(folder, shown) if shown else {}
    if args.json:
        objects = [
            entry._asdict()
            | {"provenance": to_builtins(sources.get((entry.channel, entry.version)))}
            for entry in shown
        ]
        print(json.dumps({"format": JSON_FORMAT, "entries": objects, "has_earlier": is_cut}))
        return 0
    if is_cut:
        print("Earlier entries are left out; raise --limit to see them.", file=sys.stderr)
    title = ("TIME", "WHO", "ACTION", "CHANNEL", "TARGET", "VERSION", "DETAIL")
    rows = [_cells(entry, sources.get((entry.channel, entry.version))) for entry in shown]
    say(table([title, *rows]) if shown else ["There are no such entries."])
    return 0


def _last_entries(folder: Path, args: argparse.Namespace) -> list[AuditEntry]:
    """Newest first, and one over the limit if there are more."""
    with Catalogue.open(folder) as catalogue, catalogue.reading():
        audit = catalogue.audit
        actions = {*_USUAL_ACTIONS, *audit.actions()}
        wanted = _actions_named(args.action or [], actions)
        actions = (wanted or actions) - _actions_named(args.without or [], actions)
        channel = args.channel and known_channel(args.channel, audit.channels())
        devices = known_devices(folder, args.device or [], also=audit.targets())
        found = (
            entry
            for entry in audit.entries()
            if entry.action in actions
            and (not channel or entry.channel in (None, channel))
            and (not devices or entry.target in devices)
            and (args.who or "").casefold() in entry.who.casefold()
        )
        if args.json or PUBLISH in wanted:
            return list(islice(found, args.limit + 1))
        labelled = {
            (name, version)
            for name in audit.channels()
            for version in Provenances(catalogue.database, name).labels().values()
        }
        return list(islice(_folded(found, labelled), args.limit + 1))


def _sources_of(folder: Path, entries: list[AuditEntry]) -> dict[object, Provenance]:
    """By channel and version."""
    sources: dict[object, Provenance] = {}
    with Catalogue.read_only(folder) as catalogue:
        for channel in {entry.channel for entry in entries if entry.channel}:
            versions = (entry.version or 0 for entry in entries if entry.channel == channel)
            found = Provenances(catalogue.database, channel).of(versions)
            sources |= {(channel, version): each for version, each in found.items()}
    return sources


def _actions_named(words: list[str], actions: set[str]) -> set[str]:
    """A first word, such as rollout, stands for all that begin with it."""
    known = actions | {action.partition("_")[0] for action in actions}
    for word in words:
        if word not in known:
            raise unknown(f"the log has no action {word!r}", word, known, "leave it out")
    return {action for action in actions if {action, action.partition("_")[0]} & set(words)}


def _folded(newest_first: Iterable[AuditEntry], apart: Container[object]) -> Iterator[AuditEntry]:
    """Between two other entries, show one publisher's releases on one channel as its last.

    Those whose channel and version are in `apart` keep their own lines.
    """
    for may_fold, run in groupby(
        newest_first,
        lambda each: each.action == PUBLISH and (each.channel, each.version) not in apart,
    ):
        if not may_fold:
            yield from run
            continue
        spans: dict[tuple[str, str | None], tuple[AuditEntry, AuditEntry, int]] = {}
        for entry in run:
            last, _, count = spans.get((entry.who, entry.channel), (entry, entry, 0))
            spans[entry.who, entry.channel] = last, entry, count + 1
        for last, first, count in spans.values():
            detail = f"{count:,} releases, from version {first.version} at {_time_of(first)}"
            yield last._replace(detail=detail) if count > 1 else last


def _time_of(entry: AuditEntry) -> str:
    since_1970 = timedelta(seconds=int(min(max(entry.at, 0), _LAST_DAY_S)))
    return f"{datetime.fromtimestamp(0, timezone.utc) + since_1970:%Y-%m-%dT%H:%M:%SZ}"


def _cells(entry: AuditEntry, source: Provenance | None) -> tuple[str, ...]:
    version = f"{entry.version} ({source.label})" if source and source.label else entry.version
    words = (str(value or "-") for value in (entry.channel, entry.target, version))
    details = entry.detail, str(source) if source and entry.action == PUBLISH else ""
    return _time_of(entry), entry.who or "-", entry.action, *words, "; ".join(filter(None, details))
