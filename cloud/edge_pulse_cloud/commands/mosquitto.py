"""Write Mosquitto's passwords and ACL for the enrolled fleet.

Run it again after each enrolment or revocation. Existing passwords are kept.
"""

import argparse
import shlex
from pathlib import Path

from edge_pulse.events import printable
from edge_pulse.keys.folders import path_of
from edge_pulse_cloud.broker_access import ACL_FILE, CLOUD_USER, PASSWORDS_FILE, write_access

_MOST_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("fleet", type=Path, metavar="FLEET_DIR", help="the fleet folder")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to make or update")


def run(args: argparse.Namespace) -> int:
    out = path_of(args.out)
    logins = write_access(
        path_of(args.fleet), out, lambda user: out / "logins" / f"{user}.password"
    )
    passwords, acl = out / PASSWORDS_FILE, out / ACL_FILE
    lines = [
        f"Logins: {len(logins.kept)} kept, {_listed(logins.added, 'new')}, "
        f"{_listed(logins.removed, 'removed')}.",
        f"Hand out {out / 'logins'}/USER.password, for --username USER --password-file FILE.",
        f"Publishers log in as {CLOUD_USER}. Once, put these lines in mosquitto.conf:",
        "  allow_anonymous false",
        f"  password_file {passwords}",
        f"  acl_file {acl}",
        "and, if the broker runs as another user, let it read them:",
        f"  sudo chown mosquitto {shlex.join(map(str, (out, passwords, acl)))}",
        "After each run, reload it: sudo systemctl reload mosquitto, or send it SIGHUP.",
    ]
    print(*map(printable, lines), sep="\n")
    return 0


def _listed(users: list[str], what: str) -> str:
    names = f" ({', '.join(users)})" if 0 < len(users) <= _MOST_LISTED else ""
    return f"{len(users)} {what}{names}"
