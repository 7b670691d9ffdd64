"""Options that several subcommands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edge_pulse.bundle.precision import PRECISIONS
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import CAPS, LEAST_RETAINED_PER_S, MQTT_VERSIONS, Broker, endpoints_of
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.messages import CHUNK_BYTES, LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES

MAX_PASSWORD_BYTES = 65_535


def number(low: float, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number within bounds."""
    return lambda text: _bounded(text, low, high, is_whole=False)


def whole_number(low: int, high: float = math.inf) -> Callable[[str], int]:
    """An argparse type that takes 500000, 500_000, 500,000 or 5e5."""
    return lambda text: int(_bounded(text, low, high, is_whole=True))


def _bounded(text: str, low: float, high: float, is_whole: bool) -> float:
    try:
        value = float(text.replace(",", "") if is_whole else text)
    except ValueError:
        value = math.nan
    if math.isfinite(value) and low <= value <= high and (value.is_integer() or not is_whole):
        return value
    noun = "a whole number" if is_whole else "a number"
    bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {bounds}")


def add_rounding_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """Both are None unless given; `default` says what then happens."""
    title = f"rounding of the published copy, never of the training weights (default: {default})"
    add = parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
    add("--precision", type=str.lower, choices=PRECISIONS, help="the weights' number format")
    add(
        "--action-error",
        type=number(1e-9),
        metavar="E",
        help="the fewest bytes that keep actions within this RMS error, such as 0.01",
    )


def add_chunk_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chunk-bytes",
        type=whole_number(LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES),
        default=CHUNK_BYTES,
        metavar="N",
        help="the most data that a publisher puts in one message (default: %(default)s)",
    )


class _NotAFlag(argparse.Action):
    """Without it, --password would abbreviate --password-file, and be printed as a file's name."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error(
            "other users can read a command line; give the password in EDGE_PULSE_PASSWORD, "
            "in the --config file, or with --password-file"
        )


def add_broker_arguments(
    parser: argparse.ArgumentParser,
    required: bool = True,
    default_channel: str | None = DEFAULT_CHANNEL,
) -> None:
    group = parser.add_argument_group("broker")
    add = group.add_argument
    add(
        "--broker",
        action="append",
        required=required,
        metavar="URL",
        help="mqtt://, mqtts://, ws:// or wss://; repeat it for each node of a cluster",
    )
    usual = default_channel or "all of them"
    add("--channel", default=default_channel, help=f"the line of releases (default: {usual})")
    add("--username", metavar="NAME", help="the login at the broker")
    add("--password-file", type=Path, metavar="FILE", help="a file with its password")
    add("--password", action=_NotAFlag, nargs="?", help=argparse.SUPPRESS)
    add("--ca-file", type=Path, metavar="FILE", help="the authority of the broker's certificate")
    add("--cert-file", type=Path, metavar="FILE", help="a client certificate")
    add("--key-file", type=Path, metavar="FILE", help="the client certificate's key")
    add("--mqtt-version", choices=MQTT_VERSIONS, default="auto", help="default: 5, else 3.1.1")
    for unit in ("messages", "bytes"):
        add(
            f"--max-sent-{unit}-per-second",
            type=number(1),
            metavar="N",
            help="a cap for each connection, if the broker has one (default: none)",
        )
    add(
        "--max-sent-retained-per-second",
        type=number(LEAST_RETAINED_PER_S),
        metavar="N",
        help="the same for retained messages, of which the newest always lands (default: none)",
    )


def broker_from(args: argparse.Namespace) -> Broker:
    password = getattr(args, "password", None)  # the demo takes only a file
    broker = Broker(
        args.broker,
        username=args.username,
        password=password_in(args.password_file) if args.password_file else password,
        ca_file=args.ca_file,
        cert_file=args.cert_file,
        key_file=args.key_file,
        mqtt_version=args.mqtt_version,
        **{cap: getattr(args, cap, None) for cap in CAPS},
    )
    endpoints_of(broker)  # fail before any slow start-up
    return broker


def password_in(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            password = file.readline(MAX_PASSWORD_BYTES).rstrip("\n")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise EdgePulseError(
            f"cannot read the password file {path} ({cause}); pass a UTF-8 text file"
        ) from None
    if not password:
        raise EdgePulseError(f"{path} is empty; put the password on its first line")
    return password


def joint_names(given: list[str] | None) -> tuple[str, ...] | None:
    """Names may be separated by spaces or by commas."""
    if given is None:
        return None
    return tuple(name.strip() for word in given for name in word.split(",") if name.strip())
