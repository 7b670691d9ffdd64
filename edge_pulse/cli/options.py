"""Options that several subcommands share."""

import argparse
from pathlib import Path

from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import MQTT_VERSIONS, Broker, endpoint_of
from edge_pulse.names import DEFAULT_CHANNEL

_MAX_PASSWORD_CHARS = 65_535


def add_broker_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("broker")
    add = group.add_argument
    add("--broker", required=True, metavar="URL", help="mqtt://, mqtts://, ws:// or wss://")
    add("--channel", default=DEFAULT_CHANNEL, help="the line of releases (default: %(default)s)")
    add("--username", metavar="NAME", help="the login at the broker")
    add("--password-file", type=Path, metavar="FILE", help="a file with its password")
    add("--ca-file", type=Path, metavar="FILE", help="the authority of the broker's certificate")
    add("--cert-file", type=Path, metavar="FILE", help="a client certificate")
    add("--key-file", type=Path, metavar="FILE", help="the client certificate's key")
    add("--mqtt-version", choices=MQTT_VERSIONS, default="auto", help="default: 5, else 3.1.1")


def broker_from(args: argparse.Namespace) -> Broker:
    broker = Broker(
        args.broker,
        username=args.username,
        password=_password_in(args.password_file) if args.password_file else None,
        ca_file=args.ca_file,
        cert_file=args.cert_file,
        key_file=args.key_file,
        mqtt_version=args.mqtt_version,
    )
    endpoint_of(broker)  # fail before any slow start-up
    return broker


def _password_in(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            password = file.readline(_MAX_PASSWORD_CHARS).rstrip("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise EdgePulseError(
            f"cannot read the password file {path} ({error}); pass a UTF-8 text file"
        ) from error
    if not password:
        raise EdgePulseError(f"{path} is empty; put the password on its first line")
    return password
