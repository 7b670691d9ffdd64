"""Boots a device's store as the agent does, and changes nothing in it."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.keys import failure_of
from edge_pulse.cli.doctor.writing import check_writable
from edge_pulse.disk import FolderDisk, is_locked
from edge_pulse.errors import EdgePulseError
from edge_pulse.names import escaped
from edge_pulse.protocol.actions import Notice
from edge_pulse.subscribing.core import SubscriberCore
from edge_pulse.subscribing.state_store import StateStore
from edge_pulse.trust.credentials import DeviceIdentity

_ANY_SIZE = 2**62  # the agent's own limit is not known here


class _UnchangedDisk(FolderDisk):
    def _ignore(self, *_: object, **__: object) -> None:
        pass

    append = truncate = rename = remove = sync = sync_names = _ignore


def check_device_folder(folder: Path, device: DeviceIdentity, channel: str) -> Iterator[Finding]:
    store = _store_of(folder, device, channel)
    locks = [
        store / "lock",
        folder / f"robot-{escaped(channel)}.lock",
        folder / ".current.releases" / "lock",
    ]
    yield from check_writable(folder, [*locks, store / "unfinished"])
    if held := next(filter(is_locked, locks), None):
        message = f"an agent or Subscriber holds {held}, so a second would not start"
        yield Finding("store", "warning", message, "leave it, or stop it to start another")
    for link in (folder / "current", folder / "current.accepted"):
        if not link.is_symlink() and (link.is_file() or any(link.glob("*"))):
            message = f"{link} is in the way of an agent that runs without --robot"
            yield Finding("store", "warning", message, "move it away, or give the agent --current")
    try:
        yield from _boot(store, device, channel) if store.is_dir() else ()
    except EdgePulseError as error:
        yield failure_of("store", error)
    except OSError as error:
        message = f"cannot read {store} ({error.strerror})"
        yield Finding("store", "failure", message, "run as its owner, or mend the disk")


def lists_of_device(folder: Path, device: DeviceIdentity, channel: str) -> list[bytes]:
    """With those that came over the air, if its store can be read."""
    try:
        fleet = StateStore(_UnchangedDisk(_store_of(folder, device, channel)), device.fleet).fleet
    except (EdgePulseError, OSError):
        fleet = device.fleet
    return [link.signed for link in fleet.chain]


def _boot(store: Path, device: DeviceIdentity, channel: str) -> Iterator[Finding]:
    core = SubscriberCore(
        device,
        channel,
        _UnchangedDisk(store),
        Random(0),
        prepare=None,
        max_bytes=_ANY_SIZE,
        max_bytes_per_s=None,
    )
    for action in core.poll(0.0):
        if isinstance(action, Notice) and action.event == "store_damaged":
            remedy = "the agent fetches what it lacks; if this repeats, replace the disk"
            yield Finding("store", "warning", action.message.partition("; ")[0], remedy)
    state = f"boots version {core.current.version}" if core.current else "has no release to run"
    yield Finding("store", "ok", f"the device's store {state}")


def _store_of(folder: Path, device: DeviceIdentity, channel: str) -> Path:
    return folder / "releases" / device.fleet.id / escaped(channel)
