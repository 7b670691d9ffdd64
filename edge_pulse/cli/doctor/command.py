"""Check keys, folders, broker, TLS, ACL and packet size, and say what to mend.

Give --fleet to check a publisher, --identity to check a device, or both. It is safe on a live
fleet. The exit status is 1 if a check fails.
"""

import argparse
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from edge_pulse.cli.config import Table, read_config
from edge_pulse.cli.doctor.access import (
    GIVE_BOTH,
    Probes,
    Role,
    check_access,
    check_cluster,
    check_packet_size,
)
from edge_pulse.cli.doctor.device_folder import check_device_folder, lists_of_device
from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.forks import ForkCheck
from edge_pulse.cli.doctor.keys import check_keys, check_private, failure_of
from edge_pulse.cli.doctor.probe import Probe, check_limits, check_network
from edge_pulse.cli.options import (
    add_broker_arguments,
    add_chunk_argument,
    broker_from,
    password_in,
)
from edge_pulse.codec import moves, native
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.keys.folders import path_of
from edge_pulse.keys.trainers import is_trainer_folder
from edge_pulse.mqtt.broker import Endpoint, endpoints_of
from edge_pulse.names import checked_name, escaped
from edge_pulse.protocol.topics import Topics, topic_level
from edge_pulse.trust.credentials import DeviceIdentity, PublisherIdentity

