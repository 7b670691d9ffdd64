"""Make the identity of one device, or certify the key that it made."""

import argparse
import shlex
from pathlib import Path

from edge_pulse.cli.options import add_trust_arguments
from edge_pulse.events import printable
from edge_pulse.keys.enrolment import enroll_device, enroll_request
from edge_pulse.keys.folders import ENROLMENT_FILE
from edge_pulse.keys.requests import fingerprint, read_request
from edge_pulse.names import checked_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trust_arguments(parser)
    add = parser.add_argument
    add("name", metavar="NAME", help="the device's name, unique in the fleet")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DEVICE_DIR",
        help=f"the folder to make; with --request, a .json file or a folder for {ENROLMENT_FILE}",
    )
    add("--request", type=Path, metavar="FILE", help="what edge-pulse keygen wrote on the device")


def run(args: argparse.Namespace) -> int:
    if args.request:
        return _certify(args)
    device = enroll_device(args.fleet, args.name, args.out, args.root_key, args.reason)
    folder = printable(shlex.quote(str(args.out)))
    print(f"Enrolled {device.name} in fleet {device.fleet.id}. Copy {folder} to the device.")
    print(f"There, run: edge-pulse agent --identity {folder} --broker URL")
    return 0


def _certify(args: argparse.Namespace) -> int:
    request, name = read_request(args.request), checked_name("device", args.name)
    out = args.out if args.out.suffix.lower() == ".json" else args.out / ENROLMENT_FILE
    enrolment = enroll_request(args.fleet, name, request, out, args.root_key, args.reason)
    print(f"Enrolled {name} in fleet {enrolment.fleet.id}.")
    print(f"Request fingerprint:   {fingerprint(request)}")
    print(f"Enrolment fingerprint: {fingerprint(enrolment)}")
    print("If keygen printed another request fingerprint, revoke the device. Otherwise copy")
    print(f"{printable(shlex.quote(str(out)))} to the device's folder, as {ENROLMENT_FILE}.")
    print("There, edge-pulse keygen DEVICE_DIR shows both fingerprints.")
    return 0
