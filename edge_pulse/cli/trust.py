"""The commands that make a fleet, and change whom it trusts."""

import argparse
import shlex
from pathlib import Path

from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.keys.enrolment import enroll_device, enroll_request, enroll_trainer, init_fleet
from edge_pulse.keys.folders import (
    ENROLMENT_FILE,
    ROOT_KEY_FILE,
    path_of,
    record_path,
    root_key_path,
)
from edge_pulse.keys.requests import fingerprint, read_request
from edge_pulse.keys.rotation import revoke_device, rotate_keys
from edge_pulse.names import checked_name, some_names


def init(parser: argparse.ArgumentParser) -> None:
    """Make a new fleet and its keys."""
    parser.add_argument("fleet", type=Path, metavar="FLEET_DIR", help="the folder to make")
    parser.add_argument(
        "--encrypt",
        action="store_true",
        help="also hide tensors, names and metadata from the broker",
    )
    parser.set_defaults(run=_init)


def _init(args: argparse.Namespace) -> int:
    fleet = init_fleet(args.fleet, encrypt=args.encrypt)
    folder = _quoted(args.fleet)
    protection = "signed and encrypted" if args.encrypt else "signed"
    print(f"Made fleet {fleet.id} in {folder}. Its releases will be {protection}.")
    print(
        f"Back the folder up. {ROOT_KEY_FILE} is needed only to enroll, rotate and revoke, and is "
        "safest kept offline."
    )
    print(f"Next: edge-pulse enroll {folder} robot-1 --out robot-1")
    return 0


def enroll(parser: argparse.ArgumentParser) -> None:
    """Make the identity of one device or trainer, or certify the key that a device made."""
    _add_trust_arguments(parser)
    add = parser.add_argument
    add("name", metavar="NAME", help="its name, unique in the fleet")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DEVICE_DIR",
        help=f"the folder to make; with --request, a .json file or a folder for {ENROLMENT_FILE}",
    )
    add("--request", type=Path, metavar="FILE", help="what edge-pulse keygen wrote on the device")
    add(
        "--trainer",
        action=CommandLineOnly,
        nargs=0,
        default=False,
        help="make a folder with which another machine publishes, in place of the fleet's",
    )
    add(
        "--channels",
        action=CommandLineOnly,
        nargs="+",
        metavar="NAME",
        help="the only channels on which that trainer may publish (default: all)",
    )
    parser.set_defaults(run=_enroll)


def _enroll(args: argparse.Namespace) -> int:
    if args.trainer:
        return _enroll_trainer(args)
    if args.channels:
        raise EdgePulseError("--channels limits a trainer; add --trainer, or leave it out")
    if args.request:
        return _certify(args)
    device = enroll_device(args.fleet, args.name, args.out, args.root_key, args.reason)
    folder = _quoted(args.out)
    print(f"Enrolled {device.name} in fleet {device.fleet.id}. Copy {folder} to the device.")
    print(f"There, run: edge-pulse agent --identity {folder} --broker URL")
    return 0


def _enroll_trainer(args: argparse.Namespace) -> int:
    if args.request:
        raise EdgePulseError("--request is for devices; leave it out to enroll a trainer")
    name, channels = checked_name("trainer", args.name), args.channels or []
    fleet = enroll_trainer(args.fleet, name, args.out, channels, args.root_key, args.reason)
    folder, where = _quoted(args.out), some_names(channels) or "any channel"
    option = f" --channel {shlex.quote(channels[0])}" if channels else ""
    print(f"Enrolled trainer {name} in fleet {fleet.id}, for {where}.")
    print(f"Copy {folder} to its machine, and keep edge-pulse serve running here.")
    print(f"There, run: edge-pulse publish CHECKPOINT --fleet {folder}{option} --broker URL")
    return 0


def _certify(args: argparse.Namespace) -> int:
    request, name = read_request(args.request), checked_name("device", args.name)
    out = args.out if args.out.suffix.lower() == ".json" else args.out / ENROLMENT_FILE
    enrolment = enroll_request(args.fleet, name, request, out, args.root_key, args.reason)
    print(f"Enrolled {name} in fleet {enrolment.fleet.id}.")
    print(f"Request fingerprint:   {fingerprint(request)}")
    print(f"Enrolment fingerprint: {fingerprint(enrolment)}")
    print("If keygen printed another request fingerprint, revoke the device. Otherwise copy")
    print(f"{_quoted(out)} to the device's folder, as {ENROLMENT_FILE}.")
    print("There, edge-pulse keygen DEVICE_DIR shows both fingerprints.")
    return 0


def revoke(parser: argparse.ArgumentParser) -> None:
    """Stop trusting a device or trainer: ignore its messages, and keep later keys from it."""
    _add_trust_arguments(parser)
    parser.add_argument("name", metavar="NAME", help="the device or trainer")
    parser.set_defaults(run=_revoke)


def _revoke(args: argparse.Namespace) -> int:
    name = checked_name("device", args.name)
    is_device = record_path(path_of(args.fleet), name).exists()
    fleet = revoke_device(args.fleet, name, args.root_key, args.reason)
    print(f"Revoked {name}. Fleet {fleet.id} is now at trust epoch {fleet.trust.epoch}.")
    if is_device:
        print("Its messages are ignored, and its pins and group memberships are gone.")
        if fleet.content_key:
            print("It keeps the releases that it has, and can decrypt no later one.")
        else:
            print("This fleet is not encrypted, so it can read releases until it loses its login.")
        print("The other devices learn this from a running publisher or edge-pulse serve.")
    else:
        print("This trainer can publish no more. What it has published stays in service: see")
        print("edge-pulse audit, and undo it with edge-pulse rollback.")
    print("Next: remove its broker login (run edge-pulse mosquitto again, and reload the broker),")
    print("and back the fleet folder up again.")
    return 0


def rotate(parser: argparse.ArgumentParser) -> None:
    """Replace the fleet's signing key, and optionally its root key, over the air."""
    _add_trust_arguments(parser)
    # Inherited, it would void every backup of the root key at each rotation.
    parser.add_argument(
        "--root",
        action=CommandLineOnly,
        nargs=0,
        default=False,
        help="also replace the root key, in its file",
    )
    parser.set_defaults(run=_rotate)


def _rotate(args: argparse.Namespace) -> int:
    fleet = rotate_keys(args.fleet, args.root_key, args.root, args.reason)
    keys = "signing and content keys" if fleet.content_key else "signing key"
    print(f"Replaced the {keys} of fleet {fleet.id}, now at trust epoch {fleet.trust.epoch}.")
    if args.root:
        path = printable(str(root_key_path(args.fleet, args.root_key)))
        print(f"Replaced the root key too. {path} is the only copy of the new one: back it up now.")
    print("Devices learn this from a running publisher or edge-pulse serve, on each channel.")
    print("Until a device has, it still trusts the old key.")
    print("Back the fleet folder up again: earlier backups can no longer publish.")
    return 0


def _add_trust_arguments(parser: argparse.ArgumentParser) -> None:
    """Call it first: the fleet folder is the first argument."""
    add = parser.add_argument
    add("fleet", type=Path, metavar="FLEET_DIR", help="the fleet folder")
    add("--root-key", type=Path, metavar="FILE", help="the root key, if it was moved")
    add("--reason", default="", metavar="TEXT", help="why, for the audit log")


def _quoted(path: Path) -> str:
    return printable(shlex.quote(str(path)))
