"""Checks key files: that they load, are private, and belong to one fleet."""

import shlex
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import (
    DEVICE_KEY_FILE,
    PRIVATE_KEY_FILE,
    PUBLISHER_KEY_FILE,
    ROOT_KEY_FILE,
    load_device,
    load_publisher,
    path_of,
)
from edge_pulse.trust.credentials import DeviceIdentity, PublisherIdentity


def check_keys(
    fleet_folder: Path | None, device_folder: Path | None
) -> tuple[list[Finding], PublisherIdentity | None, DeviceIdentity | None]:
    """Return the findings, and the identities that can be used."""
    findings: list[Finding] = []
    publisher = device = None
    if fleet_folder:
        try:
            publisher = load_publisher(fleet_folder)
        except EdgePulseError as error:
            findings.append(failure_of("keys", error))
        else:
            message = f"{fleet_folder} can publish for fleet {publisher.fleet.id}"
            findings.append(Finding("keys", "ok", message))
            findings += _check_folder(path_of(fleet_folder), ROOT_KEY_FILE, PUBLISHER_KEY_FILE)
    if device_folder:
        try:
            device = load_device(device_folder)
        except EdgePulseError as error:
            findings.append(failure_of("keys", error))
        else:
            message = f"{device_folder} is {device.name!r} of fleet {device.fleet.id}"
            findings.append(Finding("keys", "ok", message))
            findings += _check_folder(path_of(device_folder), DEVICE_KEY_FILE, PRIVATE_KEY_FILE)
    if publisher and device:
        if problem := _mismatch(publisher, device):
            remedy = "pass the fleet that enrolled it, or enroll it anew with `edge-pulse enroll`"
            return [*findings, Finding("keys", "failure", problem, remedy)], publisher, None
        findings.append(Finding("keys", "ok", "the device and the fleet trust each other"))
    return findings, publisher, device


def failure_of(check: str, error: EdgePulseError) -> Finding:
    """An error's message ends with its remedy."""
    message, _, remedy = str(error).rpartition("; ")
    return Finding(check, "failure", message or remedy, remedy if message else None)


def check_private(paths: Iterable[Path]) -> Iterator[Finding]:
    for path in map(path_of, paths):
        if path.is_file() and (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXO:
            message = f"{path} holds a secret, and its mode {mode:o} opens it to every user"
            yield Finding("keys", "warning", message, f"chmod o= {shlex.quote(str(path))}")


def _check_folder(folder: Path, *secret_files: str) -> Iterator[Finding]:
    return check_private(folder / name for name in secret_files)


def _mismatch(publisher: PublisherIdentity, device: DeviceIdentity) -> str | None:
    if device.fleet.id != publisher.fleet.id:
        return f"the device belongs to fleet {device.fleet.id}, not {publisher.fleet.id}"
    try:
        publisher.certified(device.certificate)
    except EdgePulseError as error:
        return f"the fleet does not accept the device: {error}"
    is_same_epoch = device.fleet.trust == publisher.fleet.trust  # else its key comes over the air
    if is_same_epoch and device.fleet.content_key != publisher.fleet.content_key:
        return "the device has another content key, so it cannot decrypt releases"
    return None
