"""Make a device's own key, and a public request to enroll it.

Run it on the device. A second run keeps the key, and shows the fingerprints again.
"""

import argparse
import shlex
from pathlib import Path

from edge_pulse.events import printable
from edge_pulse.keys.folders import ENROLMENT_FILE, load_device, path_of, read_enrolment
from edge_pulse.keys.requests import REQUEST_FILE, fingerprint, make_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", type=Path, metavar="DEVICE_DIR", help="the folder to make")


def run(args: argparse.Namespace) -> int:
    print(f"Request fingerprint:   {fingerprint(make_request(args.device))}")
    folder, shown = path_of(args.device), printable(shlex.quote(str(args.device)))
    if (folder / ENROLMENT_FILE).exists():
        device = load_device(folder)
        print(f"Enrolment fingerprint: {fingerprint(read_enrolment(folder))}")
        print(f"This is {device.name} of fleet {device.fleet.id}.")
        print(f"If enroll printed the same, run: edge-pulse agent --identity {shown} --broker URL")
    else:
        print(f"Take {shown}/{REQUEST_FILE}, which holds no secret, to the fleet folder, and run:")
        print(f"  edge-pulse enroll FLEET_DIR NAME --request {REQUEST_FILE} --out {ENROLMENT_FILE}")
        print(f"Then copy {ENROLMENT_FILE} into {shown} here.")
    return 0