_JSON_FORMAT = 1
_LABELS = {"ok": "ok", "unknown": "?", "warning": "WARN", "failure": "FAIL"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fleet", type=Path, metavar="FLEET_DIR", help="check as this publisher or trainer")
    add("--identity", type=Path, metavar="DEVICE_DIR", help="check as this device")
    add("--json", action="store_true", help="print one JSON object a line")
    add_chunk_argument(parser)
    add_broker_arguments(parser)
    title = "the device's login, if --username is the publisher's"
    add = parser.add_argument_group(title).add_argument
    add("--device-username", metavar="NAME", help="default: the device's name")
    add("--device-password-file", type=Path, metavar="FILE", help="a file with its password")


def run(args: argparse.Namespace) -> int:
    if not (args.fleet or args.identity):
        raise EdgePulseError("there is nothing to check; give --fleet, --identity or both")
    if args.fleet and args.identity and is_trainer_folder(path_of(args.fleet)):
        raise EdgePulseError("a trainer and a device never talk; check each in a run of its own")
    if (args.device_username or args.device_password_file) and not (args.fleet and args.identity):
        raise EdgePulseError("a second login needs both --fleet and --identity; give both")
    counts: Counter[str] = Counter()
    last_remedy = None
    for finding in _findings(args):
        counts[finding.status] += 1
        if args.json:
            print(json.dumps({"format": _JSON_FORMAT, **dataclasses.asdict(finding)}), flush=True)
            continue
        label = _LABELS[finding.status]
        print(printable(f"{label:<5}{finding.check:<13}{finding.message}"), flush=True)
        if finding.remedy and finding.remedy != last_remedy:
            print(printable(f"{'':<18}-> {finding.remedy}"), flush=True)
        last_remedy = finding.remedy
    if not args.json:
        print(
            f"{counts['ok']} passed, {counts['failure']} failed, {counts['warning']} to look at, "
            f"{counts['unknown']} could not be told."
        )
    return 1 if counts["failure"] else 0


def _findings(args: argparse.Namespace) -> Iterator[Finding]:
    yield _check_codec()
    secret_files = [args.password_file, args.device_password_file, args.key_file]
    if args.config and args.config.is_file() and _holds_password(read_config(args.config)):
        secret_files.append(args.config)
    yield from check_private(path for path in secret_files if path)
    if args.fleet and is_trainer_folder(path_of(args.fleet)):
        yield from _check_trainer(args)
        return
    findings, publisher, device = check_keys(args.fleet, args.identity)
    yield from findings
    forks = ForkCheck(path_of(args.fleet), publisher) if publisher else None
    try:
        channel = checked_name("channel", args.channel)
        if publisher:
            # A device loads no publishing code.
            from edge_pulse.cli.doctor.fleet_folder import check_fleet_folder

            yield from check_fleet_folder(path_of(args.fleet), publisher.fleet, channel)
        if device:
            yield from check_device_folder(path_of(args.identity), device, channel)
        if forks and device:
            forks.take(lists_of_device(path_of(args.identity), device, channel))
        yield from _check_addresses(args, channel, publisher, device, forks)
    except EdgePulseError as error:
        yield failure_of("broker", error)
    yield from forks.findings() if forks else ()


def _check_trainer(args: argparse.Namespace) -> Iterator[Finding]:
    from edge_pulse.cli.doctor.trainer import check_trainer  # a device loads no publishing code

    try:
        channel, endpoints = checked_name("channel", args.channel), endpoints_of(broker_from(args))
    except EdgePulseError as error:
        yield failure_of("broker", error)
    else:
        yield from check_trainer(args.fleet, channel, endpoints, args.cert_file, args.chunk_bytes)


def _check_codec() -> Finding:
    if isinstance(coder := moves.coder(), native.Native):
        return Finding("codec", "ok", f"patches use the native codec ({coder.variant})")
    remedy = "install a C compiler, then install edge-pulse again with pip's --no-cache-dir"
    if native.builds():
        remedy = f"unset {moves.CHOICE_VARIABLE}"
    message = "patches use the NumPy codec, which gives the same bytes far more slowly"
    return Finding("codec", "warning", message, remedy)


def _holds_password(table: Table) -> bool:
    tables = (value for value in table.values() if isinstance(value, dict))
    return "password" in table or any(map(_holds_password, tables))


def _check_addresses(
    args: argparse.Namespace,
    channel: str,
    publisher: PublisherIdentity | None,
    device: DeviceIdentity | None,
    forks: ForkCheck | None,
) -> Iterator[Finding]:
    endpoints = endpoints_of(broker_from(args))
    reached = []
    for endpoint in endpoints:
        prefix, is_reached = f"{endpoint.name}: " if len(endpoints) > 1 else "", False
        try:
            for finding in _check_broker(args, endpoint, channel, publisher, device):
                is_reached |= (finding.check, finding.status) == ("login", "ok")
                yield dataclasses.replace(finding, message=prefix + finding.message)
            if forks and is_reached and "publisher" in _logins(args, endpoint, device):
                forks.ask_devices(endpoint, channel)
        except EdgePulseError as error:
            failure, is_reached = failure_of("broker", error), False
            yield dataclasses.replace(failure, message=prefix + failure.message)
        reached += [endpoint] if is_reached else []
    if len(reached) > 1 and (identity := publisher or device):
        yield from check_cluster(reached, Topics(identity.fleet.id, channel))


def _check_broker(
    args: argparse.Namespace,
    endpoint: Endpoint,
    channel: str,
    publisher: PublisherIdentity | None,
    device: DeviceIdentity | None,
) -> Iterator[Finding]:
    findings = list(check_network(endpoint, args.cert_file))
    yield from findings
    if _has_failure(findings):
        return
    logins = _logins(args, endpoint, device)
    if args.fleet and device and len(logins) < 2:
        role = "publisher" if "device" in logins else "device"
        message = f"could not tell what the {role} may do: this is not its login"
        yield Finding("login", "unknown", message, f"{GIVE_BOTH} (see --device-password-file)")
    with ExitStack() as stack:
        sessions = {login: Probe(login) for login in logins.values()}
        for probe in sessions.values():
            findings = [probe.log_in()]
            stack.callback(probe.close)
            yield from findings
            if _has_failure(findings):
                return
        first, *others = sessions.values()
        for other in others:
            first.keep_alive_with(other)
        findings = list(check_limits(first.limits))
        yield from findings
        if _has_failure(findings):
            return
        if identity := publisher or device:
            probes: Probes = {role: sessions[login] for role, login in logins.items()}
            topics = Topics(identity.fleet.id, channel)
            yield from check_access(probes, topics, device.name if device else None)
            yield check_packet_size(probes, identity.fleet, topics, args.chunk_bytes)


def _logins(
    args: argparse.Namespace, endpoint: Endpoint, device: DeviceIdentity | None
) -> dict[Role, Endpoint]:
    if not args.fleet:
        return {"device": endpoint}
    if device is None:
        return {"publisher": endpoint}
    if args.device_username or args.device_password_file:
        username = args.device_username or escaped(device.name)
        password = password_in(args.device_password_file) if args.device_password_file else None
        own = dataclasses.replace(endpoint, username=username, password=password)
        return {"publisher": endpoint, "device": own}
    if endpoint.username is None and args.cert_file is None:
        return {"publisher": endpoint, "device": endpoint}
    is_device = endpoint.username in (device.name, escaped(device.name), topic_level(device.name))
    return {"device" if is_device else "publisher": endpoint}


def _has_failure(findings: list[Finding]) -> bool:
    return any(finding.status == "failure" for finding in findings)
